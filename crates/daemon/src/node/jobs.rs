//! Takes a request of `run` or `create` to its slice, or into the queue.

use super::coordinator::Node;
use super::settings::Role;
use super::{moves, stopping};
use crate::audit::outsiders::Foreign;
use crate::books::events::{Answer, Event};
use crate::books::requests::{self, Caller};
use crate::books::{limits::wishes_suspendable, queue::Waiter};
use crate::containers::cdi::qualified;
use crate::error::Error;
use crate::gpu::sharing::Mode;
use crate::os::{marks::Marks, processes::ProcessId, startup::is_better_placed, sync::wall_clock};
use crate::state::{clock, home::check_no_system_daemon, shim::shim_path};
use crate::tenants::record::{Kind, Record, SliceRecord};
use crate::tenants::{members::Tie, tenant::Tenant};
use gpuslice_admin::{Application, Tenure, api};
use gpuslice_allocation::{Bytes, Card};
use nix::unistd::geteuid;

/// The process that a tenant of `run` begins with.
fn first_process(application: &Application, caller: Caller) -> Result<ProcessId, Error> {
    let own = ProcessId::find(caller.pid).map_err(|_| Error::Closing)?.ok_or(Error::UnseenCaller)?;
    let first = own.lineage().nth(application.for_parent.into()).ok_or(Error::UnseenCaller)?;
    let is_callers = first == own || first.answers_to(caller.uid);
    if is_callers { Ok(first) } else { Err(Error::UnseenCaller) }
}

/// Warns if all the time of one of the tenant's cards is booked, while that card has slices without a share.
pub fn starvation(node: &Node, record: &Record) -> Option<String> {
    let starves = |Card { uuid, load, .. }: &Card| {
        record.slice_on(uuid).is_some()
            && load.core_free() == 0
            && load.booked.best_effort > 0
            && node.hardware.policies.of(uuid).heeds_shares()
    };
    let card = node.books.table().cards().into_iter().find(starves)?.load.index;
    Some(format!("all the time of card {card} is booked, so slices without --core are sure of only 1% of it"))
}

/// Tells of a time limit that comes from the settings, and not from the request.
fn imposed_time(record: &Record, asked: &Application) -> Option<String> {
    if asked.time_limit_seconds.is_some() {
        return None;
    }
    let until_expiry = record.expires_at.map(|end| end.saturating_sub(wall_clock().div_ceil(1000)));
    let span = api::in_words(record.time_limit_seconds.or(until_expiry)?);
    Some(format!("by this machine's settings, it will be ended after {span}; see `gpuslice me`"))
}

/// The answer to a caller who has got this tenant. `asked` is None for a caller who enters it by `run --in`.
fn admitted(node: &Node, tenant: &Tenant, asked: Option<&Application>) -> api::AdmitResponse {
    let record = tenant.record();
    let shim = shim_path(&node.tenants.storage().state);
    let asked_suspendable = asked.is_some_and(|asked| asked.suspendable == Some(true));
    let why_resident =
        if asked_suspendable { moves::why_resident(record, &node.hardware.proofs) } else { None };
    let starvation = || starvation(node, record).filter(|_| record.core.is_none());
    let notices = [why_resident.or_else(starvation), asked.and_then(|asked| imposed_time(record, asked))];
    api::AdmitResponse {
        name: record.name.to_string(),
        folder: tenant.path().display().to_string(),
        shim: if record.without_shim { String::new() } else { shim.display().to_string() },
        card_uuids: record.slices.iter().map(|slice| slice.card_uuid.clone()).collect(),
        device: record.kind.device().map(qualified),
        simulator: node.hardware.drivers_folder(),
        notice: notices.into_iter().flatten().reduce(|first, second| format!("{first}; {second}")),
        is_making_room: tenant.must_not_start(),
        queued: None,
    }
}

/// Stores a waiting job, and returns the answer that names its FIFO.
fn queued(node: &Node, job: &Waiter, reason: String) -> Result<api::AdmitResponse, Error> {
    let wake = node.queue_files().store(job)?.display().to_string();
    Ok(api::AdmitResponse { queued: Some(api::Queued { wake, reason }), ..Default::default() })
}

fn owner_of(application: &Application, caller: Caller) -> u32 {
    match application.owners_uid() {
        Some(owner) if caller.is_operator => owner,
        _ => caller.uid,
    }
}

