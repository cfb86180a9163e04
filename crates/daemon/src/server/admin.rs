//! The admin API of `proto/admin.proto`.

use super::connections::Peer;
use super::handle::NodeHandle;
use crate::error::Error;
use crate::node::admission::Caller;
use crate::node::coordinator::Node;
use crate::node::moves::{Direction, Order};
use gpuslice_admin::{Application, Tenure, api};
use gpuslice_allocation::ResizeRefusal;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tonic::{Code, Response, Status};

const RETRY: Duration = Duration::from_millis(20);
/// A process's memory outlasts it. A script's next `run` should not be refused for that.
const MEMORY_PATIENCE: Duration = Duration::from_secs(2);

/// Less than a client waits for an answer.
const MOVE_PATIENCE: Duration = Duration::from_secs(20);

pub struct AdminService(pub NodeHandle);

impl AdminService {
    async fn carry_out(
        &self,
        request: tonic::Request<api::MoveRequest>,
        direction: Direction,
    ) -> Result<Response<api::MoveResponse>, Status> {
        let ((caller, _call), deadline) = (caller(&request)?, Instant::now() + MOVE_PATIENCE);
        let order = self
            .0
            .call(move |node| Order::give(&request.get_ref().name, direction, caller, node.tenants()))
            .await?;
        loop {
            let order = order.clone();
            let done = self.0.call(move |node| order.is_done(node.tenants())).await?;
            if done || Instant::now() > deadline {
                return Ok(Response::new(api::MoveResponse { done }));
            }
            sleep(RETRY).await;
        }
    }

    async fn book(
        &self,
        request: tonic::Request<api::AdmitRequest>,
        tenure: Tenure,
    ) -> Result<Response<api::AdmitResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        let mut application = Application::try_from(request.into_inner()).map_err(Error::Invalid)?;
        let owner = application.owner.take().filter(|_| tenure == Tenure::UntilDeleted);
        let owner = self.0.directory().uid_of(owner).await?;
        application.owner = owner.map(|uid| uid.to_string());
        self.0.directory().await_news(owner.filter(|_| caller.is_operator()).unwrap_or(caller.uid)).await;
        let deadline = Instant::now() + MEMORY_PATIENCE;
        loop {
            let (application, patient) = (application.clone(), Instant::now() < deadline);
            let admit = move |node: &mut Node| node.admit(&application, caller, tenure, patient);
            let response = match tenure {
                Tenure::Process => self.0.call_between_trials(admit).await,
                Tenure::UntilDeleted => self.0.call_for_good(admit).await,
            };
            match response? {
                Some(response) => return Ok(Response::new(response)),
                None => sleep(RETRY).await,
            }
        }
    }
}

/// With what keeps the connection open until the call is answered.
fn caller<T>(request: &tonic::Request<T>) -> Result<(Caller, impl Send + use<T>), Error> {
    let peer = request.extensions().get::<Peer>().ok_or(Error::UnseenCaller)?;
    let credentials = peer.credentials.ok_or(Error::UnseenCaller)?;
    Ok((Caller { uid: credentials.uid(), pid: credentials.pid().unwrap_or(0) }, peer.begin_call()))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_)
            | Error::UnfitDeviceName(_)
            | Error::NoCandidates(_)
            | Error::UnknownPolicy(_) => Code::InvalidArgument,
            Error::NotResized(ResizeRefusal::BelowUse { .. }) => Code::FailedPrecondition,
            Error::Refused(_)
            | Error::NoRoomNow(_)
            | Error::NeverFits(_)
            | Error::NotResized(_)
            | Error::Conflict(_)
            | Error::OutOfDescriptors(_) => Code::ResourceExhausted,
            Error::NameTaken(_) => Code::AlreadyExists,
            Error::NoSuchTenant(_) | Error::NoSuchUser(_) | Error::NoSuchCard(_) => Code::NotFound,
            Error::NotOwner(..) | Error::NoHighPriority(_) | Error::SizeFixed(_) | Error::NotOperator(_) => {
                Code::PermissionDenied
            }
            Error::UnseenCaller
            | Error::RootsMachine
            | Error::UnknownUser(_)
            | Error::Survived(_)
            | Error::InPod(_)
            | Error::NoDevice(_)
            | Error::NotEnterable(_)
            | Error::IsDevice(_)
            | Error::Entered(_)
            | Error::NotSuspendable(_)
            | Error::Immovable(..)
            | Error::InUse(_) => Code::FailedPrecondition,
            Error::Closing | Error::CardTaken => Code::Unavailable,
            _ => Code::Internal,
        };
        let mut status = Self::new(code, error.to_string());
        if matches!(error, Error::NoRoomNow(_) | Error::OutOfDescriptors(_) | Error::UnknownUser(_)) {
            status.metadata_mut().insert(api::RETRY_METADATA, 1.into());
        }
        status
    }
}

