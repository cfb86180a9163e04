//! Finds the use that the history lacks, because no daemon ran or the last one crashed before it could write.

use super::report::{Counted, counted};
use crate::os::sync::since_boot;
use crate::state::clock;
use crate::state::shim::hash;
use crate::tenants::tenant::Tenant;
use gpuslice_abi::{MILLIS, Nanos};
use gpuslice_admin::Home;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

/// The part of a tenant's life that is not in the history. It ends now.
pub struct Gap {
    /// By the steady clock, in milliseconds.
    pub since: u64,
    /// The card time that each slice used in the gap.
    pub used: Vec<Nanos>,
}

/// Returns a slice's key in the history. The tenant's folder is hashed, since its name is a secret.
pub fn slice_id(tenant: &Tenant, slice: usize) -> String {
    format!("{}/{slice}", hash(&[tenant.path().as_os_str().as_bytes()]))
}

/// Returns the steady time up to which a slice is counted. `date` is the wall clock's reading at the steady time `now`.
///
/// The history has dates, and the wall clock may have jumped since. So the time is worked out both from the slice's
/// start and back from now, and the later one is taken, so that nothing is counted twice.
fn counted_until(row: &Counted, started_at: u64, now: u64, date: i64) -> u64 {
    // Dates are cut to whole seconds.
    let last_seen = row.last_seen + 1;
    let from_start = started_at.saturating_add_signed((last_seen - row.started) * 1000);
    let from_now = now.saturating_add_signed((last_seen - date) * 1000);
    from_start.max(from_now).min(now)
}

fn gap_of(tenant: &Tenant, rows: &BTreeMap<String, Counted>) -> Option<Gap> {
    let record = tenant.record();
    let started_at = record.started_at?;
    // A pod's tenant stays until the agent has heard of the pod's end, which may lie anywhere in the gap.
    if record.kind.container().is_some() && !tenant.folder().has_gpu_processes() {
        return None;
    }
    let now = clock::steady();
    let since = match rows.get(&slice_id(tenant, 0)) {
        Some(row) => counted_until(row, started_at, now, clock::date_of(now)),
        None => started_at.min(now),
    };
    // A slice of `create` outlasts a reboot, but held nothing while the machine was off.
    let since = since.max(now.saturating_sub(since_boot()));
    let used_by = |slice: usize| {
        let charged = tenant.folder().live_usage(|usage| usage.slices[slice].charged.load(Relaxed));
        let counted = rows.get(&slice_id(tenant, slice)).map_or(0.0, |row| row.used_card_seconds);
        // The tenant writes its own charges, so no more than the gap's length is believed.
        charged.saturating_sub((counted * 1e9) as Nanos).min((now - since) * MILLIS)
    };
    Some(Gap { since, used: (0..record.slices.len()).map(used_by).collect() })
}

/// Returns the gaps of the tenants that this daemon has taken over, by their folders.
pub fn find<'a>(home: &Home, tenants: &[&'a Tenant]) -> BTreeMap<PathBuf, Gap> {
    let ids_of =
        |&tenant: &&'a Tenant| (0..tenant.record().slices.len()).map(move |slice| slice_id(tenant, slice));
    let rows = match counted(home, tenants.iter().flat_map(ids_of)) {
        Ok(rows) => rows,
        Err(cause) => {
            tracing::warn!("use from before this start is not counted: {cause}");
            return BTreeMap::new();
        }
    };
    tenants.iter().filter_map(|tenant| Some((tenant.path().into(), gap_of(tenant, &rows)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_jump_of_the_wall_clock_counts_a_time_twice() {
        // The slice started at 100 s and was counted until 200 s. It is now 300 s.
        let until = |jump_in_life: i64, jump_in_gap: i64| {
            let row = Counted { started: 5100, last_seen: 5200 + jump_in_life, used_card_seconds: 0.0 };
            counted_until(&row, 100_000, 300_000, 5300 + jump_in_life + jump_in_gap)
        };
        assert_eq!(until(0, 0), 201_000);
        for jump in [-4000, -50, 50, 4000] {
            assert!((201_000..=300_000).contains(&until(jump, 0)), "{jump}");
            assert!((201_000..=300_000).contains(&until(0, jump)), "{jump}");
        }
    }
}
