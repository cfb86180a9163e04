//! One card's state. All-zero bytes are an idle, empty card.

use crate::capacity::{Client, EXPORTS, SEATS};
use crate::clock::Nanos;
use crate::condition::Condition;
use crate::descriptors::Descriptors;
use crate::memory_limits::{Cgroup, Lineage, MemoryLimits};
use crate::mig::Instance;
use crate::models::Model;
use crate::os::{self, raise};
use crate::sharing::{ComputeMode, MpsTie, NoContext};
use crate::timeline::Timeline;
use crate::wiring::Wiring;

/// Reported: NVML lists a process for about a second after its checkpoint.
const LISTED_AFTER_CHECKPOINT: Nanos = 1_000_000_000;
const MOST_MONITORS: usize = 64;
const UTILIZATION_PERIOD: Nanos = 200_000_000;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ProcessMemory {
    pub bytes: u64,
    pub contexts: u64,
    /// The size of the process's checkpoint. It counts from when the copying begins.
    pub on_host: u64,
    pub is_restoring: bool,
    listed_until: Nanos,
    pub cgroups: Lineage,
    pub mps: MpsTie,
}

impl ProcessMemory {
    /// Returns the size of the copy, as `end_checkpoint` and `begin_restore` do.
    pub fn begin_checkpoint(&mut self) -> u64 {
        self.on_host = self.bytes;
        self.on_host
    }

    pub fn end_checkpoint(&mut self, now: Nanos) -> u64 {
        self.bytes = 0;
        self.listed_until = now + LISTED_AFTER_CHECKPOINT;
        self.on_host
    }

    pub fn begin_restore(&mut self) -> u64 {
        self.is_restoring = true;
        self.on_host
    }

    /// Returns the bytes that NVML's list of processes counts for this process.
    pub fn listed(&self, now: Nanos) -> u64 {
        if now < self.listed_until { self.bytes.max(self.on_host) } else { self.bytes }
    }
}

/// Memory that has been exported. It lives until its last holder lets go and its last descriptor is closed.
#[repr(C)]
struct Export {
    bytes: u64,
    creator: usize,
    /// The creator's cgroups, which pay for the export as long as it lives.
    cgroups: Lineage,
    holders: [u8; SEATS],
}

#[repr(C)]
pub struct SimulatedCard {
    pub(crate) model: usize,
    pub(crate) index: usize,
    /// A hash of the machine's name, which is mixed into the end of the card's UUID.
    pub(crate) machine: u64,
    pub wiring: Wiring,
    pub timeline: Timeline,
    pub memory: [ProcessMemory; SEATS],
    exports: [Export; EXPORTS],
    /// Clients from this one on have never held memory.
    clients: u64,
    sampled_at: Nanos,
    sampled_busy: Nanos,
    utilization: u64,
    pub condition: Condition,
    pub compute_mode: ComputeMode,
    pub has_mps_fault: bool,
    pub limits: MemoryLimits,
    pub(crate) instance: Instance,
    /// The pids of the processes whose NVML has the card open.
    monitors: [u32; MOST_MONITORS],
}

