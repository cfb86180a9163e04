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

/// For a process that has only looked at its cards so far. A forked child has no driver, and books nothing.
#[cold]
pub fn book() -> Outcome {
    driver::device_count()?;
    auto::book()
}

/// The driver may have been initialised past our `cuInit`. If it has not been, this gives its error.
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
    if let Some(tenant) = tenant::join(folder)?.filter(|tenant| tenant.whereabouts.is_some()) {
        stubs::cover_all();
        suspension::start(tenant);
    }
    Ok(())
}
