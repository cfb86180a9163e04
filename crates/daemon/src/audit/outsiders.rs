//! Programs on a card that belong to no tenant, and the memory that they take from what can be booked.

use super::identify::GpuProcesses;
use super::survey::Survey;
use crate::config::directory::Directory;
use crate::gpu::cards::{CardProcess, Cards, DriverCard};
use crate::gpu::sharing::MPS_SERVER_ROOM;
use crate::os::processes::ProcessId;
use crate::tenants::registry::Tenants;
use gpuslice_admin::api::Outsider;
use gpuslice_allocation::Bytes;
use procfs::process::Process;
use std::collections::HashSet;

/// Lists the processes, the largest first. Only a command's name is given, since its arguments may hold secrets.
pub fn describe<'a>(
    processes: impl Iterator<Item = &'a CardProcess>,
    directory: &Directory,
) -> Vec<Outsider> {
    let describe = |&CardProcess { pid, memory }: &CardProcess| {
        let status = Process::new(pid).ok()?.status().ok()?;
        let user = directory.name(status.ruid);
        Some(Outsider { pid, user, command: status.name, memory_bytes: memory.0 })
    };
    let mut outsiders: Vec<_> = processes.filter_map(describe).collect();
    outsiders.sort_by_key(|outsider| std::cmp::Reverse(outsider.memory_bytes));
    outsiders
}

/// The memory and the processes on one card that no booking covers.
pub struct Foreign {
    pub memory: Bytes,
    pub processes: Vec<CardProcess>,
}

impl Foreign {
    /// Tells whether some of the memory is about to come free, as it belongs to a process that has ended.
    pub fn lingers(&self) -> bool {
        self.processes.iter().any(|process| matches!(ProcessId::find(process.pid), Ok(None)))
    }
}

/// Returns one entry for each card, in the order of `cards`.
pub fn measure(survey: &Survey, cards: &Cards, tenants: &Tenants, known: &GpuProcesses) -> Vec<Foreign> {
    let ledgers = tenants.iter().filter_map(|tenant| survey.ledger_of(tenant));
    let pids_in_ledgers: HashSet<i32> = ledgers.flat_map(|ledger| &ledger.pids).copied().collect();
    let of_card = |card: &DriverCard| {
        let slices =
            || tenants.iter().filter_map(|tenant| Some((tenant, tenant.record().slice_on(&card.uuid)?)));
        let on_ledgers = slices().filter_map(|(tenant, (slice, record))| {
            Some(survey.ledger_of(tenant)?.slices[slice].expected_on_card.min(record.memory))
        });
        let on_ledgers: Bytes = on_ledgers.sum();
        let is_charged = |pid| {
            let settled = known.get(pid).filter(|process| process.has_slot || process.lacks_shim());
            settled.is_some_and(|process| slices().any(|(tenant, _)| tenant.path() == process.tenant))
        };
        let mut processes = survey.processes_on(card.index).to_vec();
        processes.retain(|process| !pids_in_ledgers.contains(&process.pid) && !is_charged(process.pid));
        let servers = survey.mps.get(&card.index).map_or(&[][..], |mps| &mps.servers);
        // The server's figure may include its clients' memory, so only what no ledger explains is foreign.
        let server_room = servers.first().map_or(Bytes(0), |server| server.memory.min(MPS_SERVER_ROOM));
        for server in servers {
            processes.push(CardProcess { memory: server.memory.saturating_sub(server_room), ..*server });
        }
        let is_server = |pid| servers.iter().any(|server| server.pid == pid);
        processes.retain(|process| process.memory > Bytes(0) || !is_server(process.pid));
        // Either estimate can be too high: a ledger lags a new context, and NVML's pids may be another namespace's.
        let by_ledgers = survey.used_on(card.index).saturating_sub(on_ledgers).saturating_sub(server_room);
        let by_processes: Bytes = processes.iter().map(|process| process.memory).sum();
        Foreign { memory: by_ledgers.min(by_processes).whole_mib(), processes }
    };
    cards.list().iter().map(of_card).collect()
}
