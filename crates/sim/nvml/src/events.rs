//! Event sets, for Xids only.

use crate::handles::{POLL, board, index, real_card};
use crate::types::*;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

const XID: u64 = 8;

/// Each set's cards, with the number of the next Xid to deliver.
type Sets = BTreeMap<usize, Vec<(Device, usize)>>;

fn sets() -> MutexGuard<'static, Sets> {
    static SETS: Mutex<Sets> = Mutex::new(BTreeMap::new());
    SETS.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn create() -> usize {
    let mut sets = sets();
    let set = sets.last_key_value().map_or(1, |(last, _)| last + 1);
    sets.insert(set, Vec::new());
    set
}

pub fn free(set: usize) -> Outcome {
    sets().remove(&set).map(drop).ok_or(INVALID_ARGUMENT)
}

/// Documented: only later events are recorded.
pub fn register(set: usize, device: Device, kinds: u64) -> Outcome {
    if kinds != XID || real_card(device, |card| card.model().is_geforce())? {
        return Err(NOT_SUPPORTED);
    }
    let next = real_card(device, |card| card.condition.xid_count)?;
    sets().get_mut(&set).ok_or(INVALID_ARGUMENT)?.push((device, next));
    Ok(())
}

pub fn wait(set: usize, patience: Duration) -> Outcome<Event> {
    let began = Instant::now();
    loop {
        for (device, next) in sets().get_mut(&set).ok_or(INVALID_ARGUMENT)? {
            if let Some(xid) = board()?.card(index(*device)?, |card| card.condition.xid(*next)) {
                *next += 1;
                return Ok(Event { device: *device, kind: XID, data: xid, instances: [u32::MAX; 2] });
            }
        }
        let left = patience.checked_sub(began.elapsed()).ok_or(TIMEOUT)?;
        std::thread::sleep(left.min(POLL));
    }
}
