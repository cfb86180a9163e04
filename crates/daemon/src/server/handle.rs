//! The way to the node's thread. Whatever can be slow is awaited here, so that only its own caller waits.

use crate::config::directory::Directory;
use crate::error::{Error, OnPath};
use crate::gpu::probe::Pending;
use crate::node::orchestration::{self, ClaimRequest, ContainerRequest, Inventory, PodUpdate, TenantFiles};
use crate::node::startup::{self, Surroundings};
use crate::node::{coordinator::Node, rounds, settings::Settings, status, stopping};
use crate::notices::Notice;
use crate::state::writer::Writer;
use crate::tenants::{lasting::LastingRecords, rings::Rings};
use gpuslice_admin::api::{Container, StatusResponse};
use gpuslice_allocation::{Allocation, Arrival, Placed};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, broadcast, oneshot};
use tokio::time::{sleep, timeout};

const TRIAL_POLL: Duration = Duration::from_millis(10);
/// After this, `status` goes by the last survey.
const STATUS_PATIENCE: Duration = Duration::from_millis(500);

/// A caller waits this long for the driver's memory limits, and then goes on without them.
const LIMIT_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn await_limits(calls: Vec<Pending<()>>) {
    let deadline = Instant::now() + LIMIT_PATIENCE;
    for call in calls {
        if let Err(cause) = call.answer_by(deadline).await {
            tracing::warn!("a tenant goes on without a new limit of the driver's: {cause}");
        }
    }
}

type Job = Box<dyn FnOnce(&mut Node) + Send>;

fn reply_to<T>(caller: oneshot::Sender<T>, answer: T) {
    // The send fails only if the caller has left.
    let _ = caller.send(answer);
}

/// The node lasts as long as any handle does.
#[derive(Clone)]
pub struct NodeHandle {
    jobs: mpsc::Sender<Job>,
    around: Arc<Surroundings>,
    /// The time at which the last survey began. Its lock is held during a survey.
    surveyed_at: Arc<Mutex<Instant>>,
    /// Pods' wishes for growth wait here for the agent, which knows the namespaces' quotas.
    pods_rings: Rings,
}

