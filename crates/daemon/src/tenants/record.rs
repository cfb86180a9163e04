//! A tenant's record, `tenant.json`, which has all that a later daemon needs to take the tenant over.

use crate::os::processes::ProcessId;
use gpuslice_abi::{FORMAT_VERSION, Limits, Residency};
use gpuslice_admin::api::Container;
use gpuslice_allocation::growth::Range;
use gpuslice_allocation::{Allocation, Amount, Bytes, Memory, Owner, Priority, Share, Slices, TenantName};
use gpuslice_timeshare::Terms;
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::Relaxed;

pub const RECORD_FILE: &str = "tenant.json";

/// Who a tenant is for, which decides when it ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredKind", into = "StoredKind")]
pub enum Kind {
    /// Made by `run`. It ends with its last process.
    Command,
    /// Made by `create`. It lasts until it is deleted, also over a reboot.
    Device { device: String },
    /// A container of a pod that asked by resources.
    Container { container: Container },
    /// One request of a DRA claim.
    Claim { device: String, container: Container },
}

#[derive(Serialize, Deserialize)]
struct StoredKind {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    container: Option<Container>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    device: Option<String>,
}

impl From<StoredKind> for Kind {
    fn from(stored: StoredKind) -> Self {
        match (stored.device, stored.container) {
            (None, None) => Self::Command,
            (Some(device), None) => Self::Device { device },
            (None, Some(container)) => Self::Container { container },
            (Some(device), Some(container)) => Self::Claim { device, container },
        }
    }
}

impl From<Kind> for StoredKind {
    fn from(kind: Kind) -> Self {
        Self { container: kind.container().cloned(), device: kind.device().map(String::from) }
    }
}

impl Kind {
    /// The tenant's name in CDI, if it is a device.
    pub fn device(&self) -> Option<&str> {
        match self {
            Self::Device { device } | Self::Claim { device, .. } => Some(device),
            Self::Command | Self::Container { .. } => None,
        }
    }

