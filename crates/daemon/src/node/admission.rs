//! Takes in a new tenant, or gives one another size. Either happens only once the table has admitted it.

use super::allocations::Allocations;
use crate::config::users::Users;
use crate::error::Error;
use crate::gpu::cards::Cards;
use crate::os::processes::ProcessId;
use crate::tenants::record::{Kind, Record};
use crate::tenants::{registry::Tenants, resize, tenant::Tenant};
use gpuslice_admin::{Application, Tenure};
use gpuslice_allocation::{Allocation, Arrival, Change, Owner, Priority, TenantName};
use nix::unistd::geteuid;
use std::path::Path;

#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub pid: i32,
}

fn may_change(caller: u32, owner: u32, daemon: u32) -> bool {
    [owner, daemon, 0].contains(&caller)
}

impl Caller {
    pub fn is_operator(self) -> bool {
        may_change(self.uid, 0, geteuid().as_raw())
    }

    pub fn may_change(self, record: &Record) -> Result<(), Error> {
        match record.kind.container() {
            Some(_) => Err(Error::InPod(record.name.clone())),
            None if may_change(self.uid, record.uid, geteuid().as_raw()) => Ok(()),
            None => Err(Error::NotOwner(record.name.clone(), record.uid)),
        }
    }

    /// The tenant of that name, if the caller may change it.
    pub fn authorize<'a>(self, name: &str, tenants: &'a Tenants) -> Result<&'a Tenant, Error> {
        let tenant = tenants
            .find(|record| record.name.to_string() == name)
            .ok_or_else(|| Error::NoSuchTenant(name.into()))?;
        self.may_change(tenant.record()).map(|()| tenant)
    }
}

fn device_name(name: &TenantName) -> Result<String, Error> {
    let is_valid = |text: &String| text.is_ascii() && text.ends_with(char::is_alphanumeric);
    Some(name.to_string()).filter(is_valid).ok_or_else(|| Error::UnfitDeviceName(name.clone()))
}

/// The process that a tenant of `run` begins with.
pub fn first_process(application: &Application, caller: Caller) -> Result<ProcessId, Error> {
    let own = ProcessId::find(caller.pid).map_err(|_| Error::Closing)?.ok_or(Error::UnseenCaller)?;
    own.lineage()
        .nth(application.for_parent.into())
        .filter(|first| *first == own || first.answers_to(caller.uid))
        .ok_or(Error::UnseenCaller)
}

/// A record with no slices yet.
pub fn draft(
    application: &Application,
    caller: Caller,
    tenure: Tenure,
    tenants: &Tenants,
    users: &Users,
) -> Result<Record, Error> {
    if application.without_shim && !caller.is_operator() {
        return Err(Error::NotOperator("run a tenant without the shim"));
    }
    let uid = application.owners_uid().filter(|_| tenure == Tenure::UntilDeleted).unwrap_or(caller.uid);
    if uid != caller.uid && !caller.is_operator() {
        return Err(Error::NotOperator("make a slice for another user"));
    }
    users.check_known(uid)?;
    if application.priority == Priority::High && !caller.is_operator() && !users.may_have_high_priority(uid) {
        return Err(Error::NoHighPriority(users.name(uid)));
    }
    let first_process =
        if tenure == Tenure::Process { first_process(application, caller)? } else { ProcessId::NONE };
    let name = match &application.name {
        Some(name) if tenants.is_free(name) => name.clone(),
        Some(name) => return Err(Error::NameTaken(name.clone())),
        // A nested `run` keeps its pid.
        None => tenants.free_name(TenantName::derived(&application.program, caller.pid))?,
    };
    let kind =
        if tenure == Tenure::Process { Kind::Command } else { Kind::Device { device: device_name(&name)? } };
    Ok(Record {
        boot_id: tenants.boot_id().into(),
        uid,
        first_process,
        priority: application.priority,
        without_shim: application.without_shim,
        request_id: application.request_id.clone(),
        command: application.command.clone(),
        time_limit_seconds: application.time_limit_seconds.filter(|_| tenure == Tenure::Process),
        ..Record::new(name, kind)
    })
}

/// Every new tenant comes this way. A container's room is its pod's, which the table has admitted already.
pub fn take_in<'a>(
    record: Record,
    allocations: &mut Allocations,
    tenants: &'a mut Tenants,
    cards: &Cards,
) -> Result<&'a Tenant, Error> {
    let owner = record.owner();
    match record.kind {
        Kind::Container { .. } => allocations.restore(&record),
        _ => allocations.admit(owner.clone(), record.allocation(), Arrival::New)?,
    }
    tenants.register(record, cards).inspect_err(|_| allocations.release(&owner))
}

/// `wanted` gives the allocation that the table must admit for the planned record.
pub fn resize(
    path: &Path,
    change_on: impl Fn(&str) -> Change,
    wanted: impl FnOnce(&Record) -> (Owner, Allocation),
    allocations: &mut Allocations,
    tenants: &mut Tenants,
) -> Result<(), Error> {
    let (tenant, cards) = (tenants.at(path).ok_or(Error::Closing)?, allocations.table().cards());
    let (owner, allocation) = wanted(&resize::plan(tenant, &cards, &change_on)?);
    allocations.admit(owner, allocation, Arrival::New)?;
    let outcome = resize::apply(tenant, &cards, change_on);
    allocations.restore(tenant.record());
    let (folder, terms) = (tenant.folder().clone(), tenant.record().terms());
    tenants.arbiter().set_terms(folder, terms);
    outcome
}

#[cfg(test)]
mod tests {
    use super::may_change;

    #[test]
    fn only_the_owner_the_daemons_user_and_root_may_change_a_tenant() {
        assert_eq!(
            [1000, 500, 0, 1001].map(|caller| may_change(caller, 1000, 500)),
            [true, true, true, false]
        );
    }
}