#[tonic::async_trait]
impl api::admin_server::Admin for AdminService {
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
        let (caller, _call) = caller(&request)?;
        self.0.call(move |node| node.delete(&request.get_ref().name, caller)).await?;
        Ok(Response::new(api::DeleteResponse {}))
    }

    async fn stop(
        &self,
        request: tonic::Request<api::StopRequest>,
    ) -> Result<Response<api::StopResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        self.0.directory().await_name(caller.uid).await;
        let uid = self.0.directory().uid_of(request.get_ref().user.clone()).await?;
        let paths = self.0.call(move |node| node.stop(request.get_ref(), uid, caller)).await?;
        loop {
            let paths = paths.clone();
            if self.0.call(move |node| node.has_stopped(&paths)).await? {
                return Ok(Response::new(api::StopResponse {}));
            }
            sleep(RETRY).await;
        }
    }

    async fn enter(
        &self,
        request: tonic::Request<api::EnterRequest>,
    ) -> Result<Response<api::AdmitResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        Ok(Response::new(self.0.call(move |node| node.enter(&request.get_ref().name, caller)).await?))
    }

    async fn flush_history(
        &self,
        request: tonic::Request<api::FlushHistoryRequest>,
    ) -> Result<Response<api::FlushHistoryResponse>, Status> {
        let _call = caller(&request)?;
        self.0.flush_history().await;
        Ok(Response::new(api::FlushHistoryResponse {}))
    }

    async fn resize(
        &self,
        request: tonic::Request<api::ResizeRequest>,
    ) -> Result<Response<api::ResizeResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        let change = request.get_ref().change().map_err(Error::Invalid)?;
        let notice =
            self.0.call_for_good(move |node| node.resize(&request.get_ref().name, change, caller)).await?;
        Ok(Response::new(api::ResizeResponse { notice }))
    }

    async fn suspend(
        &self,
        request: tonic::Request<api::MoveRequest>,
    ) -> Result<Response<api::MoveResponse>, Status> {
        self.carry_out(request, Direction::Out).await
    }

    async fn resume(
        &self,
        request: tonic::Request<api::MoveRequest>,
    ) -> Result<Response<api::MoveResponse>, Status> {
        self.carry_out(request, Direction::In).await
    }

    async fn set_policy(
        &self,
        request: tonic::Request<api::SetPolicyRequest>,
    ) -> Result<Response<api::SetPolicyResponse>, Status> {
        let ((caller, _call), policy) =
            (caller(&request)?, request.get_ref().policy.parse().map_err(Error::UnknownPolicy)?);
        self.0.call_for_good(move |node| node.set_policy(policy, &request.get_ref().cards, caller)).await?;
        Ok(Response::new(api::SetPolicyResponse {}))
    }

    async fn status(
        &self,
        request: tonic::Request<api::StatusRequest>,
    ) -> Result<Response<api::StatusResponse>, Status> {
        let _call = caller(&request)?;
        Ok(Response::new(self.0.status().await))
    }
}
