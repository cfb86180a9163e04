//! A blocking client of the admin API.

use crate::admission::Application;
use crate::api::{self, admin_client::AdminClient};
use crate::environment::leave_slice;
use crate::error::{Error, OnPath};
use crate::home::Home;
use gpuslice_allocation::Change;
use gpuslice_timeshare::Policy;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

const RETRY: Duration = Duration::from_millis(10);
/// A daemon that was started just before us, as in `gpuslice daemon &`, may not have begun yet.
const HEAD_START: Duration = Duration::from_millis(500);
/// NVML can take many seconds to wake the cards.
const LONGEST_START: Duration = Duration::from_secs(60);
const LONGEST_CALL: Duration = Duration::from_secs(30);

pub struct Client {
    home: Home,
}

fn is_listening(home: &Home) -> Result<bool, Error> {
    match home.socket().and_then(|socket| UnixStream::connect(socket.path)) {
        Ok(_) => Ok(true),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(false),
        Err(cause) => Err(cause).on("reach the daemon in", home.path()),
    }
}

/// Waits for `at_least`, and then for as long as some daemon is starting.
fn wait_for_daemon(home: &Home, at_least: Duration) -> Result<bool, Error> {
    let began = Instant::now();
    while !is_listening(home)? {
        if began.elapsed() >= LONGEST_START || (began.elapsed() >= at_least && !home.is_claimed()) {
            return Ok(false);
        }
        thread::sleep(RETRY);
    }
    Ok(true)
}

/// The daemon detaches itself, and leaves a minute after its last tenant.
fn spawn_daemon(home: &Home) -> Result<Child, Error> {
    let program = std::env::current_exe().on("find", "gpuslice".as_ref())?;
    let mut command = Command::new(&program);
    leave_slice(&mut command);
    command.args(["daemon", "--detach"]).env(Home::VARIABLE, home.path()).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().on("start", &program)
}

impl Client {
    pub fn connect(home: &Home) -> Result<Self, Error> {
        let found = wait_for_daemon(home, HEAD_START)?;
        found.then(|| Self { home: home.clone() }).ok_or_else(|| Error::NoDaemon(home.path().into()))
    }

    pub fn connect_or_start(home: &Home) -> Result<Self, Error> {
        // A daemon that is being started by hand, perhaps with other settings, goes first.
        if !wait_for_daemon(home, HEAD_START)? {
            let output = spawn_daemon(home)?.wait_with_output().on("start a daemon in", home.path())?;
            if !wait_for_daemon(home, Duration::ZERO)? {
                let reason = String::from_utf8_lossy(&output.stderr);
                return Err(Error::Remote(
                    reason
                        .lines()
                        .last()
                        .unwrap_or("the daemon did not start")
                        .trim_start_matches("gpuslice: ")
                        .into(),
                ));
            }
        }
        Ok(Self { home: home.clone() })
    }

    #[tokio::main(flavor = "current_thread")]
    async fn call<T>(
        &self,
        call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        let socket = self.home.socket().on("open", self.home.path())?;
        let endpoint = Endpoint::try_from(format!("unix://{}", socket.path)).map_err(|_| Error::Closing)?;
        let reply = async {
            let channel = endpoint.connect().await.map_err(|_| Error::Closing)?;
            call(AdminClient::new(channel)).await.map(Response::into_inner).map_err(|status| {
                match status.code() {
                    Code::Unavailable | Code::Unknown | Code::Cancelled => Error::Closing,
                    _ => Error::Remote(status.message().into()),
                }
            })
        };
        let silent =
            || Error::Remote(format!("the daemon in {:?} does not answer; restart it", self.home.path()));
        tokio::time::timeout(LONGEST_CALL, reply).await.map_err(|_| silent())?
    }

    /// Books slices for this process and its descendants.
    pub fn admit(&self, application: Application) -> Result<api::AdmitResponse, Error> {
        self.call(async |mut admin| admin.admit(api::AdmitRequest::from(application)).await)
    }

    /// Books slices for containers, until they are deleted.
    pub fn create(&self, application: Application) -> Result<api::AdmitResponse, Error> {
        self.call(async |mut admin| admin.create(api::AdmitRequest::from(application)).await)
    }

    pub fn delete(&self, name: String) -> Result<(), Error> {
        self.call(async |mut admin| admin.delete(api::DeleteRequest { name }).await).map(drop)
    }

    pub fn stop(&self, name: String) -> Result<(), Error> {
        self.call(async |mut admin| admin.stop(api::StopRequest { name }).await).map(drop)
    }

    pub fn resize(&self, name: String, change: Change) -> Result<api::ResizeResponse, Error> {
        self.call(async |mut admin| admin.resize(api::ResizeRequest::new(name, change)).await)
    }

    /// With no `cards`, for all of them.
    pub fn set_policy(&self, policy: Policy, cards: Vec<String>) -> Result<(), Error> {
        let request = api::SetPolicyRequest { policy: policy.to_string(), cards };
        self.call(async |mut admin| admin.set_policy(request).await).map(drop)
    }

    pub fn status(&self) -> Result<api::StatusResponse, Error> {
        self.call(async |mut admin| admin.status(api::StatusRequest {}).await)
    }
}
