//! A tenant, and the record by which a later daemon takes it over.

use crate::api::Container;
use crate::audit::{Findings, Observed};
use crate::error::{Error, OnPath};
use crate::folder::{Folder, UsageCopy};
use crate::home::write_atomically;
use crate::processes::{self, ProcessId};
use crate::stored::read_stored;
use gpuslice_abi::{FORMAT_VERSION, LIMITS_FILE};
use gpuslice_allocation::{Bytes, Priority, Share, TenantName};
use gpuslice_timeshare::Terms;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::{fs, path::Path, time::Instant};

const RECORD_FILE: &str = "tenant.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub boot_id: String,
    pub name: TenantName,
    pub uid: u32,
    pub first_process: ProcessId,
    pub core: Option<Share>,
    pub priority: Priority,
    /// In the order of the shared files.
    pub slices: Vec<Booking>,
    /// Set for a container's tenant, which lasts until its orchestrator releases it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
    #[serde(default)]
    pub without_shim: bool,
    /// Its name in CDI, for a tenant that lasts until it is deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Booking {
    pub card_uuid: String,
    pub memory: Bytes,
    /// Among its card's slices.
    #[serde(default)]
    pub number: u32,
    /// The card's index, for when the card does not answer.
    #[serde(default)]
    pub card: u32,
}

impl Booking {
    /// It gets its numbers when it is taken in.
    pub fn new(card_uuid: String, memory: Bytes) -> Self {
        Self { card_uuid, memory, number: 0, card: 0 }
    }
}

impl Record {
    pub fn new(
        name: TenantName,
        uid: u32,
        first_process: ProcessId,
        core: Option<Share>,
        priority: Priority,
        slices: Vec<Booking>,
    ) -> Self {
        let (version, boot_id) = (FORMAT_VERSION, processes::boot_id());
        Self {
            version,
            boot_id,
            name,
            uid,
            first_process,
            core,
            priority,
            slices,
            container: None,
            without_shim: false,
            device: None,
        }
    }

    pub fn for_this_boot(self) -> Self {
        Self { boot_id: processes::boot_id(), ..self }
    }

    /// Then its processes are not ours to follow, and have other pids than they give.
    pub fn is_for_containers(&self) -> bool {
        self.container.is_some() || self.device.is_some()
    }

    /// Whether an orchestrator's reservation stands for it in the books.
    pub fn is_of_reservation(&self) -> bool {
        self.container.is_some() && self.device.is_none()
    }

    pub fn is_of_claim(&self) -> bool {
        self.container.is_some() && self.device.is_some()
    }

