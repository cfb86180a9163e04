//! Reads the tenants that an earlier daemon left.

use super::ending::Ending;
use super::folder::Folder;
use super::record::{Kind, RECORD_FILE, Record};
use super::tenant::Tenant;
use crate::containers::cdi::Specs;
use crate::error::{Error, OnPath};
use crate::os::scanner::Scanner;
use crate::state::files::read_stored;
use gpuslice_abi::{FORMAT_VERSION, LIMITS_FILE, MAX_SLICES, USAGE_FILE};
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, path::Path};

/// A higher version in `limits` is taken for damage.
const HIGHEST_VERSION: u32 = 255;

/// The oldest first. An error ends the daemon's start, since a tenant that was passed over would lose its room.
pub fn load_all(parent: &Path, boot_id: &str, specs: &Specs) -> Result<Vec<Tenant>, Error> {
    let mut tenants = Vec::new();
    for entry in fs::read_dir(parent).on("list", parent)? {
        let path = entry.on("list", parent)?.path();
        if path.is_dir() {
            match load(&path, boot_id, specs)? {
                Some(tenant) => tenants.push(tenant),
                None => _ = fs::remove_dir_all(&path),
            }
        }
    }
    tenants.sort_by_key(|tenant| tenant.record().first_process.started);
    Ok(tenants)
}

/// None for a folder that holds no tenant any more.
fn load(path: &Path, boot_id: &str, specs: &Specs) -> Result<Option<Tenant>, Error> {
    let stored = read_stored::<Record>(&path.join(RECORD_FILE))?
        .filter(|record| (1..=MAX_SLICES).contains(&record.slices.len()));
    let is_from_last_boot = stored.as_ref().is_some_and(|record| record.boot_id != boot_id);
    // Orchestrators ask again by themselves after a reboot.
    if (is_from_last_boot && !matches!(stored, Some(Record { kind: Kind::Device { .. }, .. })))
        || (stored.is_none() && !path.join(LIMITS_FILE).exists())
    {
        return Ok(None);
    }
    if is_from_last_boot {
        Ending::clear(path);
        [LIMITS_FILE, USAGE_FILE].iter().for_each(|name| _ = fs::remove_file(path.join(name)));
    }
    let folder = Folder::open(path)?;
    let version = folder.limits.version.load(Relaxed);
    if (FORMAT_VERSION + 1..=HIGHEST_VERSION).contains(&version) {
        return Err(Error::NewerState(path.join(LIMITS_FILE)));
    }
    let is_changed = is_from_last_boot || stored.is_none();
    let record = match stored {
        Some(record) => record,
        None if version == FORMAT_VERSION => salvage(&folder, specs)?,
        None => return Ok(None),
    };
    let tenant = Tenant::new(Record { boot_id: boot_id.into(), ..record }, folder)?;
    // On a full disk the next daemon does the same again.
    let _ = is_changed.then(|| tenant.save());
    Ok(Some(tenant))
}

/// For a tenant whose record is damaged.
fn salvage(folder: &Folder, specs: &Specs) -> Result<Record, Error> {
    let marked =
        Scanner::default().marked_since(0, |_| false).on("look for the processes of", &folder.path)?;
    let uid = marked.iter().filter(|(_, path)| *path == folder.path).find_map(|(process, _)| process.user());
    let unknown = format!("unknown-{:.8}", uuid::Uuid::new_v4().to_string());
    let device =
        Specs::is_device(&folder.path).then(|| specs.device_of(&folder.path).unwrap_or(unknown.clone()));
    let name = device.as_deref().unwrap_or_default().parse().or_else(|_| unknown.parse())?;
    tracing::warn!(tenant = %name, "the record in {:?} is lost; the tenant keeps its slices", folder.path);
    let kind = device.map_or(Kind::Command, |device| Kind::Device { device });
    Ok(Record { uid: uid.unwrap_or(0), ..Record::salvaged(name, kind, &folder.limits) })
}
