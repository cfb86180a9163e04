//! Finds a thread that has entered the driver or NVML past the barrier, as through one of its private tables.
//!
//! While the process is away, such a call blocks and tells nobody. The kernel shows where each thread sleeps,
//! and the top of its stack shows who put it there. A false alarm only wakes the process.

use crate::driver::{CUDA, NVML};
use crate::sys::{self, File, elf::loaded::Loaded};
use alloc::{format, string::String, vec::Vec};

/// Enough for the C library's frames.
const TOP_WORDS: usize = 32;

/// A thread, and its stack pointer.
type Sleeper = (u32, u64);

#[derive(Default)]
pub struct BlockedThreads {
    /// The threads that slept in the same place before the driver was locked, so that the lock is not the cause.
    innocent: Vec<Sleeper>,
    seen_last: Vec<Sleeper>,
}

fn sleepers() -> Option<Vec<Sleeper>> {
    let libraries = [&CUDA, &NVML].map(|library| Loaded::of(library)?.code());
    let is_drivers = |word: &usize| libraries.iter().flatten().any(|code| code.contains(word));
    let memory = File::open(c"/proc/self/mem", libc::O_RDONLY).ok()?;
    let sleeper = |thread: u32| {
        let about = |name| sys::text_of(&format!("/proc/self/task/{thread}/{name}"));
        // The file has the system call's number, six arguments, the stack pointer and the program counter.
        let call = about("syscall")?;
        let mut words = call.split_whitespace();
        if words.next()?.parse() != Ok(libc::SYS_futex) {
            return None;
        }
        let stack = u64::from_str_radix(words.nth(6)?.strip_prefix("0x")?, 16).ok()?;
        let top_of_stack = memory.words_at::<TOP_WORDS>(stack)?;
        if !top_of_stack.iter().any(is_drivers) {
            return None;
        }
        // The driver and the shim name their threads. The program's have its own name, whatever that is.
        let is_named = |name: &String| name.starts_with("cuda") || name.starts_with("gpuslice");
        let is_theirs =
            about("comm").filter(is_named).is_some_and(|name| Some(name) != sys::text_of("/proc/self/comm"));
        (!is_theirs).then_some((thread, stack))
    };
    Some(sys::threads().into_iter().filter_map(sleeper).collect())
}

impl BlockedThreads {
    pub fn before_lock() -> Self {
        Self { innocent: sleepers().unwrap_or_default(), seen_last: Vec::new() }
    }

    /// Returns whether a thread has slept in the driver for two looks in a row.
    pub fn any_in_driver(&mut self) -> bool {
        let mut now = sleepers().unwrap_or_default();
        now.retain(|sleeper| !self.innocent.contains(sleeper));
        let before = core::mem::replace(&mut self.seen_last, now);
        self.seen_last.iter().any(|sleeper| before.contains(sleeper))
    }
}