/// Answers a request that has been made before. None for a new request.
fn answer_repeat(
    node: &mut Node,
    application: &Application,
    caller: Caller,
) -> Result<Option<api::AdmitResponse>, Error> {
    let Some(id) = &application.request_id else { return Ok(None) };
    let is_same = |record: &Record| {
        record.request_id.as_ref() == Some(id)
            && (record.uid == caller.uid || application.owner.is_some() && caller.is_operator)
    };
    if let Some(tenant) = node.tenants.find_mut(|record| is_same(record) && record.kind == Kind::Command) {
        tenant.members.add(first_process(application, caller)?, Tie::Certain);
    }
    if let Some(tenant) = node.tenants.find(is_same) {
        return Ok(Some(admitted(node, tenant, Some(application))));
    }
    let job = node.books.queue().of_user(owner_of(application, caller)).find(|job| is_same(&job.record));
    let Some(job) = job else { return Ok(None) };
    queued(node, job, "see `gpuslice status`".into()).map(Some)
}

/// The tenants that a process was started from, and those of its job's other ranks.
fn tenants_above<'a>(node: &'a Node, process: ProcessId, peers: &[ProcessId]) -> Vec<&'a Record> {
    let lineage = Vec::from_iter(process.lineage().chain(peers.iter().copied()));
    let named = Marks::of(process).ok().flatten().and_then(|marks| marks.folder);
    let is_above = |tenant: &&Tenant| {
        named.as_deref() == Some(tenant.path()) || lineage.iter().any(|&above| tenant.members.contains(above))
    };
    node.tenants.iter().filter(is_above).map(Tenant::record).collect()
}

/// Returns true if the caller's programs would find an MPS control daemon. That matters only for a card in exclusive
/// mode, so the answer is false where there is none.
pub fn reaches_mps(node: &Node, caller: Caller) -> bool {
    if node.hardware.sharing.values().all(|sharing| sharing.mode != Mode::Exclusive) {
        return false;
    }
    let marks = ProcessId::find(caller.pid).ok().flatten().and_then(|process| Marks::of(process).ok()?);
    marks.is_some_and(|marks| marks.reaches_mps)
}

fn draft_job(
    node: &Node,
    application: &Application,
    caller: Caller,
    tenure: Tenure,
) -> Result<Waiter, Error> {
    let candidates =
        application.candidates.as_ref().map(|list| node.hardware.cards.with_instances(list, usize::MAX));
    let names = application.candidates.clone().or(application.chosen_card.clone());
    let application =
        &Application { candidates, reaches_mps: reaches_mps(node, caller), ..application.clone() };
    let record =
        requests::draft(&node.books, application, caller, tenure, || first_process(application, caller))?;
    let (candidate, mut needs) =
        requests::candidate(&node.books, application, tenure, record.uid, caller, clock::steady())?;
    let id = uuid::Uuid::new_v4().simple().to_string();
    let mut record = Record { boot_id: node.tenants.boot_id().into(), ..record };
    if tenure == Tenure::UntilDeleted && application.time_limit_seconds.is_some() {
        record.start_countdown(wall_clock());
    }
    let loads = node.books.judge(candidate.queued_at).loads();
    let largest = candidate.eligible(&loads).map(|card| card.bookable).max();
    let allowed = node.books.users().tightest(record.uid).memory;
    let allowed = allowed.map(|most| Bytes(most.0 / u64::from(application.cards.get())));
    record.most_memory = largest.into_iter().chain(allowed).min();
    // The names are kept as they were typed, so that a card's name also covers the instances that it gets later.
    needs.names = names;
    let mut job = Waiter::new(id, record, candidate, application.candidates.clone());
    job.needs = Some(needs);
    Ok(job)
}

/// Adds a drain of the job's cards to `reason`. Where all of them are drained, the drain is the only reason given.
fn with_drain(node: &Node, job: &Waiter, reason: String) -> String {
    let loads = node.books.judge(clock::steady()).loads();
    let own = Vec::from_iter(job.candidate.eligible(&loads));
    match node.hardware.drain_among(|card| own.iter().any(|load| load.index == card.index)) {
        Some(drain) if own.iter().all(|load| load.is_drained) => drain,
        Some(drain) => format!("{reason}; {drain}"),
        None => reason,
    }
}

/// A daemon cannot win back the priority and the limits that it inherited, so it makes way for a better one.
/// The caller must be one that repeats its request, and thereby starts the new daemon.
fn should_make_way(node: &Node, application: &Application, caller: Caller) -> bool {
    node.life.role == Role::OnDemand
        && application.request_id.is_some()
        && caller.uid == geteuid().as_raw()
        && is_better_placed(caller.pid)
}

