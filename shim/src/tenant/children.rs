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
/// For a folder, the shim's name in it, and a zero.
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
        self.0.iter().take(LONGEST_PATH - 1).zip(path).for_each(|(to, from)| to.store(*from, Relaxed));
    }

    /// None while it is empty.
    fn get<'a>(&self, room: &'a mut Path) -> Option<&'a [u8]> {
        room.iter_mut().zip(&self.0).for_each(|(to, from)| *to = from.load(Relaxed));
        Some(CStr::from_bytes_until_nul(room).ok()?.to_bytes()).filter(|path| !path.is_empty())
    }
}

/// Both are empty where the shim was not preloaded by `run`.
static OWN_FOLDER: Remembered = Remembered::empty();
static OWN_FILE: Remembered = Remembered::empty();

/// The folder and the file's name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = path.rsplitn(2, |&byte| byte == b'/');
    let name = parts.next().unwrap_or_default();
    (parts.next().unwrap_or_default(), name)
}

fn shim_among(preloads: &[u8]) -> Option<&[u8]> {
    let mut paths = preloads.split(|byte| b": ".contains(byte));
    paths.find(|path| split(path).1.starts_with(SHIM_PREFIX.as_bytes()))
}

/// At the start, before the program can change its environment.
pub(super) fn remember(folder: &[u8]) {
    let preloads = (!folder.is_empty()).then(|| sys::variable(PRELOAD_VARIABLE)).flatten();
    if let Some(file) = preloads.and_then(shim_among) {
        OWN_FOLDER.set(folder);
        OWN_FILE.set(file);
    }
}

/// What the two variables must be for a child.
struct Repair<'a> {
    folder: &'a [u8],
    /// In pieces.
    preloads: [&'a [u8]; 5],
}

/// False also after a change of root, where the folder's path means another place.
fn has_daemon(home: &[u8]) -> bool {
    let ((parent, name), mut room) = (split(home), [0; LONGEST_PATH]);
    sys::identity(join(&mut room, &[parent, b"/"])).is_some_and(|parent| {
        let address = home_lease(parent, name);
        let mut abstract_path = [0; size_of::<LeaseAddress>() + 1];
        abstract_path.iter_mut().skip(1).zip(address).for_each(|(to, from)| *to = from);
        sys::File::ask(&abstract_path, &[]).is_some()
    })
}

/// Those of the shim's two names that exist. The loader would complain of the others.
fn existing<'a>(names: [&'a CStr; 2], home: &[u8]) -> [&'a [u8]; 2] {
    let [first, _] = names;
    if names.iter().all(|name| sys::is_missing(name)) && has_daemon(home) {
        (0..LOOKS_FOR_THE_SHIM).take_while(|_| !sys::exists(first)).for_each(|_| sys::sleep(20 * MILLIS));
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
    let (named, preloads) = (value(FOLDER_VARIABLE.to_bytes()), value(PRELOAD_VARIABLE.to_bytes()));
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
    // Last, so that another preload's `RTLD_NEXT` leads to the shim and not past it.
    let colon = |needed: bool| if needed { &b":"[..] } else { &[] };
    let (before_first, before_second) =
        (!first.is_empty() && !preloads.is_empty(), !second.is_empty() && first.len() + preloads.len() > 0);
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
        let written =
            added.iter().filter_map(|pieces| Some(join(text.split_off_mut(..length(pieces))?, pieces)));
        // Another thread may have added an entry since they were counted.
        let entries = kept.take(kept_count).map(CStr::as_ptr).chain(written.map(CStr::as_ptr));
        list.iter_mut().zip(entries).for_each(|(to, from)| *to = from as usize);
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
    let without_host_id =
        || entries.clone().find(|entry| host_id::is_ours(entry)).and_then(|_| with_list(kept, &[], &start));
    mended.or_else(without_host_id).unwrap_or_else(|| start(given))
}

/// For calls that give the child this process's own environment, and take no other.
pub fn mend_own() {
    let copy = |Repair { folder, preloads }: Repair| Some((folder.to_vec(), preloads.concat()));
    if let Some((folder, preloads)) = sys::one_change_at_a_time(|| repair(sys::own_entries(), copy)) {
        sys::set_variable(FOLDER_VARIABLE, Some(&folder));
        sys::set_variable(PRELOAD_VARIABLE, Some(&preloads));
    }
}
