//! The calls for a cgroup's memory limit, with the errors that `nvml.h` lists.

use crate::handles::card;
use crate::types::*;
use gpuslice_sim::SimulatedCard;
use gpuslice_sim::memory_limits::{Cgroup, MemoryLimit, cgroup_at};
use std::ffi::c_char;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct LimitsOrder {
    cgroup: Out<c_char>,
    soft: u64,
    hard: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct LimitsAnswer {
    limits: LimitsOrder,
    used: u64,
}

fn cgroup_named(path: Out<c_char>) -> Outcome<Cgroup> {
    cgroup_at(path.text()?.as_ref()).ok_or(OPERATING_SYSTEM)
}

fn check_supported(card: &SimulatedCard) -> Outcome {
    let is_in_mig_mode = card.instance().is_some() || card.condition.is_in_mig_mode;
    if is_in_mig_mode || card.condition.shares_host_memory { Err(NOT_SUPPORTED) } else { Ok(()) }
}

pub fn set(device: Device, LimitsOrder { cgroup, soft, hard }: LimitsOrder) -> Outcome {
    // SAFETY: the call takes nothing and cannot fail.
    if unsafe { libc::geteuid() } != 0 {
        return Err(NO_PERMISSION);
    }
    let cgroup = cgroup_named(cgroup)?;
    card(device, |card| {
        check_supported(card)?;
        if (soft, hard) == (0, u64::MAX) {
            card.limits.clear(cgroup);
            return Ok(());
        }
        // From the kernel modules: a limit below the present use is refused too.
        if soft > hard || hard > card.model().total || hard < card.used_by(cgroup) {
            return Err(INVALID_ARGUMENT);
        }
        let had_room = card.limits.set(MemoryLimit { cgroup, soft, hard });
        if had_room { Ok(()) } else { Err(UNKNOWN) }
    })?
}

pub fn get(device: Device, asked: LimitsAnswer) -> Outcome<LimitsAnswer> {
    let cgroup = cgroup_named(asked.limits.cgroup)?;
    card(device, |card| {
        check_supported(card)?;
        let MemoryLimit { soft, hard, .. } = card.limits.of(cgroup).ok_or(NOT_FOUND)?;
        Ok(LimitsAnswer { limits: LimitsOrder { soft, hard, ..asked.limits }, used: card.used_by(cgroup) })
    })?
}
