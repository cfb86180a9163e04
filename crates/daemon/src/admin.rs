//! The admin API of `proto/admin.proto`.

use crate::admission::{Application, Tenure};
use crate::api::{self, admit_request::Memory as WireMemory, resize_request::Memory as NewMemory};
use crate::error::Error;
use crate::node::{Caller, Node};
use crate::tenant::Tenant;
use gpuslice_allocation::{Change, Memory, Priority, Request, ResizeRefusal};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Code, Response, Status};

const RETRY: Duration = Duration::from_millis(20);
/// A process's memory outlasts it. A script's next `run` should not be refused for that.
const MEMORY_PATIENCE: Duration = Duration::from_secs(2);
/// How long a tenant has to end after each signal.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Service(pub Arc<Mutex<Node>>);

impl Service {
    /// NVML and `/proc` can be slow, so the node is used off the runtime's thread.
    pub async fn with_node<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut Node) -> T + Send + 'static,
    ) -> T {
        let node = self.0.clone();
        tokio::task::spawn_blocking(move || action(&mut node.lock())).await.expect("the node does not panic")
    }

    async fn book(
        &self,
        request: tonic::Request<api::AdmitRequest>,
        tenure: Tenure,
    ) -> Result<Response<api::AdmitResponse>, Status> {
        let (caller, deadline) = (caller(&request)?, Instant::now() + MEMORY_PATIENCE);
        let application = Application::try_from(request.into_inner())?;
        loop {
            let (application, patient) = (application.clone(), Instant::now() < deadline);
            match self.with_node(move |node| node.admit(&application, caller, tenure, patient)).await? {
                Some(response) => return Ok(Response::new(response)),
                None => sleep(RETRY).await,
            }
        }
    }
}

fn caller<T>(request: &tonic::Request<T>) -> Result<Caller, Error> {
    let peer = request
        .extensions()
        .get::<UdsConnectInfo>()
        .and_then(|info| info.peer_cred)
        .ok_or(Error::UnseenCaller)?;
    Ok(Caller { uid: peer.uid(), pid: peer.pid().unwrap_or(0) })
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_)
            | Error::UnfitDeviceName(_)
            | Error::NoCandidates(_)
            | Error::UnknownPolicy(_) => Code::InvalidArgument,
            Error::NotResized(ResizeRefusal::BelowUse { .. }) => Code::FailedPrecondition,
            Error::Refused(_) | Error::NotResized(_) => Code::ResourceExhausted,
            Error::NameTaken(_) => Code::AlreadyExists,
            Error::NoSuchTenant(_) | Error::NoSuchCard(_) => Code::NotFound,
            Error::NotOwner(..) | Error::NotOperator(_) => Code::PermissionDenied,
            Error::UnseenCaller
            | Error::Survived(_)
            | Error::InPod(_)
            | Error::NoDevice(_)
            | Error::IsDevice(_)
            | Error::InUse(_) => Code::FailedPrecondition,
            Error::Closing => Code::Unavailable,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

impl From<Application> for api::AdmitRequest {
    fn from(Application { name, program, request, priority, candidates, without_shim }: Application) -> Self {
        Self {
            name: name.map(|name| name.to_string()).unwrap_or_default(),
            program,
            memory: Some(match request.memory {
                Memory::Amount(bytes) => WireMemory::MemoryBytes(bytes.0),
                Memory::Millionths(part) => WireMemory::MemoryMillionths(part),
            }),
            core_percent: request.core.map(u32::from),
            cards: request.cards.get(),
            high_priority: priority == Priority::High,
            candidates,
            without_shim,
        }
    }
}

impl TryFrom<api::AdmitRequest> for Application {
    type Error = Error;

    fn try_from(wire: api::AdmitRequest) -> Result<Self, Error> {
        let memory = match wire.memory.unwrap_or(WireMemory::MemoryBytes(0)) {
            WireMemory::MemoryBytes(bytes) => Memory::amount(bytes)?,
            WireMemory::MemoryMillionths(part) => Memory::millionths(part)?,
        };
        let core = wire.core_percent.map(TryInto::try_into).transpose()?;
        Ok(Self {
            name: (!wire.name.is_empty()).then(|| wire.name.parse()).transpose()?,
            program: wire.program,
            request: Request { memory, core, cards: wire.cards.try_into()? },
            priority: if wire.high_priority { Priority::High } else { Priority::Normal },
            candidates: wire.candidates,
            without_shim: wire.without_shim,
        })
    }
}

