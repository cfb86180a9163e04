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

/// The largest first. Only the command's name is given: its arguments may hold secrets.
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

/// What no booking covers on one card.
pub struct Foreign {
    pub memory: Bytes,
    pub processes: Vec<CardProcess>,
}

impl Foreign {
    /// Whether some of it is about to come free: a process's memory outlasts it.
    pub fn lingers(&self) -> bool {
        self.processes.iter().any(|process| matches!(ProcessId::find(process.pid), Ok(None)))
    }
}

/// For each card, in their order.
pub fn measure(survey: &Survey, cards: &Cards, tenants: &Tenants, known: &GpuProcesses) -> Vec<Foreign> {
    let ledgers = tenants.iter().filter_map(|tenant| survey.ledger_of(tenant));
    let own: HashSet<i32> = ledgers.flat_map(|ledger| &ledger.pids).copied().collect();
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
        // Two estimates, since NVML's pids may be another namespace's and a ledger lags a new context.
        let mut processes = survey.processes_on(card.index).to_vec();
        processes.retain(|process| !own.contains(&process.pid) && !is_charged(process.pid));
        let servers = survey.mps.get(&card.index).map_or(&[][..], |mps| &mps.servers);
        // The server's figure may include its clients' memory, so only what no ledger explains is foreign.
        let of_server = servers.first().map_or(Bytes(0), |server| server.memory.min(MPS_SERVER_ROOM));
        processes.extend(
            servers
                .iter()
                .map(|server| CardProcess { memory: server.memory.saturating_sub(of_server), ..*server }),
        );
        processes.retain(|process| {
            process.memory > Bytes(0) || servers.iter().all(|server| server.pid != process.pid)
        });
        let unexplained = survey.used_on(card.index).saturating_sub(on_ledgers).saturating_sub(of_server);
        Foreign {
            memory: unexplained.min(processes.iter().map(|process| process.memory).sum()).whole_mib(),
            processes,
        }
    };
    cards.list().iter().map(of_card).collect()
}
