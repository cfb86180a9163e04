//! The admin API of `proto/admin.proto`.

use super::connections::Peer;
use super::handle::{NodeHandle, await_limits};
use crate::books::{requests::Caller, rules::rules_of};
use crate::config::directory::ask;
use crate::error::Error;
use crate::node::coordinator::Node;
use crate::node::moves::{Direction, Order};
use crate::node::{jobs, operation, resizing, stopping};
use crate::os::cgroups;
use crate::state::shim::hash;
use gpuslice_admin::{Application, Tenure, api};
use gpuslice_allocation::ResizeRefusal;
use gpuslice_timeshare::Policy;
use std::{path::PathBuf, time::Duration};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Code, Response, Status};

const RETRY: Duration = Duration::from_millis(20);
/// A process's memory outlasts it. A script's next `run` should not be refused for that.
const MEMORY_PATIENCE: Duration = Duration::from_secs(2);

/// This is less than the time for which a client waits for an answer.
const MOVE_PATIENCE: Duration = Duration::from_secs(20);

pub struct AdminService {
    pub node: NodeHandle,
}

impl AdminService {
    async fn carry_out(
        &self,
        request: tonic::Request<api::MoveRequest>,
        direction: Direction,
    ) -> Result<Response<api::MoveResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        let deadline = Instant::now() + MOVE_PATIENCE;
        let give = move |node: &mut Node| Order::give(node, &request.get_ref().name, direction, caller);
        let (order, taken) = self.node.call(give).await?;
        // After a timeout, the loop below reports how far the move has come.
        let _ = timeout_at(deadline, taken).await;
        loop {
            let order = order.clone();
            let done = self.node.call(move |node| order.is_done(&node.tenants)).await?;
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
        let owner = self.node.directory().uid_of(owner).await?;
        application.owner = owner.map(|uid| uid.to_string());
        let booked_for = owner.filter(|_| caller.is_operator).unwrap_or(caller.uid);
        self.node.directory().await_news(booked_for).await;
        let deadline = Instant::now() + MEMORY_PATIENCE;
        let response = loop {
            let application = application.clone();
            let patient = Instant::now() < deadline;
            let admit = move |node: &mut Node| jobs::admit(node, &application, caller, tenure, &[], patient);
            match self.node.call_to_book(admit).await? {
                Some(response) => break response,
                None => sleep(RETRY).await,
            }
        };
        if response.queued.is_some() {
            return Ok(Response::new(response));
        }
        if tenure == Tenure::UntilDeleted {
            self.node.until_record_has_changed(response.folder.as_ref()).await.map_err(Error::NotStored)?;
        } else if !application.for_parent {
            self.give_cgroup(caller, response.folder.clone()).await;
        }
        Ok(Response::new(response))
    }

    /// Moves the caller into the tenant's cgroup, and sets the driver's memory limit on that.
    async fn give_cgroup(&self, caller: Caller, folder: String) {
        if !self.node.makes_cgroups() || caller.pid <= 0 {
            return;
        }
        let tenant = PathBuf::from(&folder);
        // A failure is ignored: without a cgroup, the job's processes are known by their marks and ancestors.
        ask(move || cgroups::enter(caller.pid, folder.as_ref(), &hash(&[folder.as_bytes()]))).await;
        let limit = move |node: &mut Node| {
            node.tenants.note_cgroups(&tenant);
            node.limit_in_driver(&tenant)
        };
        let calls = self.node.call(limit).await;
        await_limits(calls).await;
    }

    /// Returns once NVML has closed the cards that are released, and has found those that are not.
    async fn await_releases(&self) {
        let library = self.node.call(|node| node.hardware.cards.library().clone()).await;
        let deadline = Instant::now() + MOVE_PATIENCE;
        while library.needs_restart() && Instant::now() < deadline {
            sleep(RETRY).await;
        }
        self.node.survey(true).await;
    }
}