/// Starts a job, queues it, or refuses it.
///
/// None tells the caller to ask again soon. That is the answer while cards are being proven and, with `patient`, where
/// room that is about to come free may be all that is missing.
pub fn admit(
    node: &mut Node,
    application: &Application,
    caller: Caller,
    tenure: Tenure,
    peers: &[ProcessId],
    patient: bool,
) -> Result<Option<api::AdmitResponse>, Error> {
    if should_make_way(node, application, caller) {
        node.life.is_closing = true;
    }
    if node.life.is_closing {
        return Err(Error::Closing);
    }
    if let Some(response) = answer_repeat(node, application, caller)? {
        return Ok(Some(response));
    }
    // Root may have set the machine up since this daemon started.
    if node.hardware.driver.own_folder.is_none() {
        check_no_system_daemon(&node.tenants.storage().state)?;
    }
    let owner = owner_of(application, caller);
    node.reap();
    node.drop_ended_jobs(1, false);
    node.refresh_users(Some(owner));
    let foreign = node.refresh_cards();
    let lingers = foreign.iter().any(Foreign::lingers);
    if wishes_suspendable(application, owner, node.books.users()) {
        node.prove_cards();
    }
    if node.hardware.is_on_trial() {
        return Ok(None);
    }
    let job = draft_job(node, application, caller, tenure)?;
    let waits = application.wait;
    if waits {
        let above = tenants_above(node, job.record.first_process, peers);
        requests::check_may_wait(&node.books, &job, &above)?;
    }
    let mut answers = node.apply(Event::Applied { job: Box::new(job.clone()), waits });
    node.follow_books();
    match answers.remove(&job.id).ok_or(Error::Closing)? {
        Answer::Started(name) => {
            let tenant = node.tenants.named(&name).ok_or(Error::Closing)?;
            Ok(Some(admitted(node, tenant, Some(application))))
        }
        Answer::Waits { reason } => {
            let response = queued(node, &job, with_drain(node, &job, reason));
            if response.is_err() {
                // A job without a FIFO could never be woken.
                node.apply(Event::Left([job.id].into()));
            }
            response.map(Some)
        }
        Answer::Hindered(_) if patient && lingers => Ok(None),
        Answer::Refused(Error::NoRoomNow(_)) if patient && node.tenants.is_in_doubt() => Ok(None),
        Answer::Refused(Error::NoRoomNow(reason)) => Err(Error::NoRoomNow(with_drain(node, &job, reason))),
        Answer::Refused(cause) | Answer::Hindered(cause) => Err(cause),
    }
}

pub fn leave_queue(node: &mut Node, uid: u32, process: ProcessId) {
    let jobs = node.books.queue().of_user(uid).filter(|job| job.record.first_process == process);
    node.apply(Event::Left(jobs.map(|job| job.id.clone()).collect()));
}

/// Works out each waiting job's cards again, after cards have come, gone or changed their mode. No job loses its place.
pub fn choose_cards_anew(node: &mut Node) {
    let eligible = |job: &Waiter| {
        let mut needs = job.needs.clone()?;
        needs.names = needs.names.map(|list| node.hardware.cards.with_instances(&list, usize::MAX));
        let cards = needs.eligible(&job.candidate, node.books.table().offers(), node.books.users());
        Some((job.id.clone(), cards))
    };
    let all = node.books.queue().iter().filter_map(eligible).collect();
    node.apply(Event::Eligible(all));
}

/// Lets the caller of `run --in` into a slice that `create` has made.
pub fn enter(node: &mut Node, name: &str, caller: Caller) -> Result<api::AdmitResponse, Error> {
    if let Ok(Some(process)) = ProcessId::find(caller.pid) {
        node.tenants.expect_entry(process);
    }
    stopping::carry_on(node);
    let tenant = node.authorize(name, caller)?;
    let record = tenant.record();
    if record.kind.device().is_none() {
        return Err(Error::NotEnterable(record.name.clone()));
    }
    let has_lost_card = |slice: &&SliceRecord| node.hardware.cards.with_uuid(&slice.card_uuid).is_none();
    if let Some(slice) = record.slices.iter().find(has_lost_card) {
        return Err(Error::UnfitCard(
            slice.card,
            "has gone, or has been divided anew; see `gpuslice status`".into(),
        ));
    }
    if let Some(drain) = node.hardware.drain_among(|card| record.slice_on(&card.uuid).is_some()) {
        return Err(Error::NoRoomNow(drain));
    }
    // A newcomer would be killed with the processes that are being ended. This error makes the caller ask again.
    if node.books.endings().contains_key(&record.name) {
        return Err(Error::Closing);
    }
    Ok(admitted(node, tenant, None))
}

/// Starts the waiting jobs that fit by the latest survey. Returns whether an ended process still holds memory that
/// they may need.
pub fn serve_queue(node: &mut Node) -> bool {
    if node.is_proving_cards() || node.books.queue().is_empty() {
        return false;
    }
    node.refresh_users(None);
    let foreign = node.refresh_cards();
    let lingers = foreign.iter().any(Foreign::lingers);
    node.apply(Event::RoomChecked);
    node.follow_books();
    lingers
}