    pub fn container(&self) -> Option<&Container> {
        match self {
            Self::Container { container } | Self::Claim { container, .. } => Some(container),
            Self::Command | Self::Device { .. } => None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub boot_id: String,
    pub name: TenantName,
    pub uid: u32,
    pub first_process: ProcessId,
    pub core: Option<Share>,
    pub priority: Priority,
    /// The slices, in the order of the shared files.
    pub slices: Vec<SliceRecord>,
    #[serde(flatten)]
    pub kind: Kind,
    #[serde(default)]
    pub without_shim: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    #[serde(default)]
    pub command: String,
    /// When the tenant started, by the steady clock.
    #[serde(default)]
    pub started_at: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_limit_seconds: Option<u64>,
    /// When a slice of `create` is deleted, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<u64>,
    /// How long the job waited in the queue.
    #[serde(default)]
    pub waited_seconds: u64,
    /// An operator has resized the tenant, which its owner may not undo.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_size_fixed: bool,
    /// The record was damaged, and this one is made from the shared files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_salvaged: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspendable: bool,
    /// Why the tenant is no longer suspendable, as the rest of a sentence that begins with "it".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned_because: Option<String>,
    /// How far each slice may grow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<Memory>,
    /// The largest slice that its user could have asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub most_memory: Option<Bytes>,
    /// Where its processes find the MPS that the daemon runs for its card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps_folder: Option<String>,
    /// The tenant has a MIG instance to itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_isolated: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SliceRecord {
    pub card_uuid: String,
    pub memory: Bytes,
    /// The slice's number among the slices of its card.
    #[serde(default)]
    pub number: u32,
    /// The card's index, for when the card does not answer.
    #[serde(default)]
    pub card: u32,
    /// The part of `memory` that is beyond its request.
    #[serde(default)]
    pub grown: Bytes,
    /// The tenant's `memory_limit`, on this card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bytes>,
}

impl SliceRecord {
    pub fn request(&self) -> Bytes {
        self.memory.saturating_sub(self.grown)
    }

    pub fn range(&self) -> Range {
        Range { request: self.request(), limit: self.limit.unwrap_or_default().max(self.request()) }
    }

    /// Returns the slice with a quota of `memory`. Its request stays, so the difference is growth.
    pub fn sized(&self, memory: Bytes) -> Self {
        Self { memory, grown: memory.saturating_sub(self.request()), ..self.clone() }
    }
}

impl Record {
    /// Makes a record of root's, with normal priority and no slices. It gets the boot's id when it is registered.
    pub fn new(name: TenantName, kind: Kind) -> Self {
        Self {
            version: FORMAT_VERSION,
            boot_id: String::new(),
            name,
            uid: 0,
            first_process: ProcessId::NONE,
            core: None,
            priority: Priority::Normal,
            slices: Vec::new(),
            kind,
            without_shim: false,
            request_id: None,
            command: String::new(),
            started_at: None,
            time_limit_seconds: None,
            expires_at: None,
            waited_seconds: 0,
            is_size_fixed: false,
            is_salvaged: false,
            suspendable: false,
            pinned_because: None,
            memory_limit: None,
            most_memory: None,
            mps_folder: None,
            is_isolated: false,
        }
    }

    /// The slices get their numbers and limits when the tenant is registered.
    pub fn with(self, Slices { memory, core, suspendable }: Slices) -> Self {
        let slice = |(card_uuid, memory)| SliceRecord {
            card_uuid,
            memory,
            number: 0,
            card: 0,
            grown: Bytes(0),
            limit: None,
        };
        Self {
            slices: memory.into_iter().map(slice).collect(),
            core,
            suspendable: suspendable && !self.without_shim,
            ..self
        }
    }

    /// Makes a record from `limits`, with the slices that the tenant's processes are held to.
    pub fn salvaged(name: TenantName, kind: Kind, limits: &Limits) -> Self {
        let slices = limits.cards().zip(limits.granted());
        let memory = slices.map(|(card, slice)| (card.to_string(), Bytes(slice.quota.load(Relaxed))));
        // A tenant without a share has a zero there, which is no valid share.
        let core = limits.share.load(Relaxed).try_into().ok();
        let residency = limits.orders.residency.get();
        let slices =
            Slices { memory: memory.collect(), core, suspendable: residency == Residency::Suspendable };
        let pinned_because = (residency == Residency::Pinned).then(|| "could not move".into());
        Self { is_salvaged: true, pinned_because, ..Self::new(name, kind).with(slices) }
    }

    /// Returns true if the tenant's processes are in containers. The daemon then does not follow them, and the pids
    /// that they write into the ledger are those of their own namespace.
    pub fn is_for_containers(&self) -> bool {
        self.kind != Kind::Command
    }

    /// The sum of the tenant's slices.
    pub fn amount(&self) -> Amount {
        self.slices
            .iter()
            .fold(Amount::default(), |sum, slice| sum.plus(Amount::slice(slice.memory, self.core)))
    }

    pub fn residency(&self) -> Residency {
        match (self.suspendable, &self.pinned_because) {
            (true, _) => Residency::Suspendable,
            (false, Some(_)) => Residency::Pinned,
            (false, None) => Residency::Resident,
        }
    }

    pub fn owner(&self) -> Owner {
        match &self.kind {
            Kind::Container { container } => {
                Owner::Container { pod: container.pod_uid.clone(), name: container.name.clone() }
            }
            _ => Owner::Tenant(self.name.clone()),
        }
    }

    /// The tenant's entry in the allocation table. In Kubernetes, growth has an entry of its own.
    pub fn allocation(&self) -> Allocation {
        let size = |slice: &SliceRecord| {
            if self.kind.container().is_some() { slice.request() } else { slice.memory }
        };
        let memory = self.slices.iter().map(|slice| (slice.card_uuid.clone(), size(slice))).collect();
        let slices = Slices { memory, core: self.core, suspendable: self.suspendable };
        if matches!(self.kind, Kind::Claim { .. }) {
            Allocation::Claim(slices)
        } else {
            Allocation::Slices(slices)
        }
    }

    /// The growth that `allocation` leaves out.
    pub fn growth_apart(&self) -> Option<(Owner, Allocation)> {
        let grown = self.slices.iter().map(|slice| (slice.card_uuid.clone(), slice.grown));
        let has_any = self.kind.container().is_some() && self.has_grown();
        has_any.then(|| (Owner::Growth(self.name.clone()), Allocation::Growth(grown.collect())))
    }

    /// Turns the time limit of a slice of `create` into a date. Such a slice outlasts a reboot, and the steady clock
    /// does not.
    pub fn start_countdown(&mut self, wall_clock_millis: u64) {
        if let Some(seconds) = self.time_limit_seconds.take() {
            self.expires_at = Some(seconds.saturating_add(wall_clock_millis.div_ceil(1000)));
        }
    }

    pub fn has_grown(&self) -> bool {
        self.slices.iter().any(|slice| slice.grown > Bytes(0))
    }

    /// The tenant's growth in blocks, as a namespace's quota counts it.
    pub fn blocks_grown(&self) -> u64 {
        self.slices.iter().map(|slice| slice.grown.0.div_ceil(gpuslice_allocation::growth::BLOCK.0)).sum()
    }

    /// The tenant's slice on a card, with that slice's position in the shared files.
    pub fn slice_on(&self, card_uuid: &str) -> Option<(usize, &SliceRecord)> {
        self.slices.iter().enumerate().find(|(_, slice)| slice.card_uuid == card_uuid)
    }

    pub fn terms(&self) -> Terms {
        Terms {
            percent: self.core.map(Share::percent),
            high_priority: self.priority == Priority::High,
            is_suspended: false,
        }
    }
}