impl SimulatedCard {
    pub fn model(&self) -> &'static Model {
        self.instance().map_or(Model::numbered(self.model), |instance| instance.model())
    }

    /// Returns None for a real card.
    pub fn instance(&self) -> Option<Instance> {
        self.instance.exists.then_some(self.instance)
    }

    /// The index of the real card that this is, or is a part of.
    pub fn real_index(&self) -> usize {
        self.instance().map_or(self.index, |instance| instance.parent)
    }

    fn uuid_from(&self, start: [u8; 4]) -> [u8; 16] {
        let mut uuid = *b"\0\0\0\0simulated\0\0\0";
        uuid[..4].copy_from_slice(&start);
        (u128::from_be_bytes(uuid) ^ u128::from(self.machine)).to_be_bytes()
    }

    pub fn real_uuid(&self) -> [u8; 16] {
        self.uuid_from([0x51, 0x3c, self.model as u8, self.real_index() as u8])
    }

    pub fn uuid(&self) -> [u8; 16] {
        match self.instance() {
            Some(own) => self.uuid_from([0x52, own.serial, own.profile as u8, own.parent as u8]),
            None => self.real_uuid(),
        }
    }

    pub fn uuid_text(&self) -> String {
        let kind = if self.instance.exists { "MIG" } else { "GPU" };
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    pub fn pci_bus(&self) -> u32 {
        0x10 + self.real_index() as u32
    }

    pub fn add_monitor(&mut self, pid: u32) {
        let is_free = |known: u32| known == 0 || known == pid || !os::exists(known);
        if let Some(place) = self.monitors.iter_mut().find(|known| is_free(**known)) {
            *place = pid;
        }
    }

    pub fn remove_monitor(&mut self, pid: u32) {
        self.monitors.iter_mut().filter(|known| **known == pid).for_each(|known| *known = 0);
    }

    pub fn monitors(&self) -> impl Iterator<Item = u32> {
        self.monitors.into_iter().filter(|&pid| pid != 0 && os::exists(pid))
    }

    /// Returns the bytes that count against a cgroup's limit. From the kernel modules: an importer pays nothing.
    pub fn used_by(&self, cgroup: Cgroup) -> u64 {
        let counts = |lineage| self.limits.nearest(lineage).is_some_and(|limit| limit.cgroup == cgroup);
        let processes = self.memory[..self.clients as usize].iter().map(|own| (own.cgroups, own.bytes));
        let exports = self.exports.iter().map(|export| (export.cgroups, export.bytes));
        processes.chain(exports).filter(|(lineage, _)| counts(*lineage)).map(|(_, bytes)| bytes).sum()
    }

    /// Returns the free and the total bytes. Documented: under a cgroup's limit, the total is that limit.
    pub fn room_for(&self, client: usize) -> (u64, u64) {
        match self.limits.nearest(self.memory[client].cgroups) {
            Some(limit) => {
                let left_of_limit = limit.hard.saturating_sub(self.used_by(limit.cgroup));
                (self.free().min(left_of_limit), limit.hard)
            }
            None => (self.free(), self.model().usable()),
        }
    }

    pub fn used(&self) -> u64 {
        let exported: u64 = self.exports.iter().map(|export| export.bytes).sum();
        exported + self.memory[..self.clients as usize].iter().map(|process| process.bytes).sum::<u64>()
    }

    pub fn free(&self) -> u64 {
        self.model().usable().saturating_sub(self.used())
    }

    #[must_use]
    pub fn take(&mut self, client: usize, bytes: u64) -> bool {
        let (free, _) = self.room_for(client);
        let fits = bytes <= free;
        if fits {
            self.memory[client].bytes += bytes;
            raise(&mut self.clients, client as u64 + 1);
        }
        fits
    }

    pub fn give_back(&mut self, client: usize, bytes: u64) {
        self.memory[client].bytes -= bytes;
    }

    /// Ends a restore. Returns whether there was room.
    pub fn move_back(&mut self, client: usize) -> bool {
        let is_back = self.take(client, self.memory[client].on_host);
        self.memory[client].is_restoring = false;
        if is_back {
            self.memory[client].on_host = 0;
        }
        is_back
    }

    pub(crate) fn vacate(&mut self, client: usize) {
        self.memory[client] = ProcessMemory::default();
        self.exports.iter_mut().for_each(|export| export.holders[client] = 0);
    }

    pub fn drop_unused_exports(&mut self, descriptors: Descriptors) {
        for (id, export) in self.exports.iter_mut().enumerate().filter(|(_, export)| export.bytes > 0) {
            if export.holders == [0; SEATS] && !descriptors.is_open(self.index, id) {
                export.bytes = 0;
            }
        }
    }

    /// Makes an export that `client` holds. The caller gives back the same bytes of its own.
    pub fn export(&mut self, client: usize, bytes: u64) -> Option<usize> {
        let id = self.exports.iter().position(|export| export.bytes == 0)?;
        let export = &mut self.exports[id];
        export.holders[client] = 1;
        export.creator = client;
        export.bytes = bytes;
        export.cgroups = self.memory[client].cgroups;
        Some(id)
    }

    /// Returns the export's size.
    pub fn import(&mut self, id: usize, client: usize) -> Option<u64> {
        let export = self.exports.get_mut(id).filter(|export| export.bytes > 0)?;
        export.holders[client] += 1;
        Some(export.bytes)
    }

    pub fn let_go(&mut self, id: usize, client: usize, descriptors: Descriptors) {
        self.exports[id].holders[client] -= 1;
        self.drop_unused_exports(descriptors);
    }

    /// From the open kernel modules: an export is its creator's, and then its next holder's.
    /// Assumed: NVML shows it for nobody while only a descriptor is left.
    pub fn exports_of(&self, client: usize) -> u64 {
        let owner = |export: &Export| {
            [export.creator].into_iter().chain(0..SEATS).find(|&client| export.holders[client] > 0)
        };
        let live = self.exports.iter().filter(|export| export.bytes > 0);
        live.filter(|export| owner(export) == Some(client)).map(|export| export.bytes).sum()
    }

    /// The time of the latest sample and its percentage. Measured: a new one every 200 ms.
    pub fn utilization(&mut self, now: Nanos) -> (Nanos, u32) {
        let elapsed = now.saturating_sub(self.sampled_at);
        if elapsed >= UTILIZATION_PERIOD {
            self.utilization = (self.timeline.busy_total() - self.sampled_busy) * 100 / elapsed;
            self.sampled_at = now;
            self.sampled_busy = self.timeline.busy_total();
        }
        (self.sampled_at, self.utilization.min(100) as u32)
    }

    /// Documented: to an exclusive card, all clients of an MPS server count as that server. After a fault,
    /// newcomers are refused until all clients have left.
    pub fn open_context(&mut self, client: Client, server: Option<Client>) -> Result<(), NoContext> {
        let present = || self.memory.iter().enumerate().filter(|(_, process)| process.contexts > 0);
        let owner = server.unwrap_or(client);
        let has_others = present().any(|(other, process)| process.mps.server().unwrap_or(other) != owner);
        let has_clients = present().any(|(_, process)| process.mps.is_client);
        match self.compute_mode {
            ComputeMode::Prohibited => return Err(NoContext::ComputeMode),
            ComputeMode::Exclusive if has_others => return Err(NoContext::ComputeMode),
            _ => {}
        }
        self.has_mps_fault &= has_clients;
        if self.has_mps_fault && server.is_some() {
            return Err(NoContext::MpsFault);
        }
        let own = &mut self.memory[client];
        own.contexts += 1;
        own.mps = MpsTie { is_client: server.is_some(), server: owner, ..own.mps };
        Ok(())
    }

    /// Drops the work of a process that has ended. Documented: an MPS client that ends with work outstanding can
    /// harm the other clients. Assumed: it always does.
    pub(crate) fn abandon_work(&mut self, client: Client) {
        self.has_mps_fault |= self.memory[client].mps.is_client && self.timeline.backlog(client) > 0;
        self.timeline.abandon(client);
    }

    /// Returns whether `client` was a client of `server` on this card.
    pub fn terminate_client(&mut self, server: Client, client: Client) -> bool {
        let is_its_client = self.memory[client].mps.server() == Some(server);
        if is_its_client {
            self.memory[client].mps.is_terminated = true;
            self.timeline.abandon(client);
        }
        is_its_client
    }
}