    /// None unless it is from before the last boot, and was made by `create`. Orchestrators ask again by themselves.
    pub fn outliving_reboot(folder: &Path) -> Result<Option<Self>, Error> {
        let json: Option<serde_json::Value> =
            fs::read(folder.join(RECORD_FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        match json.filter(|json| {
            json["device"].is_string()
                && json["container"].is_null()
                && json["boot_id"] != processes::boot_id()
        }) {
            Some(_) => read_stored(&folder.join(RECORD_FILE)),
            None => Ok(None),
        }
    }

    pub fn terms(&self) -> Terms {
        Terms { percent: self.core.map(Share::percent), high_priority: self.priority == Priority::High }
    }
}

pub struct Tenant {
    pub record: Record,
    pub folder: Arc<Folder>,
    /// Enough of its processes to tell that it is alive.
    pub members: Vec<ProcessId>,
    /// One of each for each slice.
    pub findings: Vec<Findings>,
    pub observed: Vec<Observed>,
    /// Held on cards where it has no slice.
    pub stray_memory: Bytes,
    pub is_released: bool,
    /// How many there were at the last notice, and when that was.
    pub told_of_refusals: (u64, Option<Instant>),
    /// What its folder says of them. None until this daemon has set that.
    pub told_of_outsiders: Option<Option<String>>,
}

/// The process of a tenant's whose thread `id` opened the driver.
pub fn by_opener(tenants: &[Tenant], id: i32, snapshot: &mut UsageCopy) -> Option<i32> {
    tenants.iter().filter(|tenant| !tenant.record.is_for_containers()).find_map(|tenant| {
        let slot =
            tenant.folder.live_usage(snapshot).taken_slots().find(|slot| slot.is_known_as(id as u32))?;
        Some(slot.pid.load(Relaxed) as i32)
    })
}

impl Tenant {
    pub fn new(record: Record, folder: Folder) -> Self {
        let findings = vec![Findings::default(); record.slices.len()];
        Self {
            members: (!record.is_for_containers()).then_some(record.first_process).into_iter().collect(),
            is_released: false,
            told_of_refusals: (0, None),
            told_of_outsiders: None,
            observed: vec![Observed::default(); findings.len()],
            findings,
            stray_memory: Bytes(0),
            record,
            folder: Arc::new(folder),
        }
    }

    pub fn save(&self) -> Result<(), Error> {
        let path = self.folder.path.join(RECORD_FILE);
        write_atomically(&path, &serde_json::to_vec_pretty(&self.record).on("write", &path)?, 0o644)
    }

    /// Fails with `NewerState` for a folder that must be left alone; after any other error it is of no use.
    pub fn load(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(RECORD_FILE);
        let json: serde_json::Value =
            serde_json::from_slice(&fs::read(&path).on("read", &path)?).on("read", &path)?;
        if json["boot_id"].as_str().is_some_and(|id| id != processes::boot_id()) {
            return Err(std::io::Error::other("it is from before the last boot")).on("use", &path);
        }
        if json["version"].as_u64() > Some(FORMAT_VERSION.into()) {
            return Err(Error::NewerState(path));
        }
        let mut tenant = Self::new(serde_json::from_value(json).on("read", &path)?, Folder::open(folder)?);
        if tenant.folder.limits.version.load(Relaxed) > FORMAT_VERSION {
            return Err(Error::NewerState(folder.join(LIMITS_FILE)));
        }
        tenant.told_of_refusals.0 = tenant.refusals(&mut UsageCopy::default());
        // The last daemon may have died in the middle of a resize.
        tenant.publish_quotas();
        Ok(tenant)
    }

    pub fn refusals(&self, snapshot: &mut UsageCopy) -> u64 {
        self.folder
            .usage(snapshot)
            .slices
            .iter()
            .map(|usage| usage.refusals.load(Relaxed))
            .fold(0, u64::saturating_add)
    }

    pub fn publish_quotas(&self) {
        for (limits, booking) in self.folder.limits.slices.iter().zip(&self.record.slices) {
            limits.quota.store(booking.memory.0, Relaxed);
        }
    }

    /// Whether it lasts even without processes.
    pub fn is_kept(&self) -> bool {
        self.record.is_for_containers() && !self.is_released
    }

    /// Its slice's number on a card, and the booking.
    pub fn slice_on(&self, card_uuid: &str) -> Option<(usize, &Booking)> {
        self.record.slices.iter().enumerate().find(|(_, booking)| booking.card_uuid == card_uuid)
    }

    /// The pids that its GPU processes give for themselves.
    pub fn claimed_pids(&self, snapshot: &mut UsageCopy) -> Vec<i32> {
        let slots =
            self.folder.live_usage(snapshot).taken_slots().filter(|_| !self.record.is_for_containers());
        slots.map(|slot| slot.pid.load(Relaxed) as i32).filter(|&pid| pid > 0).collect()
    }

    pub fn adopt(&mut self, marked: &[(ProcessId, std::path::PathBuf)]) {
        let own = marked
            .iter()
            .filter(|(member, folder)| *folder == self.folder.path && !self.members.contains(member));
        let own: Vec<ProcessId> = own.map(|(member, _)| *member).collect();
        self.members.extend(own);
    }

    /// False may be mistaken, until the tenant has been offered the marked processes to `adopt`.
    pub fn is_known_alive(&mut self) -> bool {
        while self.members.pop_if(|member| !member.is_running()).is_some() {}
        !self.members.is_empty() || self.folder.has_gpu_processes()
    }
}
