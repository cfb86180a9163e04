//! `stop`, time limits and `delete`. A slice that `create` made outlasts a stop, and is only emptied.

use super::coordinator::Node;
use crate::books::{ending::GRACE, events::Event, requests::Caller};
use crate::error::Error;
use crate::os::stderr::{Message, tell};
use crate::os::sync::wall_clock;
use crate::state::clock;
use crate::tenants::record::{Kind, Record};
use crate::tenants::{ending::EndingNote, tenant::Tenant};
use gpuslice_admin::api::StopRequest;
use nix::sys::signal::Signal;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

fn end_waiting_jobs(node: &mut Node, is_stopped: impl Fn(&Record) -> bool, why: &str) {
    let jobs = Vec::from_iter(node.books.queue().iter().filter(|job| is_stopped(&job.record)));
    let message = |record: &Record| Message {
        recipients: vec![record.first_process],
        line: format!("the waiting job {} {why}", record.name),
    };
    tell(jobs.iter().map(|job| message(&job.record)).collect());
    // Each job is killed before it is woken, or it would ask again.
    for job in &jobs {
        job.record.first_process.signal(Signal::SIGKILL);
    }
    node.apply(Event::Left(jobs.iter().map(|job| job.id.clone()).collect()));
}

/// Ends waiting jobs, and sends SIGTERM to tenants. Returns those tenants' folders.
///
/// With a `uid`, all jobs of that user are stopped. Otherwise it is the one that the request names.
pub fn begin(
    node: &mut Node,
    request: &StopRequest,
    uid: Option<u32>,
    caller: Caller,
) -> Result<Vec<PathBuf>, Error> {
    node.reap();
    let entered = node.tenants.find_entered();
    let is_meant = |record: &Record| match uid {
        Some(uid) => record.uid == uid,
        None => record.name.to_string() == request.name,
    };
    let waiting = BTreeSet::from_iter(node.books.queue().iter().map(|job| job.record.name.clone()));
    let is_job = |record: &Record| {
        record.kind == Kind::Command || entered.contains(&record.name) || waiting.contains(&record.name)
    };
    if uid.is_some_and(|uid| uid != caller.uid && !caller.is_operator) {
        return Err(Error::NotOperator("stop another user's jobs"));
    }
    if uid.is_none() {
        let mut all = node.books.records().chain(node.books.queue().iter().map(|job| &job.record));
        let record =
            all.find(|record| is_meant(record)).ok_or_else(|| Error::NoSuchTenant(request.name.clone()))?;
        caller.may_change(record, node.books.users())?;
        if !is_job(record) {
            return Err(Error::IsDevice(record.name.clone()));
        }
    }
    let is_stopped =
        |record: &Record| is_meant(record) && is_job(record) && record.kind.container().is_none();
    let mut why = format!("is stopped by user {}", node.directory.name(caller.uid));
    if !request.reason.is_empty() {
        why += &format!(": {:.200}", request.reason).replace(char::is_control, "?");
    }
    end_waiting_jobs(node, is_stopped, &why);
    let stopped = Vec::from_iter(node.tenants.iter().filter(|tenant| is_stopped(tenant.record())));
    let tenants = stopped.iter().map(|tenant| tenant.record().name.clone()).collect();
    let paths = stopped.iter().map(|tenant| tenant.path().into()).collect();
    node.apply(Event::Stopped { tenants, why });
    Ok(paths)
}

/// Tells the books the state of each tenant that is being ended, and that time has passed.
pub fn carry_on(node: &mut Node) {
    let is_ending = |tenant: &&Tenant| node.books.endings().contains_key(&tenant.record().name);
    let any_outlasts_its_processes = node.tenants.iter().filter(is_ending).any(Tenant::is_kept);
    let entered = if any_outlasts_its_processes { node.tenants.find_entered() } else { Vec::new() };
    let mut events = Vec::new();
    for tenant in node.tenants.iter().filter(is_ending) {
        let name = tenant.record().name.clone();
        if tenant.is_kept() && !entered.contains(&name) && tenant.members.own().next().is_none() {
            EndingNote::clear(tenant.path());
            events.push(Event::Emptied(name));
        } else if node.tenants.mover().report(tenant.path()).is_some_and(|report| report.is_coming_back) {
            node.tenants.mover().hurry(tenant.path());
            events.push(Event::ComingBack(name));
        }
    }
    events.push(Event::Tick);
    for event in events {
        node.apply(event);
    }
}

