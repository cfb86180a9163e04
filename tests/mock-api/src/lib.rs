//! An API server in memory, behind the real Kubernetes client. It checks nothing. It ignores selectors, unless
//! a list asks for one `label=value`.

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::{convert::Infallible, sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

const POLL: Duration = Duration::from_millis(5);
const DEADLINE: Duration = Duration::from_secs(30);

/// The server's reaction to a request, in place of serving it at once.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    Delay(Duration),
}

#[derive(Default)]
struct Stored {
    /// The objects by plural and name.
    objects: BTreeMap<(String, String), Value>,
    /// The watch events, each with its plural. An event's position is its resource version.
    events: Vec<(String, Value)>,
    /// The requests so far, each as `METHOD PATH` and its body.
    requests: Vec<(String, Value)>,
    /// Each fault, with the text that a request's `METHOD PATH` must contain, and how often it is still to
    /// happen.
    faults: Vec<(String, Fault, usize)>,
}

#[derive(Clone, Default)]
pub struct MockApi(Arc<Mutex<Stored>>);

fn name_of(object: &Value) -> String {
    object["metadata"]["name"].as_str().expect("an object has a name").into()
}

fn status(code: u16) -> Response {
    let body = json!({"kind": "Status", "status": if code < 300 { "Success" } else { "Failure" }, "code": code, "message": "from the mock"});
    (StatusCode::from_u16(code).expect("a valid code"), Json(body)).into_response()
}

impl MockApi {
    /// A client whose default namespace is `system`.
    pub fn client(&self) -> kube::Client {
        kube::Client::new(Router::new().fallback(serve).with_state(self.clone()), "system")
    }

    /// Stores an object, and tells those that watch.
    pub fn put(&self, plural: &str, mut object: Value) {
        let stored = &mut self.0.lock();
        object["metadata"]["resourceVersion"] = (stored.events.len() + 1).to_string().into();
        stored.events.push((plural.into(), json!({"type": "MODIFIED", "object": object})));
        stored.objects.insert((plural.into(), name_of(&object)), object);
    }

    pub fn delete(&self, plural: &str, name: &str) {
        let stored = &mut self.0.lock();
        let object = stored.objects.remove(&(plural.into(), name.into())).expect("it is there");
        stored.events.push((plural.into(), json!({"type": "DELETED", "object": object})));
    }

    /// Tells those that watch that they have fallen too far behind, and must list again.
    pub fn expire_watches(&self, plural: &str) {
        let gone = json!({"kind": "Status", "status": "Failure", "code": 410, "reason": "Expired", "message": "from the mock"});
        self.0.lock().events.push((plural.into(), json!({"type": "ERROR", "object": gone})));
    }

    /// Makes a change of which no watch hears, as if they all lagged.
    pub fn unwatched(&self, change: impl FnOnce(&Self)) {
        let before = self.0.lock().events.len();
        change(self);
        self.0.lock().events.truncate(before);
    }

    pub fn get(&self, plural: &str, name: &str) -> Option<Value> {
        self.0.lock().objects.get(&(plural.into(), name.into())).cloned()
    }

    /// Applies `fault` to the next `times` requests whose `METHOD PATH` contains `text`.
    pub fn inject(&self, text: &str, fault: Fault, times: usize) {
        self.0.lock().faults.push((text.into(), fault, times));
    }

    pub fn clear_faults(&self) {
        self.0.lock().faults.clear();
    }

    /// The bodies of the requests whose `METHOD PATH` contained `text`.
    pub fn requests(&self, text: &str) -> Vec<Value> {
        self.0
            .lock()
            .requests
            .iter()
            .filter(|(line, _)| line.contains(text))
            .map(|(_, body)| body.clone())
            .collect()
    }

    /// Uses up one occurrence of the first fault that applies to the request `line`.
    fn take_fault(&self, line: &str) -> Option<Fault> {
        let mut stored = self.0.lock();
        let (_, fault, left) =
            stored.faults.iter_mut().find(|(text, _, left)| line.contains(text) && *left > 0)?;
        *left -= 1;
        Some(*fault)
    }

