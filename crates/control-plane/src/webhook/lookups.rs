//! The webhook's questions to the API server, within the time that the webhook has for its own answer.

use crate::webhook::ownership::Neighbours;
use backon::{ExponentialBuilder, Retryable};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// The API server waits five seconds for us.
const TIME_FOR_LOOKUPS: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A lookup has failed, which says nothing of the object under review.
#[derive(Debug, thiserror::Error)]
#[error("gpuslice could not read {what} from the API server ({cause})")]
pub struct Outage {
    what: &'static str,
    cause: String,
}

/// The lookups of one review, which share a deadline.
pub struct Lookups {
    client: Client,
    deadline: Instant,
}

fn is_temporary(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if status.code < 500 && status.code != 429)
}

impl Lookups {
    pub fn new(client: Client) -> Self {
        Self { client, deadline: Instant::now() + TIME_FOR_LOOKUPS }
    }

    async fn retry<T, F: Future<Output = kube::Result<T>>>(
        &self,
        what: &'static str,
        call: impl FnMut() -> F,
    ) -> Result<T, Outage> {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .with_jitter()
            .without_max_times();
        let mut last = "no answer came".to_string();
        let attempts = call.retry(pauses).when(is_temporary).notify(|cause, _| last = cause.to_string());
        match timeout_at(self.deadline, attempts).await {
            Ok(answer) => answer.map_err(|cause| Outage { what, cause: cause.to_string() }),
            Err(_) => Err(Outage { what, cause: last }),
        }
    }

    pub async fn namespace(&self, name: &str) -> Result<Namespace, Outage> {
        let namespaces = Api::all(self.client.clone());
        self.retry("the namespace", || namespaces.get(name)).await
    }

    /// Finds out which other systems are installed. `hami` says whether HAMi's webhook is there.
    pub async fn neighbours(&self, hami: bool) -> Result<Neighbours, Outage> {
        let groups =
            self.retry("which schedulers are installed", || self.client.list_api_groups()).await?.groups;
        let has = |name: &str| groups.iter().any(|group| group.name == name);
        Ok(Neighbours { hami, kai: has("scheduling.run.ai"), volcano: has("scheduling.volcano.sh") })
    }
}
