//! Tenants that a container runtime takes as CDI devices. They last until they are deleted.

use crate::driver::Driver;
use crate::edits::{Edits, Mount, PRELOAD_LIST};
use crate::error::{Error, OnPath};
use crate::home::write_atomically;
use crate::libraries;
use crate::node::{Caller, Node};
use crate::tenant::{Record, Tenant};
use serde_json::json;
use std::{fs, path::PathBuf};

pub const CDI_FOLDER: &str = "/var/run/cdi";
const KIND: &str = "gpuslice.io/slice";

/// As a runtime is given it.
pub fn qualified(device: &str) -> String {
    format!("{KIND}={device}")
}

impl Node {
    fn spec_path(&self, device: &str) -> PathBuf {
        self.cdi_folder.join(format!("gpuslice-{device}.json"))
    }

    pub(crate) fn write_spec(&self, Tenant { record, folder, .. }: &Tenant) -> Result<(), Error> {
        let Some(device) = &record.device else { return Ok(()) };
        let driver =
            self.simulator.as_deref().map(Driver::simulated).or_else(|| Driver::find(&self.host_root));
        let driver =
            driver.ok_or_else(|| Error::NoDriver("its files are in none of the usual folders".into()))?;
        let cards = record.slices.iter().filter_map(|booking| self.cards.with_uuid(&booking.card_uuid));
        let mut edits = Edits::of_cards(&driver, cards.map(|card| card.minor));
        let (shim, list) = (libraries::install_shim(&self.home)?, folder.path.join("preload"));
        write_atomically(&list, if record.without_shim { "" } else { PRELOAD_LIST }.as_bytes(), 0o644)?;
        edits.mounts.extend(Mount::of_slice(&list, &shim, &folder.path));
        let spec = json!({"cdiVersion": "0.5.0", "kind": KIND, "devices": [{"name": device, "containerEdits": edits}]});
        let written = fs::create_dir_all(&self.cdi_folder).on("create", &self.cdi_folder);
        written
            .and_then(|()| write_atomically(&self.spec_path(device), format!("{spec:#}\n").as_bytes(), 0o644))
            .map_err(|cause| Error::NoSpec(cause.into()))
    }

    /// A new shim or driver has other paths, and a reboot has emptied the specs' folder and ended the `outlived`.
    pub(crate) fn restore_devices(&mut self, outlived: Vec<(PathBuf, Record)>) {
        let failures = self.tenants.iter().filter_map(|tenant| self.write_spec(tenant).err());
        failures.for_each(|cause| tracing::warn!("{cause}"));
        for (folder, record) in outlived {
            // A daemon that was killed may have restored it already.
            let is_restored = self.tenants.iter().any(|tenant| tenant.record.device == record.device);
            let name = record.name.clone();
            match (!is_restored).then(|| self.take_in(record.for_this_boot())).transpose() {
                Ok(_) => _ = fs::remove_dir_all(folder),
                Err(cause) => tracing::warn!(tenant = %name, "it is not restored: {cause}"),
            }
        }
    }

    pub(crate) fn delete_at(&mut self, position: usize) -> Result<(), Error> {
        let tenant = &self.tenants[position];
        let device =
            tenant.record.device.as_ref().ok_or_else(|| Error::NoDevice(tenant.record.name.clone()))?;
        if tenant.folder.has_gpu_processes() || !self.audit.bypassing(&tenant.folder.path).is_empty() {
            return Err(Error::InUse(tenant.record.name.clone()));
        }
        let _ = fs::remove_file(self.spec_path(device));
        self.tenants[position].is_released = true;
        self.tenants[position].members.clear();
        self.reap();
        Ok(())
    }

    pub fn delete(&mut self, name: &str, caller: Caller) -> Result<(), Error> {
        let position = self.authorize(name, caller)?;
        self.delete_at(position)
    }
}
