//! Brings a process into its tenant, at `cuInit` or at its first hook after that.

use super::stubs;
use crate::driver::cuda::{OPERATING_SYSTEM, Outcome};
use crate::tenant::{self, auto, cards, folder};
use crate::{driver, suspension};

pub fn initialize(call: impl Fn() -> Outcome) -> Outcome {
    if tenant::joined().is_some() || !auto::enrol()? { call() } else { join(call) }
}

/// The driver may have been initialised past our `cuInit`. If it has not been, this gives its error.
#[inline(always)]
pub fn ensure() -> Outcome {
    if tenant::joined().is_some() {
        return Ok(());
    }
    driver::device_count()?;
    join(|| Ok(()))
}

#[cold]
fn join(initialize_driver: impl FnOnce() -> Outcome) -> Outcome {
    tenant::watch_forks();
    let folder = folder::get().ok_or(OPERATING_SYSTEM)?;
    cards::with_own_visible(folder, initialize_driver)?;
    if let Some(tenant) = tenant::join(folder)?.filter(|tenant| tenant.whereabouts.is_some()) {
        stubs::cover_all();
        suspension::start(tenant);
    }
    Ok(())
}
