//! Puts the shim and the tenant's folder back into an environment that has lost them.
//!
//! `with_tenant` may run between `fork` or `vfork` and `exec`, so it takes no lock and does not allocate.

use super::host_id;
use crate::sys::{self, Strings, join, value_of};
use core::ffi::CStr;
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};
use gpuslice_abi::{
    FOLDER_VARIABLE, LEFT_VARIABLE, LIMITS_FILE, LeaseAddress, MILLIS, SHIM_FOLDERS, SHIM_PREFIX, home_lease,
};

const PRELOAD_VARIABLE: &CStr = c"LD_PRELOAD";
/// This leaves room for a folder, the shim's name in it, and a zero.
const LONGEST_PATH: usize = 544;
/// The daemon puts a removed state folder back within a round of its audit.
const LOOKS_FOR_THE_SHIM: u32 = 50;

type Path = [u8; LONGEST_PATH];

/// A path that is set once, at the start.
struct Remembered([AtomicU8; LONGEST_PATH]);

impl Remembered {
    const fn empty() -> Self {
        Self([const { AtomicU8::new(0) }; _])
    }

    fn set(&self, path: &[u8]) {
        for (to, from) in self.0.iter().take(LONGEST_PATH - 1).zip(path) {
            to.store(*from, Relaxed);
        }
    }

    /// Copies the path into `room`. Returns None if none was set.
    fn get<'a>(&self, room: &'a mut Path) -> Option<&'a [u8]> {
        for (to, from) in room.iter_mut().zip(&self.0) {
            *to = from.load(Relaxed);
        }
        Some(CStr::from_bytes_until_nul(room).ok()?.to_bytes()).filter(|path| !path.is_empty())
    }
}

/// Both are empty where the shim was not preloaded by `run`.
static OWN_FOLDER: Remembered = Remembered::empty();
static OWN_FILE: Remembered = Remembered::empty();

/// Splits a path into its folder and its last name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = path.rsplitn(2, |&byte| byte == b'/');
    let name = parts.next().unwrap_or_default();
    (parts.next().unwrap_or_default(), name)
}

fn shim_among(preloads: &[u8]) -> Option<&[u8]> {
    let mut paths = preloads.split(|byte| b": ".contains(byte));
    paths.find(|path| split(path).1.starts_with(SHIM_PREFIX.as_bytes()))
}

/// Remembers the tenant's folder and the shim's file. This runs before the program can change its environment.
pub(super) fn remember(folder: &[u8]) {
    if folder.is_empty() {
        return;
    }
    if let Some(file) = sys::variable(PRELOAD_VARIABLE).and_then(shim_among) {
        OWN_FOLDER.set(folder);
        OWN_FILE.set(file);
    }
}

/// The values that the two variables must have for a child.
struct Repair<'a> {
    folder: &'a [u8],
    /// The value comes in pieces, since joining them would allocate.
    preloads: [&'a [u8]; 5],
}

/// Returns whether a daemon holds the state folder's lease. None does after a change of root, where the folder's
/// path means another place.
fn has_daemon(home: &[u8]) -> bool {
    let (parent, name) = split(home);
    let mut room = [0; LONGEST_PATH];
    let Some(parent) = sys::identity(join(&mut room, &[parent, b"/"])) else { return false };
    let address = home_lease(parent, name);
    let mut abstract_path = [0; size_of::<LeaseAddress>() + 1];
    for (to, from) in abstract_path.iter_mut().skip(1).zip(address) {
        *to = from;
    }
    sys::File::ask(&abstract_path, &[]).is_some()
}

/// Returns the shim's two names, but leaves empty any that does not exist, since the loader would complain of it.
/// If both are gone, this first gives the daemon time to put them back.
fn existing<'a>(names: [&'a CStr; 2], home: &[u8]) -> [&'a [u8]; 2] {
    let [first, _] = names;
    if names.iter().all(|name| sys::is_missing(name)) && has_daemon(home) {
        for _ in 0..LOOKS_FOR_THE_SHIM {
            if sys::exists(first) {
                break;
            }
            sys::sleep(20 * MILLIS);
        }
    }
    names.map(|name| if sys::exists(name) { name.to_bytes() } else { &[] })
}