/// Returns true once all processes of these tenants have ended. Fails once some have outlasted SIGKILL.
pub fn is_done(node: &mut Node, paths: &[PathBuf]) -> Result<bool, Error> {
    node.reap();
    carry_on(node);
    let mut is_done = true;
    for tenant in node.tenants.iter().filter(|tenant| paths.iter().any(|path| path == tenant.path())) {
        let Some(ending) = node.books.endings().get(&tenant.record().name) else { continue };
        if ending.overdue(clock::steady()) >= Some(GRACE) {
            return Err(Error::Survived(tenant.record().name.clone()));
        }
        is_done = false;
    }
    Ok(is_done)
}

fn check_unused(node: &mut Node, path: &Path) -> Result<(), Error> {
    let Some(name) = node.tenants.at(path).map(|tenant| tenant.record().name.clone()) else { return Ok(()) };
    if node.tenants.find_entered().contains(&name) {
        return Err(Error::Entered(name));
    }
    let is_used = |tenant: &Tenant| {
        tenant.folder().has_gpu_processes() || !node.watch.auditor.bypassing(tenant).is_empty()
    };
    if node.tenants.named(&name).is_some_and(is_used) { Err(Error::InUse(name)) } else { Ok(()) }
}

fn remove(node: &mut Node, path: &Path) -> Result<(), Error> {
    check_unused(node, path)?;
    if let Some(deleted) = node.tenants.remove(path) {
        node.release(&deleted);
    }
    Ok(())
}

/// Starts to remove the tenant's lasting record, and returns its folder. The room stays booked until the record has
/// left the disk, or a restart would bring the tenant back beside its successor.
pub fn begin_deletion(node: &mut Node, name: &str, caller: Caller) -> Result<PathBuf, Error> {
    node.reap();
    let tenant = node.authorize(name, caller)?;
    if tenant.record().kind.device().is_none() {
        return Err(Error::NoDevice(tenant.record().name.clone()));
    }
    let path = tenant.path().to_owned();
    check_unused(node, &path)?;
    node.authorize(name, caller)?.forget_lasting_record();
    Ok(path)
}

/// The tenant stays if its record could not be `removed`, or if it has come into use meanwhile.
pub fn finish_deletion(node: &mut Node, path: &Path, removed: Result<(), Error>) -> Result<(), Error> {
    let outcome = removed.and_then(|()| remove(node, path));
    if let Some(kept) = node.tenants.at(path) {
        // Saving brings the lasting record back. If that fails, the caller must still hear why the tenant stays.
        let _ = kept.save();
    }
    outcome
}

/// Deletes the slices of `create` whose time is over. One with processes is emptied now, and deleted later.
pub fn delete_expired(node: &mut Node) {
    let has_expired =
        |tenant: &&Tenant| tenant.record().expires_at.is_some_and(|end| wall_clock() / 1000 >= end);
    let expired = node.tenants.iter().filter(has_expired);
    let expired =
        Vec::from_iter(expired.map(|tenant| (tenant.path().to_owned(), tenant.record().name.clone())));
    for (path, name) in expired {
        if node.books.endings().contains_key(&name) {
            continue;
        }
        let Err(refusal) = remove(node, &path) else { continue };
        let has_members =
            node.tenants.named(&name).is_some_and(|tenant| tenant.members.own().next().is_some());
        if has_members || matches!(refusal, Error::Entered(_)) {
            node.apply(Event::Stopped {
                tenants: vec![name],
                why: "is ended: its reservation is over".into(),
            });
        }
    }
}

/// Frees the claims whose devices' names start with `prefix`.
pub fn delete_claims(node: &mut Node, prefix: &str) -> Result<(), Error> {
    let is_meant =
        |tenant: &&Tenant| tenant.record().kind.device().is_some_and(|name| name.starts_with(prefix));
    let paths = Vec::from_iter(node.tenants.iter().filter(is_meant).map(|tenant| tenant.path().to_owned()));
    paths.iter().try_for_each(|path| remove(node, path))
}