/// Returns the caller, and a guard that keeps the connection open until the call is answered.
fn caller<T>(request: &tonic::Request<T>) -> Result<(Caller, impl Send + use<T>), Error> {
    let peer = request.extensions().get::<Peer>().ok_or(Error::UnseenCaller)?;
    let caller = peer.caller().ok_or(Error::UnseenCaller)?;
    Ok((caller, peer.begin_call()))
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
            | Error::WaitsForItself(_)
            | Error::NeverFits(_)
            | Error::NotResized(_)
            | Error::Conflict(_)
            | Error::OutOfDescriptors(_) => Code::ResourceExhausted,
            Error::NameTaken(_) => Code::AlreadyExists,
            Error::NoSuchTenant(_) | Error::NotWaiting(_) | Error::NoSuchUser(_) | Error::NoSuchCard(_) => {
                Code::NotFound
            }
            Error::NotOwner(..)
            | Error::MayNotCreate(_)
            | Error::NoHighPriority(_)
            | Error::SizeFixed(_)
            | Error::NotOperator(_) => Code::PermissionDenied,
            Error::UnseenCaller
            | Error::RootsMachine
            | Error::DrainedByKubectl
            | Error::UnfitCard(..)
            | Error::NoMps(_)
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
        if matches!(
            error,
            Error::NoRoomNow(_)
                | Error::WaitsForItself(_)
                | Error::OutOfDescriptors(_)
                | Error::UnknownUser(_)
        ) {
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
        let node = self.node.clone();
        let delete = async move {
            let path = node
                .call(move |node| stopping::begin_deletion(node, &request.get_ref().name, caller))
                .await?;
            let removed = node.until_record_has_changed(&path).await.map_err(Error::NotDeleted);
            node.call(move |node| stopping::finish_deletion(node, &path, removed)).await
        };
        // The deletion is a task of its own, so that it is carried through even if the caller leaves.
        tokio::spawn(delete).await.map_err(|_| Error::Closing)??;
        Ok(Response::new(api::DeleteResponse {}))
    }

    async fn stop(
        &self,
        request: tonic::Request<api::StopRequest>,
    ) -> Result<Response<api::StopResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        self.node.directory().await_name(caller.uid).await;
        let uid = self.node.directory().uid_of(request.get_ref().user.clone()).await?;
        let paths = self.node.call(move |node| stopping::begin(node, request.get_ref(), uid, caller)).await?;
        loop {
            let paths = paths.clone();
            let is_done = self.node.call(move |node| stopping::is_done(node, &paths)).await?;
            if is_done {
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
        let response = self.node.call(move |node| jobs::enter(node, &request.get_ref().name, caller)).await?;
        self.give_cgroup(caller, response.folder.clone()).await;
        Ok(Response::new(response))
    }

    async fn flush_history(
        &self,
        request: tonic::Request<api::FlushHistoryRequest>,
    ) -> Result<Response<api::FlushHistoryResponse>, Status> {
        let _call = caller(&request)?;
        self.node.flush_history().await;
        Ok(Response::new(api::FlushHistoryResponse {}))
    }

    async fn resize(
        &self,
        request: tonic::Request<api::ResizeRequest>,
    ) -> Result<Response<api::ResizeResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        let change = request.get_ref().change().map_err(Error::Invalid)?;
        let name = request.into_inner().name;
        let resize = move |node: &mut Node| {
            let notice = resizing::resize(node, &name, change, caller)?;
            let tenant = node.authorize(&name, caller)?;
            let lasting = tenant.is_kept().then(|| tenant.path().to_owned());
            let limits = node.limit_tenant_in_driver(tenant);
            Ok::<_, Error>((notice, lasting, limits))
        };
        let (notice, lasting, limits) = self.node.call_to_book(resize).await?;
        await_limits(limits).await;
        if let Some(tenant) = lasting {
            self.node.until_record_has_changed(&tenant).await.map_err(Error::NotStored)?;
        }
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
        let (caller, _call) = caller(&request)?;
        let policy = request.get_ref().policy.parse().map_err(Error::UnknownPolicy)?;
        if !caller.is_operator {
            return Err(Error::NotOperator("change a card's policy").into());
        }
        let choose = move |node: &mut Node| {
            operation::choose_policy(node, policy, &request.get_ref().cards, caller.uid)
        };
        let earlier = self.node.call(choose).await?;
        let followed = self.node.follow_mps().await;
        if let Err(cause) = followed
            && policy == Policy::Parallel
        {
            self.node.call(move |node| operation::restore_policies(node, &earlier, caller.uid)).await;
            // This ends the control daemons that did start. A failure here would only repeat the first.
            let _ = self.node.follow_mps().await;
            return Err(cause.into());
        }
        let file = self.node.call(|node| node.hardware.policies.path.clone()).await;
        self.node.writer().until_changed(&file).await.map_err(Error::NotStored)?;
        Ok(Response::new(api::SetPolicyResponse {}))
    }

    async fn drain(
        &self,
        request: tonic::Request<api::DrainRequest>,
    ) -> Result<Response<api::DrainResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        let file = self.node.call(move |node| operation::drain(node, request.get_ref(), caller)).await?;
        self.node.writer().until_changed(&file).await.map_err(Error::NotStored)?;
        self.await_releases().await;
        Ok(Response::new(api::DrainResponse {}))
    }

    async fn promote(
        &self,
        request: tonic::Request<api::PromoteRequest>,
    ) -> Result<Response<api::PromoteResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        self.node.call_to_book(move |node| operation::promote(node, &request.get_ref().name, caller)).await?;
        Ok(Response::new(api::PromoteResponse {}))
    }

    async fn rules(
        &self,
        request: tonic::Request<api::RulesRequest>,
    ) -> Result<Response<api::RulesResponse>, Status> {
        let (caller, _call) = caller(&request)?;
        let uid = self.node.directory().uid_of(request.into_inner().user).await?.unwrap_or(caller.uid);
        self.node.directory().await_news(uid).await;
        let describe = move |node: &mut Node| {
            node.reap();
            node.refresh_users(Some(uid));
            node.books.users().check_known(uid)?;
            Ok::<_, Error>(api::RulesResponse {
                user: node.directory.name(uid),
                rules: rules_of(&node.books, uid),
            })
        };
        Ok(Response::new(self.node.call(describe).await?))
    }

    async fn status(
        &self,
        request: tonic::Request<api::StatusRequest>,
    ) -> Result<Response<api::StatusResponse>, Status> {
        let _call = caller(&request)?;
        Ok(Response::new(self.node.status().await))
    }
}