    fn watch(self, plural: String, since: usize) -> Response {
        let lines = futures_util::stream::unfold(since, move |mut next| {
            let api = self.clone();
            let plural = plural.clone();
            async move {
                loop {
                    let event = api.0.lock().events.get(next).cloned();
                    match event {
                        Some((own, event)) if own == plural => {
                            return Some((Ok::<_, Infallible>(format!("{event}\n")), next + 1));
                        }
                        Some(_) => next += 1,
                        None => sleep(POLL).await,
                    }
                }
            }
        });
        Body::from_stream(lines).into_response()
    }

    fn list(&self, plural: &str, selector: Option<&str>) -> Response {
        let stored = self.0.lock();
        let label = selector.and_then(|selector| selector.split_once("%3D"));
        let is_selected =
            |object: &&Value| label.is_none_or(|(name, value)| object["metadata"]["labels"][name] == value);
        let items: Vec<_> = stored
            .objects
            .iter()
            .filter(|((own, _), _)| own == plural)
            .map(|(_, object)| object)
            .filter(is_selected)
            .collect();
        Json(json!({"metadata": {"resourceVersion": stored.events.len().to_string()}, "items": items}))
            .into_response()
    }

    fn patch(&self, plural: &str, name: &str, patch: &Value) -> Response {
        let Some(mut object) = self.get(plural, name) else { return status(404) };
        json_patch::merge(&mut object, patch);
        self.put(plural, object.clone());
        Json(object).into_response()
    }
}

/// A body that is empty, or is no JSON, reads as null.
async fn json_of(body: Body) -> Value {
    let bytes = to_bytes(body, usize::MAX).await.unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}

async fn serve(State(api): State<MockApi>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = json_of(body).await;
    let line = format!("{} {}", head.method, head.uri.path());
    api.0.lock().requests.push((line.clone(), body.clone()));
    match api.take_fault(&line) {
        Some(Fault::Status(code)) => return status(code),
        Some(Fault::Delay(delay)) => sleep(delay).await,
        None => {}
    }
    let parts: Vec<&str> = head.uri.path().split('/').skip(1).collect();
    // A path begins with `api/VERSION` or `apis/GROUP/VERSION`.
    let prefix_length = if parts[0] == "api" { 2 } else { 3 };
    let rest = match parts.get(prefix_length..).unwrap_or_default() {
        ["namespaces", _, within @ ..] if !within.is_empty() => within,
        rest => rest,
    };
    let parameter =
        |name: &str| head.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    match (head.method, rest) {
        (Method::GET, []) => Json(json!({"groups": []})).into_response(),
        (Method::GET, [plural]) if parameter("watch").is_some() => api.watch(
            plural.to_string(),
            parameter("resourceVersion").and_then(|version| version.parse().ok()).unwrap_or(0),
        ),
        (Method::GET, [plural]) => api.list(plural, parameter("labelSelector")),
        (Method::GET, [plural, name]) => {
            api.get(plural, name).map_or(status(404), |object| Json(object).into_response())
        }
        (Method::PATCH, [plural, name, ..]) => api.patch(plural, name, &body),
        (Method::POST, [_]) => Json(body).into_response(),
        _ => status(201),
    }
}

/// Waits for something that the code under test does in the background.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(POLL).await;
        }
    };
    timeout(DEADLINE, wait).await.unwrap_or_else(|_| panic!("never happened: {what}"))
}

/// Calls a server under test without a socket. Returns its status, and its answer if that is JSON.
pub async fn call(routes: &Router, request: axum::http::request::Builder, body: &Value) -> (u16, Value) {
    let request = request
        .header("content-type", "application/json")
        .body(Body::from(body.to_string()))
        .expect("a valid request");
    let Ok(response) = timeout(DEADLINE, routes.clone().oneshot(request)).await.expect("the server answers");
    let code = response.status().as_u16();
    (code, json_of(response.into_body()).await)
}
