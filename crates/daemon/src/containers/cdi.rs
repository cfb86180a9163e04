//! The CDI specs of tenants that a container runtime takes as devices.

use super::driver::Driver;
use super::edits::{Mount, PRELOAD_LIST};
use crate::error::{Error, OnPath};
use crate::os::acl::let_read;
use crate::state::files::{remove_leftover, write_for_this_boot};
use crate::state::shim::hash;
use gpuslice_abi::DEVICE_VARIABLE_PREFIX;
use nix::unistd::geteuid;
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};

pub const CDI_FOLDER: &str = "/var/run/cdi";
const KIND: &str = "gpuslice.io/slice";
/// A tenant's containers get this file of its folder as `/etc/ld.so.preload`.
const LIST_FILE: &str = "preload";

/// The device's full name, as a container runtime is given it.
pub fn qualified(device: &str) -> String {
    format!("{KIND}={device}")
}

pub(crate) struct Spec<'a> {
    pub device: &'a str,
    pub owner: u32,
    pub tenant: &'a Path,
    pub device_nodes: Vec<String>,
    pub shim: PathBuf,
    pub without_shim: bool,
}

pub(crate) struct Specs {
    pub folder: PathBuf,
    pub host_root: PathBuf,
    pub host_driver: Option<PathBuf>,
    /// The simulated driver's folder. It is None where the driver is the machine's.
    pub drivers_folder: Option<PathBuf>,
}

impl Specs {
    fn path(&self, device: &str) -> PathBuf {
        self.folder.join(format!("gpuslice-{device}.json"))
    }

    pub fn write(
        &self,
        Spec { device, owner, tenant, device_nodes, shim, without_shim }: Spec,
    ) -> Result<(), Error> {
        let driver = match &self.drivers_folder {
            Some(folder) => Driver::simulated(folder),
            None => Driver::find_from(&self.host_root, self.host_driver.as_deref())
                .ok_or_else(|| Error::NoDriver("its files are in none of the usual folders".into()))?,
        };
        let mut edits = driver.edits(device_nodes.into_iter().collect());
        let list = tenant.join(LIST_FILE);
        let preloaded = if without_shim { "" } else { PRELOAD_LIST };
        write_for_this_boot(&list, preloaded.as_bytes(), 0o644)?;
        let empty = tenant.join("empty");
        fs::create_dir_all(&empty).on("create", &empty)?;
        edits.mounts.push(Driver::compat_mask(&empty));
        edits.mounts.extend(Mount::of_slice(&list, &shim, tenant));
        // A second device's mounts would silently cover the first's. The shim counts these variables.
        edits.env.push(format!("{DEVICE_VARIABLE_PREFIX}{}={device}", hash(&[device.as_bytes()])));
        let spec = json!({"cdiVersion": "0.5.0", "kind": KIND, "devices": [{"name": device, "containerEdits": edits}]});
        let path = self.path(device);
        // The spec is private, since it names the tenant's folder, which is a secret.
        fs::create_dir_all(&self.folder)
            .on("create", &self.folder)
            .and_then(|()| write_for_this_boot(&path, format!("{spec:#}\n").as_bytes(), 0o600))
            .map_err(|cause| Error::NoSpec(cause.into()))?;
        let owner_can_read = [0, geteuid().as_raw()].contains(&owner);
        if owner_can_read {
            return Ok(());
        }
        if let Err(cause) = let_read(&path, owner) {
            tracing::warn!(
                "user {owner} cannot be given {path:?}, so only root's containers can use it: {cause}"
            );
        }
        Ok(())
    }

    pub fn remove(&self, device: &str) {
        remove_leftover(&self.path(device));
    }

    pub fn is_device(tenant: &Path) -> bool {
        tenant.join(LIST_FILE).exists()
    }

    /// The device whose spec mounts this tenant's folder.
    pub fn device_of(&self, tenant: &Path) -> Option<String> {
        let names_it = |path: &PathBuf| {
            fs::read_to_string(path).is_ok_and(|spec| spec.contains(&*tenant.to_string_lossy()))
        };
        let spec = fs::read_dir(&self.folder).ok()?.flatten().map(|entry| entry.path()).find(names_it)?;
        Some(spec.file_stem()?.to_str()?.strip_prefix("gpuslice-")?.into())
    }
}
