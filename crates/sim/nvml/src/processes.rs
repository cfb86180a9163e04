//! The lists of a card's processes.

use crate::handles::{board, card};
use crate::types::*;
use gpuslice_sim::{Client, MIB, MpsListing, Nanos, SimulatedCard, costing, now};

/// Measured: NVML's figure for a process leaves out this much of each context.
const UNATTRIBUTED: u64 = 5 * MIB;
/// Measured: a list takes its caller this long.
const COST: Nanos = 60_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum List {
    Compute,
    Mps,
}

struct Entry {
    client: Client,
    used: u64,
    mps_server: Option<Client>,
}

fn entries(card: &SimulatedCard) -> Vec<Entry> {
    let now = now();
    let present = card.memory.iter().enumerate().filter(|(_, process)| process.listed(now) > 0);
    let entries = present.map(|(client, process)| Entry {
        client,
        used: process.listed(now).saturating_sub(process.contexts * UNATTRIBUTED) + card.exports_of(client),
        mps_server: process.mps.server(),
    });
    entries.collect()
}

pub fn processes(device: Device, list: List) -> Outcome<Vec<ProcessInfo>> {
    let entries = costing(COST, || card(device, |card| entries(card)))?;
    let board = board()?;
    let quirks = board.quirks();
    let is_blind =
        quirks.no_process_memory || (board.driver().hides_memory_in_containers() && board.is_in_container());
    let is_listed = |entry: &&Entry| match list {
        List::Mps => entry.mps_server.is_some(),
        List::Compute => entry.mps_server.is_none() || quirks.mps_listing == MpsListing::BothLists,
    };
    let of_clients = |server: Client| match quirks.mps_listing {
        MpsListing::CreditedToServer => {
            entries.iter().filter(|entry| entry.mps_server == Some(server)).map(|entry| entry.used).sum()
        }
        _ => 0,
    };
    let describe = |entry: &Entry| {
        Some(ProcessInfo {
            pid: board.pid(entry.client)? + quirks.pid_offset,
            used: if is_blind { 0 } else { entry.used + of_clients(entry.client) },
            instances: [u32::MAX; 2],
        })
    };
    Ok(entries.iter().filter(is_listed).filter_map(describe).collect())
}

/// Answers the `_v3` calls for a list, whose entries are wider on one driver.
pub fn give_v3(device: Device, which: List, count: Out<u32>, list: Out<ProcessInfo>) -> Outcome {
    let all = processes(device, which)?;
    if board()?.driver().has_wide_process_entries() {
        let wide = Vec::from_iter(all.into_iter().map(|process| WideProcessInfo(process, 0)));
        return list.cast().set_list(count, &wide);
    }
    list.set_list(count, &all)
}
