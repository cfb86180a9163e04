//! The way to the node, which has a thread of its own: NVML and `/proc` can be slow.

use crate::config::directory::Directory;
use crate::error::{Error, OnPath};
use crate::node::coordinator::{Node, TRIAL_POLL};
use crate::node::orchestration::{ClaimRequest, ContainerRequest, Inventory, PodUpdate, TenantFiles};
use crate::node::settings::Settings;
use crate::notices::{Notice, Notices};
use crate::state::syncer::until_synced;
use gpuslice_admin::Home;
use gpuslice_admin::api::{Container, StatusResponse};
use gpuslice_allocation::{Allocation, Arrival, Placed};
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use tokio::sync::{Notify, broadcast, oneshot};

type Job = Box<dyn FnOnce(&mut Node) + Send>;

/// The node lasts as long as any handle does.
#[derive(Clone)]
pub struct NodeHandle {
    jobs: mpsc::Sender<Job>,
    notices: Notices,
    directory: Directory,
}

impl NodeHandle {
    pub(crate) async fn start(home: &Home, settings: &Settings, on_exit: Arc<Notify>) -> Result<Self, Error> {
        let ((jobs, queue), (report, started), notices) =
            (mpsc::channel::<Job>(), oneshot::channel(), Notices::default());
        let (own_home, settings, own_notices) = (home.clone(), settings.clone(), notices.clone());
        let directory = Directory::load(home)?;
        let own_directory = directory.clone();
        let run = move || match Node::start(own_home, &settings, own_notices, own_directory, on_exit) {
            Ok(mut node) => {
                let _ = report.send(Ok(()));
                queue.iter().for_each(|job| job(&mut node));
            }
            Err(cause) => _ = report.send(Err(cause)),
        };
        std::thread::Builder::new().name("node".into()).spawn(run).on("start a thread for", home.path())?;
        started.await.expect("the node does not panic").map(|()| Self { jobs, notices, directory })
    }

    pub(crate) fn directory(&self) -> &Directory {
        &self.directory
    }

    /// Calls run one at a time, in order. One that waits takes no thread, and is skipped if its caller has left.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move |node| {
            if !reply.is_closed() {
                let _ = reply.send(job(node));
            }
        }));
        answer.await.expect("the node does not panic")
    }

    /// For a call that may book memory.
    pub(crate) async fn call_between_trials<T: Send + 'static>(
        &self,
        mut job: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        loop {
            match self.call(|node| if node.is_proving_cards() { Err(job) } else { Ok(job(node)) }).await {
                Ok(answer) => return answer,
                Err(put_off) => job = put_off,
            }
            tokio::time::sleep(TRIAL_POLL).await;
        }
    }

    /// For a call whose answer must hold after a power cut.
    pub(crate) async fn call_for_good<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        let answer = self.call_between_trials(job).await;
        until_synced().await;
        answer
    }

    pub async fn status(&self) -> StatusResponse {
        self.call(Node::status).await
    }

    pub async fn flush_history(&self) {
        let _ = self.call(Node::flush_history).await.await;
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.notices.subscribe()
    }

    /// Releases what has ended, and then looks at the cards.
    pub async fn update_pods(&self, update: PodUpdate) -> Inventory {
        self.call(|node| node.update_pods(update)).await;
        self.call_between_trials(|node| node.inventory()).await
    }

    /// Pods are given by UID. Also returns why each of those that are refused is.
    pub async fn admit_pods(
        &self,
        pods: Vec<(String, Allocation, Arrival)>,
    ) -> (BTreeMap<String, String>, Inventory) {
        self.call_for_good(|node| (node.orchestration().admit_pods(pods), node.inventory())).await
    }

    pub async fn open_container(&self, request: ContainerRequest) -> Result<TenantFiles, Error> {
        self.call(|node| node.orchestration().open_container(request)).await
    }

    /// False where the container has not started yet.
    pub async fn resize_container(&self, container: Container, new: Placed) -> Result<bool, Error> {
        self.call_for_good(move |node| node.orchestration().resize_container(container, &new)).await
    }

    /// Returns the device's full name.
    pub async fn prepare_claim(&self, request: ClaimRequest) -> Result<String, Error> {
        self.call_for_good(|node| node.orchestration().prepare_claim(request)).await
    }

    /// Containers that start with this claim's device from now on get the shim.
    pub async fn require_shim(&self, device: String) -> Result<(), Error> {
        self.call(move |node| node.orchestration().set_claims_shim(&device, false).map(drop)).await
    }

    /// Frees the devices whose names start with `prefix`.
    pub async fn unprepare_claim(&self, prefix: String) -> Result<(), Error> {
        self.call(move |node| node.delete_devices(|device| device.starts_with(&prefix))).await
    }
}
