//! Reads the tenants that an earlier daemon left.

use super::ending::EndingNote;
use super::folder::Folder;
use super::lasting::{LastingRecords, read_record};
use super::places;
use super::record::{Kind, RECORD_FILE, Record};
use super::tenant::Tenant;
use crate::containers::cdi::Specs;
use crate::error::{Error, OnPath};
use crate::os::scanner::Scanner;
use crate::state::storage::Storage;
use gpuslice_abi::{FORMAT_VERSION, LIMITS_FILE, USAGE_FILE};
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, path::Path};

/// A higher version in `limits` is taken for damage.
const HIGHEST_VERSION: u32 = 255;

/// Returns the tenants, the oldest first. An error ends the daemon's start, since a tenant that was passed over would
/// lose its room.
pub fn load_all(storage: &Storage, boot_id: &str, specs: &Specs) -> Result<Vec<Tenant>, Error> {
    let lasting = LastingRecords(storage.clone());
    let mut without_folder = lasting.load()?;
    let mut found = Vec::new();
    // Running processes have their folder's path, so it stays where it is.
    for path in places::list(storage)? {
        let name = path.file_name().unwrap_or_default();
        match load(&path, without_folder.get(name), boot_id, specs)? {
            Some(tenant) => {
                without_folder.remove(name);
                found.push(tenant);
            }
            None => places::remove(&path),
        }
    }
    for (name, record) in without_folder {
        let folder = Folder::open(&places::make_parent(storage, &record)?.join(name))?;
        found.push((record, folder));
    }
    found.sort_by_key(|(record, _)| record.first_process.started);
    let mut tenants = Vec::new();
    for (record, folder) in found {
        let tenant = Tenant::new(Record { boot_id: boot_id.into(), ..record }, folder, lasting.clone())?;
        // A full disk must not stop the start. The next daemon then takes the tenant over from the same files.
        let _ = tenant.save();
        tenants.push(tenant);
    }
    Ok(tenants)
}

/// Reads one tenant. None for a folder that is of no use any more.
fn load(
    path: &Path,
    lasting: Option<&Record>,
    boot_id: &str,
    specs: &Specs,
) -> Result<Option<(Record, Folder)>, Error> {
    let stored = read_record(&path.join(RECORD_FILE))?.or(lasting.cloned());
    let is_from_last_boot = stored.as_ref().is_some_and(|record| record.boot_id != boot_id);
    // Orchestrators ask again by themselves after a reboot, and a lasting record gets a new folder.
    let is_only_record =
        lasting.is_none() && matches!(stored, Some(Record { kind: Kind::Device { .. }, .. }));
    let is_outdated = is_from_last_boot && !is_only_record;
    if is_outdated || (stored.is_none() && !path.join(LIMITS_FILE).exists()) {
        return Ok(None);
    }
    if is_from_last_boot {
        EndingNote::clear(path);
        for name in [LIMITS_FILE, USAGE_FILE] {
            // The file may be gone already. `Folder::open` makes it anew.
            let _ = fs::remove_file(path.join(name));
        }
    }
    let folder = Folder::open(path)?;
    let version = folder.limits.version.load(Relaxed);
    if (FORMAT_VERSION + 1..=HIGHEST_VERSION).contains(&version) {
        return Err(Error::NewerState(path.join(LIMITS_FILE)));
    }
    let record = match stored {
        Some(record) => record,
        None if version == FORMAT_VERSION => salvage(&folder, specs)?,
        None => return Ok(None),
    };
    Ok(Some((record, folder)))
}

/// Rebuilds a damaged record from the tenant's shared files and its processes.
fn salvage(folder: &Folder, specs: &Specs) -> Result<Record, Error> {
    let scan = Scanner::default().scan(0, |_| false).on("look for the processes of", &folder.path)?;
    let mut own = scan.marked.iter().filter(|(_, marks)| marks.folder.as_ref() == Some(&folder.path));
    let uid = own.find_map(|(process, _)| process.user());
    let unknown = format!("unknown-{:.8}", uuid::Uuid::new_v4().to_string());
    let device = if Specs::is_device(&folder.path) {
        Some(specs.device_of(&folder.path).unwrap_or(unknown.clone()))
    } else {
        None
    };
    let name = device.as_deref().unwrap_or_default().parse().or_else(|_| unknown.parse())?;
    tracing::warn!(tenant = %name, "the record in {:?} is lost; the tenant keeps its slices", folder.path);
    let kind = device.map_or(Kind::Command, |device| Kind::Device { device });
    Ok(Record { uid: uid.unwrap_or(0), ..Record::salvaged(name, kind, &folder.limits) })
}