impl NodeHandle {
    pub(crate) async fn start(settings: &Settings, around: Surroundings) -> Result<Self, Error> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (report, started) = oneshot::channel();
        let own = Self {
            jobs,
            around: Arc::new(around.clone()),
            surveyed_at: Arc::new(Mutex::new(Instant::now())),
            pods_rings: Rings::default(),
        };
        let overbook = settings.config.overbook.unwrap_or_default();
        let settings = settings.clone();
        let run = move || match startup::start(&settings, around) {
            Ok(mut node) => {
                reply_to(report, Ok(()));
                for job in queue {
                    job(&mut node);
                }
            }
            Err(cause) => reply_to(report, Err(cause)),
        };
        let thread = std::thread::Builder::new().name("node".into()).spawn(run);
        thread.on("start a thread for", own.around.storage.state.path())?;
        started.await.expect("the node does not panic")?;
        // The keeper of MPS logs a failure, and tries again.
        let _ = own.follow_mps().await;
        let prove = |node: &mut Node| {
            node.refresh_cards();
            node.prove_driver_limits();
        };
        own.call_to_book(prove).await;
        own.call_to_book(move |node| node.set_overbooking(overbook)).await;
        own.until_proven().await;
        Ok(own)
    }

    /// Starts and ends MPS as the cards' policies say.
    pub(crate) async fn follow_mps(&self) -> Result<(), Error> {
        let outcome =
            self.call(|node| node.hardware.mps.follow(node.hardware.policies.parallel_cards())).await;
        outcome.await.map_err(|_| Error::Closing)?.map_err(Error::NoMps)
    }

    pub(crate) fn makes_cgroups(&self) -> bool {
        self.around.makes_cgroups
    }

    pub(crate) fn directory(&self) -> &Directory {
        &self.around.directory
    }

    pub(crate) fn rings(&self) -> &Rings {
        &self.around.growth
    }

    pub(crate) fn pods_rings(&self) -> &Rings {
        &self.pods_rings
    }

    pub(crate) fn writer(&self) -> &Writer {
        &self.around.storage.writer
    }

    /// Waits until the lasting record of the tenant in this folder is written or removed.
    /// Returns the cause if that fails.
    pub(crate) async fn until_record_has_changed(&self, tenant: &Path) -> Result<(), String> {
        self.writer().until_changed(&LastingRecords(self.around.storage.clone()).path(tenant)).await
    }

    fn send(&self, job: impl FnOnce(&mut Node) + Send + 'static) {
        // The node's thread lasts as long as any handle does.
        let _ = self.jobs.send(Box::new(job));
    }

    /// Runs `job` on the node's thread. Calls run one at a time, in order.
    /// A call that waits takes no thread, and is skipped if its caller has left.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        self.send(move |node| {
            if !reply.is_closed() {
                let answer = job(node);
                reply_to(reply, answer);
            }
        });
        answer.await.expect("the node does not panic")
    }

    /// Afterwards, the node has a survey that began after this call did. Callers that wait together share one survey.
    pub(crate) async fn survey(&self, thoroughly: bool) {
        let own = self.clone();
        let asked_at = Instant::now();
        let survey = async move {
            let mut surveyed_at = own.surveyed_at.lock().await;
            if *surveyed_at > asked_at && !thoroughly {
                return;
            }
            *surveyed_at = Instant::now();
            let questions = own.call(move |node| rounds::begin_survey(node, thoroughly)).await;
            let answers = questions.answers().await;
            own.send(|node| rounds::finish_survey(node, answers));
        };
        // The survey is a task of its own, so that a caller that leaves does not take it from the others.
        // The task fails only as the daemon ends.
        let _ = tokio::spawn(survey).await;
    }

    async fn until_proven(&self) {
        while self.call(Node::is_proving_cards).await {
            sleep(TRIAL_POLL).await;
        }
    }

    /// Runs a job that may book memory. Such a job needs a new survey, and must not run while a trial is on the cards.
    pub(crate) async fn call_to_book<T: Send + 'static>(
        &self,
        mut job: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        loop {
            self.until_proven().await;
            self.survey(false).await;
            let run_or_hand_back =
                |node: &mut Node| if node.is_proving_cards() { Err(job) } else { Ok(job(node)) };
            match self.call(run_or_hand_back).await {
                Ok(answer) => return answer,
                Err(put_off) => job = put_off,
            }
        }
    }

    /// Books, and waits until the pods are stored. A failure to store is ignored:
    /// the pods' annotations still hold their cards, and containers must start even on a full disk.
    async fn call_for_pods<T: Send + 'static>(&self, job: impl FnOnce(&mut Node) -> T + Send + 'static) -> T {
        let answer = self.call_to_book(job).await;
        self.writer().until_done().await;
        answer
    }

    /// Stores one of the agent's own files through the writer, since limits would wait while the agent's thread waited
    /// for the disk. On a full disk, the writer tries again later.
    pub async fn store(&self, path: PathBuf, value: impl Serialize + Send + 'static) {
        self.writer().store_for_good(path, value, 0o600);
        self.writer().until_done().await;
    }

    pub async fn status(&self) -> StatusResponse {
        // After a timeout, the status goes by the last survey.
        let _ = timeout(STATUS_PATIENCE, self.survey(false)).await;
        self.call(status::status).await
    }

    pub async fn flush_history(&self) {
        let flush = |node: &mut Node| {
            node.reap();
            node.sample();
            node.watch.recorder.flush()
        };
        let written = self.call(flush).await;
        // The wait fails only if the history's thread has ended, and then nothing is left to wait for.
        let _ = written.await;
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.around.notices.subscribe()
    }

    /// Releases what has ended, and then looks at the cards.
    pub async fn update_pods(&self, update: PodUpdate) -> Inventory {
        self.call(|node| orchestration::update_pods(node, update)).await;
        self.call_to_book(orchestration::inventory).await
    }

    /// Pods are given by UID. Returns the reason for each pod that is refused, and the inventory afterwards.
    pub async fn admit_pods(
        &self,
        pods: Vec<(String, Allocation, Arrival)>,
    ) -> (BTreeMap<String, String>, Inventory) {
        let admit = |node: &mut Node| {
            let refusals = orchestration::admit_pods(node, pods);
            (refusals, orchestration::inventory(node))
        };
        self.call_for_pods(admit).await
    }

    pub async fn open_container(&self, request: ContainerRequest) -> Result<TenantFiles, Error> {
        self.call(|node| orchestration::open_container(node, request)).await
    }

    /// Returns false if the container has not started yet.
    pub async fn resize_container(&self, container: Container, new: Placed) -> Result<bool, Error> {
        self.call_for_pods(move |node| orchestration::resize_container(node, container, &new)).await
    }

    /// Returns the device's full name.
    pub async fn prepare_claim(&self, request: ClaimRequest) -> Result<String, Error> {
        self.call_to_book(|node| orchestration::prepare_claim(node, request)).await
    }

    /// Containers that start with this claim's device from now on get the shim.
    pub async fn require_shim(&self, device: String) -> Result<(), Error> {
        self.call(move |node| orchestration::set_claims_shim(node, &device, false).map(drop)).await
    }

    /// Frees the devices whose names start with `prefix`.
    pub async fn unprepare_claim(&self, prefix: String) -> Result<(), Error> {
        self.call(move |node| stopping::delete_claims(node, &prefix)).await
    }
}