impl api::ResizeRequest {
    pub(crate) fn new(name: String, Change { memory, core }: Change) -> Self {
        let memory = memory.map(|memory| match memory {
            Memory::Amount(bytes) => NewMemory::MemoryBytes(bytes.0),
            Memory::Millionths(part) => NewMemory::MemoryMillionths(part),
        });
        Self { name, memory, core_percent: core.map(|share| share.map_or(0, u32::from)) }
    }

    fn change(&self) -> Result<Change, Error> {
        let memory = self.memory.map(|memory| match memory {
            NewMemory::MemoryBytes(bytes) => Memory::amount(bytes),
            NewMemory::MemoryMillionths(part) => Memory::millionths(part),
        });
        let core = self.core_percent.map(|percent| (percent > 0).then(|| percent.try_into()).transpose());
        Ok(Change::new(memory.transpose()?, core.transpose()?)?)
    }
}

#[tonic::async_trait]
impl api::admin_server::Admin for Service {
    async fn admit(
        &self,
        request: tonic::Request<api::AdmitRequest>,
    ) -> Result<Response<api::AdmitResponse>, Status> {
        self.book(request, Tenure::Process).await
    }

    async fn create(
        &self,
        request: tonic::Request<api::AdmitRequest>,
    ) -> Result<Response<api::AdmitResponse>, Status> {
        self.book(request, Tenure::UntilDeleted).await
    }

    async fn delete(
        &self,
        request: tonic::Request<api::DeleteRequest>,
    ) -> Result<Response<api::DeleteResponse>, Status> {
        let caller = caller(&request)?;
        self.with_node(move |node| node.delete(&request.get_ref().name, caller)).await?;
        Ok(Response::new(api::DeleteResponse {}))
    }

    async fn stop(
        &self,
        request: tonic::Request<api::StopRequest>,
    ) -> Result<Response<api::StopResponse>, Status> {
        let caller = caller(&request)?;
        // The folder identifies the tenant from now on, since its name may be taken again.
        let identify = move |node: &mut Node| {
            let position = node.authorize(&request.get_ref().name, caller)?;
            let Tenant { record, folder, .. } = &node.tenants[position];
            match record.device {
                Some(_) => Err(Error::IsDevice(record.name.clone())),
                None => Ok((record.name.clone(), folder.path.clone())),
            }
        };
        let (name, folder) = self.with_node(identify).await?;
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let (deadline, mut unsent) = (Instant::now() + GRACE, true);
            while Instant::now() < deadline {
                // A process may fork just before it is killed, so the kill is repeated.
                let (folder, signal) = (
                    folder.clone(),
                    (std::mem::take(&mut unsent) || signal == Signal::SIGKILL).then_some(signal),
                );
                if !self.with_node(move |node| node.signal(&folder, signal)).await {
                    return Ok(Response::new(api::StopResponse {}));
                }
                sleep(RETRY).await;
            }
        }
        Err(Error::Survived(name).into())
    }

    async fn resize(
        &self,
        request: tonic::Request<api::ResizeRequest>,
    ) -> Result<Response<api::ResizeResponse>, Status> {
        let (caller, change) = (caller(&request)?, request.get_ref().change()?);
        let notice = self.with_node(move |node| node.resize(&request.get_ref().name, change, caller)).await?;
        Ok(Response::new(api::ResizeResponse { notice }))
    }

    async fn set_policy(
        &self,
        request: tonic::Request<api::SetPolicyRequest>,
    ) -> Result<Response<api::SetPolicyResponse>, Status> {
        let (caller, policy) = (caller(&request)?, request.get_ref().policy.parse().map_err(Error::from)?);
        self.with_node(move |node| node.set_policy(policy, &request.get_ref().cards, caller)).await?;
        Ok(Response::new(api::SetPolicyResponse {}))
    }

    async fn status(
        &self,
        _: tonic::Request<api::StatusRequest>,
    ) -> Result<Response<api::StatusResponse>, Status> {
        Ok(Response::new(self.with_node(Node::status).await))
    }
}