/// Calls `mend` unless the environment is right as it is, or is meant for another tenant or for none.
fn repair<'a, T>(
    entries: impl Iterator<Item = &'a CStr> + Clone,
    mend: impl FnOnce(Repair) -> Option<T>,
) -> Option<T> {
    let [mut folder_room, mut file_room, mut room, mut spare_room]: [Path; 4] = [[0; _]; _];
    let folder = OWN_FOLDER.get(&mut folder_room)?;
    let (shims_folder, name) = split(OWN_FILE.get(&mut file_room)?);
    let value =
        |name: &[u8]| entries.clone().filter_map(|entry| value_of(entry, name)).last().unwrap_or_default();
    let named = value(FOLDER_VARIABLE.to_bytes());
    let preloads = value(PRELOAD_VARIABLE.to_bytes());
    let is_other_tenant = named != folder
        && !named.is_empty()
        && sys::exists(join(&mut room, &[named, b"/", LIMITS_FILE.as_bytes()]));
    if is_other_tenant || value(LEFT_VARIABLE.as_bytes()) == folder {
        return None;
    }
    let home = split(shims_folder).0;
    let usual = join(&mut room, &[home, b"/", SHIM_FOLDERS[0].as_bytes(), b"/", name]);
    let spare = join(&mut spare_room, &[home, b"/", SHIM_FOLDERS[1].as_bytes(), b"/", name]);
    let shims = existing([usual, spare], home);
    let [first, second] = match shim_among(preloads) {
        Some(_) if named == folder => return None,
        Some(_) => [&[][..]; 2],
        None => shims,
    };
    // The shim comes last, so that another preload's `RTLD_NEXT` leads to the shim and not past it.
    let colon = |needed: bool| if needed { &b":"[..] } else { &[] };
    let before_first = !first.is_empty() && !preloads.is_empty();
    let before_second = !second.is_empty() && first.len() + preloads.len() > 0;
    mend(Repair { folder, preloads: [preloads, colon(before_first), first, colon(before_second), second] })
}

/// Calls `start` with the `kept` entries, and after them those that are `added` in pieces.
fn with_list<'a, T>(
    kept: impl Iterator<Item = &'a CStr> + Clone,
    added: &[&[&[u8]]],
    start: impl FnOnce(Strings) -> T,
) -> Option<T> {
    let length = |pieces: &[&[u8]]| pieces.iter().map(|piece| piece.len()).sum::<usize>() + 1;
    let text_words = added.iter().map(|pieces| length(pieces)).sum::<usize>().div_ceil(size_of::<usize>());
    let kept_count = kept.clone().count();
    let list_words = kept_count + added.len() + 1;
    sys::with_scratch(list_words + text_words, |scratch| {
        let (list, text) = scratch.split_at_mut_checked(list_words)?;
        // SAFETY: any words are valid bytes.
        let mut text = unsafe { text.align_to_mut::<u8>() }.1;
        let mut places = list.iter_mut();
        // Another thread may have added an entry since they were counted.
        for entry in kept.take(kept_count) {
            *places.next()? = entry.as_ptr() as usize;
        }
        for pieces in added {
            let room = text.split_off_mut(..length(pieces))?;
            *places.next()? = join(room, pieces).as_ptr() as usize;
        }
        Some(start(list.as_ptr().cast()))
    })?
}

/// Calls `start` with the environment that the child is to have.
///
/// # Safety
/// `given` must be null or an environment.
pub unsafe fn with_tenant<T>(given: Strings, start: impl Fn(Strings) -> T) -> T {
    // SAFETY: the caller's promise.
    let entries = unsafe { sys::entries(given) };
    let kept = entries.clone().filter(|entry| !host_id::is_ours(entry));
    let names = [FOLDER_VARIABLE, PRELOAD_VARIABLE].map(CStr::to_bytes);
    let mended = repair(entries.clone(), |Repair { folder, preloads: [a, b, c, d, e] }| {
        let others = kept.clone().filter(|entry| names.iter().all(|name| value_of(entry, name).is_none()));
        with_list(others, &[&[names[0], b"=", folder], &[names[1], b"=", a, b, c, d, e]], &start)
    });
    if let Some(started) = mended {
        return started;
    }
    let has_host_id = entries.clone().any(host_id::is_ours);
    if has_host_id && let Some(started) = with_list(kept, &[], &start) {
        return started;
    }
    start(given)
}

/// Mends this process's own environment, before a call that passes it to the child and takes no other.
pub fn mend_own() {
    let copy = |Repair { folder, preloads }: Repair| Some((folder.to_vec(), preloads.concat()));
    if let Some((folder, preloads)) = sys::one_change_at_a_time(|| repair(sys::own_entries(), copy)) {
        sys::set_variable(FOLDER_VARIABLE, Some(&folder));
        sys::set_variable(PRELOAD_VARIABLE, Some(&preloads));
    }
}
