//! `gpuslice stop`. A slice that `create` made stays, and is emptied if `run --in` has put a program there.

use super::admission::Caller;
use crate::config::users::Users;
use crate::error::Error;
use crate::queue::waiters::Queue;
use crate::state::clock;
use crate::tenants::ending::GRACE;
use crate::tenants::record::{Kind, Record};
use crate::tenants::{registry::Tenants, tenant::Tenant};
use gpuslice_admin::api::StopRequest;
use nix::sys::signal::Signal;
use std::path::PathBuf;

/// Ends waiting jobs, and sends SIGTERM to tenants. Returns the folders of those. `uid` is the request's user.
pub fn begin(
    request: &StopRequest,
    uid: Option<u32>,
    caller: Caller,
    tenants: &mut Tenants,
    queue: &mut Queue,
    users: &Users,
) -> Result<Vec<PathBuf>, Error> {
    let entered = tenants.find_entered();
    let is_meant =
        |record: &Record| uid.map_or(record.name.to_string() == request.name, |uid| record.uid == uid);
    let is_job = |record: &Record| record.kind == Kind::Command || entered.contains(&record.name);
    if let Some(uid) = uid {
        (uid == caller.uid || caller.is_operator())
            .then_some(())
            .ok_or(Error::NotOperator("stop another user's jobs"))?;
    } else {
        let mut all = tenants.iter().map(Tenant::record).chain(queue.iter().map(|waiter| &waiter.record));
        let record =
            all.find(|record| is_meant(record)).ok_or_else(|| Error::NoSuchTenant(request.name.clone()))?;
        caller.may_change(record)?;
        is_job(record).then_some(()).ok_or_else(|| Error::IsDevice(record.name.clone()))?;
    }
    let is_stopped =
        |record: &Record| is_meant(record) && is_job(record) && caller.may_change(record).is_ok();
    let reason = (!request.reason.is_empty())
        .then(|| format!(": {:.200}", request.reason).replace(char::is_control, "?"));
    let why = format!("is stopped by user {}{}", users.name(caller.uid), reason.unwrap_or_default());
    // Before it is woken, or it would ask again.
    for Record { first_process, name, .. } in
        queue.iter().map(|waiter| &waiter.record).filter(|record| is_stopped(record))
    {
        first_process.tell(&format!("the waiting job {name} {why}"));
        first_process.signal(Signal::SIGKILL);
    }
    queue.remove_where(|_, waiter| is_stopped(&waiter.record));
    let paths = Vec::from_iter(
        tenants.iter().filter(|tenant| is_stopped(tenant.record())).map(|tenant| tenant.path().into()),
    );
    tenants.begin_endings(&paths, &why);
    Ok(paths)
}

/// Whether all processes of these tenants have ended. It fails once some have outlasted SIGKILL.
pub fn is_done(paths: &[PathBuf], tenants: &mut Tenants) -> Result<bool, Error> {
    tenants.finish_endings();
    let mut is_done = true;
    for tenant in tenants.iter().filter(|tenant| paths.iter().any(|path| path == tenant.path())) {
        let Some(ending) = tenant.ending else { continue };
        if ending.overdue(clock::steady()) >= Some(GRACE) {
            return Err(Error::Survived(tenant.record().name.clone()));
        }
        is_done = false;
    }
    Ok(is_done)
}
