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
    // Before it is woken, or it would ask again.
    jobs.iter().for_each(|job| job.record.first_process.signal(Signal::SIGKILL));
    node.apply(Event::Left(jobs.iter().map(|job| job.id.clone()).collect()));
}

/// Ends waiting jobs, and sends SIGTERM to tenants. Returns the folders of those. `uid` is the request's user.
pub fn begin(
    node: &mut Node,
    request: &StopRequest,
    uid: Option<u32>,
    caller: Caller,
) -> Result<Vec<PathBuf>, Error> {
    node.reap();
    let entered = node.tenants.find_entered();
    let is_meant =
        |record: &Record| uid.map_or(record.name.to_string() == request.name, |uid| record.uid == uid);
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
        is_job(record).then_some(()).ok_or_else(|| Error::IsDevice(record.name.clone()))?;
    }
    let is_stopped =
        |record: &Record| is_meant(record) && is_job(record) && record.kind.container().is_none();
    let reason = (!request.reason.is_empty())
        .then(|| format!(": {:.200}", request.reason).replace(char::is_control, "?"));
    let why = format!("is stopped by user {}{}", node.directory.name(caller.uid), reason.unwrap_or_default());
    end_waiting_jobs(node, is_stopped, &why);
    let stopped = node.tenants.iter().filter(|tenant| is_stopped(tenant.record()));
    let (tenants, paths) = stopped.map(|tenant| (tenant.record().name.clone(), tenant.path().into())).unzip();
    node.apply(Event::Stopped { tenants, why });
    Ok(paths)
}

/// Tells the books how the tenants stand that are ending, and that time has passed.
pub fn carry_on(node: &mut Node) {
    let is_ending = |tenant: &&Tenant| node.books.endings().contains_key(&tenant.record().name);
    let any_lasts = node.tenants.iter().filter(is_ending).any(Tenant::is_kept);
    let entered = if any_lasts { node.tenants.find_entered() } else { Vec::new() };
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
    for event in events.into_iter().chain([Event::Tick]) {
        node.apply(event);
    }
}

/// Whether all processes of these tenants have ended. It fails once some have outlasted SIGKILL.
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
    node.tenants.remove(path).inspect(|deleted| node.release(deleted));
    Ok(())
}

/// Returns the tenant's folder. Its room stays booked until its record has left the disk, or a restart would bring
/// it back beside its successor.
pub fn begin_deletion(node: &mut Node, name: &str, caller: Caller) -> Result<PathBuf, Error> {
    node.reap();
    let tenant = node.authorize(name, caller)?;
    tenant.record().kind.device().ok_or_else(|| Error::NoDevice(tenant.record().name.clone()))?;
    let path = tenant.path().to_owned();
    check_unused(node, &path)?;
    node.authorize(name, caller)?.forget_lasting_record();
    Ok(path)
}

/// The tenant stays if its record could not be `removed`, or if it has come into use meanwhile.
pub fn finish_deletion(node: &mut Node, path: &Path, removed: Result<(), Error>) -> Result<(), Error> {
    let outcome = removed.and_then(|()| remove(node, path));
    if let Some(kept) = node.tenants.at(path) {
        let _ = kept.save();
    }
    outcome
}

/// A slice of `create` whose time is over is emptied first.
pub fn delete_expired(node: &mut Node) {
    let has_expired =
        |tenant: &&Tenant| tenant.record().expires_at.is_some_and(|end| wall_clock() / 1000 >= end);
    let expired = node.tenants.iter().filter(has_expired);
    for (path, name) in
        Vec::from_iter(expired.map(|tenant| (tenant.path().to_owned(), tenant.record().name.clone())))
    {
        if node.books.endings().contains_key(&name) {
            continue;
        }
        let Err(obstacle) = remove(node, &path) else { continue };
        let has_members =
            node.tenants.named(&name).is_some_and(|tenant| tenant.members.own().next().is_some());
        if has_members || matches!(obstacle, Error::Entered(_)) {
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
