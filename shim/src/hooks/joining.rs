//! Brings a process into its tenant, at `cuInit` or at its first hook after that.

use super::stubs;
use crate::driver::cuda::{OPERATING_SYSTEM, Outcome};
use crate::tenant::standing::{self, Standing};
use crate::tenant::{self, auto, cards, folder, folder::Folder, mps};
use crate::{driver, suspension};
use alloc::{string::String, vec::Vec};

pub fn initialize(call: impl Fn() -> Outcome) -> Outcome {
    if tenant::joined().is_some() {
        return call();
    }
    auto::enrol()?;
    if standing::is(Standing::Looking) {
        let list = auto::visible_cards().unwrap_or_default().to_string_lossy();
        return cards::with_own_visible(&Vec::from_iter(list.split(',').map(String::from)), call);
    }
    if !standing::is(Standing::InTenant) {
        return call();
    }
    join(|folder| {
        mps::prepare(folder);
        cards::with_own_visible(&folder.card_names(), call)
    })
}

/// Books a slice for a process that has only looked at its cards so far. A forked child has no driver, so it fails
/// before it books anything.
#[cold]
pub fn book() -> Outcome {
    driver::device_count()?;
    auto::book()
}

/// Joins the tenant if the driver was initialised past our `cuInit`. If it is not initialised, this gives its error.
#[inline(always)]
pub fn ensure() -> Outcome {
    if tenant::joined().is_some() {
        return Ok(());
    }
    driver::device_count()?;
    join(|_| Ok(()))
}

#[cold]
fn join(initialize_driver: impl FnOnce(&Folder) -> Outcome) -> Outcome {
    tenant::watch_forks();
    let folder = folder::get().ok_or(OPERATING_SYSTEM)?;
    initialize_driver(folder)?;
    let Some(tenant) = tenant::join(folder)? else { return Ok(()) };
    if tenant.whereabouts.is_some() {
        stubs::cover_all();
        suspension::start(tenant);
    }
    Ok(())
}
