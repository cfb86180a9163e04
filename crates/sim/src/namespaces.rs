//! The device nodes and the pids that a process in a container sees.

use std::os::unix::fs::MetadataExt;
use std::{collections::BTreeMap, fs, sync::Mutex};

/// A container is given this device in place of the driver's device nodes.
pub const DEVICE_STAND_IN: &str = "/dev/zero";

/// Documented: a container has only the device nodes that it was given.
fn has_node(path: &str) -> bool {
    let device = |path: &str| fs::metadata(path).ok().map(|metadata| metadata.rdev());
    let stand_in = device(DEVICE_STAND_IN);
    let is_in_container = device("/dev/nvidiactl") == stand_in;
    !is_in_container || device(path) == stand_in
}

pub fn may_open(minor: usize) -> bool {
    has_node(&format!("/dev/nvidia{minor}"))
}

pub fn may_open_capability(minor: usize) -> bool {
    has_node(&format!("/dev/nvidia-caps/nvidia-cap{minor}"))
}

fn pid_namespace(process: impl std::fmt::Display) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/pid")).ok().map(|metadata| metadata.ino())
}

pub fn own() -> u64 {
    pid_namespace("self").unwrap_or(0)
}

fn numbered_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    // The folder, or an entry of it, may go with its process at any time.
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns the number that a process or thread has in its own namespace.
fn innermost(outer: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{outer}/status")).ok()?;
    let numbers = status.lines().find(|line| line.starts_with("NSpid:"))?;
    numbers.split_whitespace().last()?.parse().ok()
}

/// As `translate`, for a thread of the process that the caller knows as `process`.
pub fn translate_thread(namespace: u64, process: u32, thread: u32) -> Option<u32> {
    if namespace == own() {
        return Some(thread);
    }
    numbered_in(&format!("/proc/{process}/task")).find(|&outer| innermost(outer) == Some(thread))
}

/// The caller's number for the process that is `pid` in its own `namespace`.
pub fn translate(namespace: u64, pid: u32) -> Option<u32> {
    static FOUND: Mutex<BTreeMap<(u64, u32), u32>> = Mutex::new(BTreeMap::new());
    if namespace == own() {
        return Some(pid);
    }
    let is_sought = |&outer: &u32| pid_namespace(outer) == Some(namespace) && innermost(outer) == Some(pid);
    // A fork may have caught the lock held, and the list only saves time.
    let known = FOUND.try_lock().ok().and_then(|found| found.get(&(namespace, pid)).copied());
    let outer = known.filter(is_sought).or_else(|| numbered_in("/proc").find(is_sought))?;
    if let Ok(mut found) = FOUND.try_lock() {
        found.insert((namespace, pid), outer);
    }
    Some(outer)
}
