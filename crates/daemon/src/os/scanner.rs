//! Finds the processes of tenants among all.

use super::marks::Marks;
use super::processes::ProcessId;
use std::collections::HashMap;
use std::io;
use std::os::unix::fs::DirEntryExt;

#[derive(Default)]
pub struct Scan {
    /// Each names a tenant's folder.
    pub marked: Vec<(ProcessId, Marks)>,
    /// A process that may be a tenant's is slow to be read.
    pub is_incomplete: bool,
}

/// A server may have thousands of processes, so it remembers those that are nobody's.
#[derive(Default)]
pub struct Scanner {
    /// How often each was found unmarked, by its pid and the inode of its folder, which a reused pid does not have.
    unmarked: HashMap<(i32, u64), u8>,
    /// These have asked to enter a tenant, and may `exec` into it at any time.
    expected: Vec<ProcessId>,
}

impl Scanner {
    pub fn expect(&mut self, process: ProcessId) {
        self.expected.retain(ProcessId::may_be_running);
        self.expected.push(process);
    }

    /// For the processes that started no earlier than `since`.
    pub fn scan(&mut self, since: u64, is_passed_over: impl Fn(i32) -> bool) -> io::Result<Scan> {
        let mut scan = Scan::default();
        let mut unmarked = HashMap::new();
        // A new process may be about to `exec` into a tenant.
        let settled_before = (nix::time::ClockId::CLOCK_BOOTTIME.now()?.tv_sec() as u64).saturating_sub(1)
            * procfs::ticks_per_second();
        for entry in std::fs::read_dir("/proc")? {
            let entry = entry?;
            let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(pid) = pid.filter(|&pid| !is_passed_over(pid)) else { continue };
            let mut looks = self.unmarked.get(&(pid, entry.ino())).copied().unwrap_or(0);
            if self.expected.iter().any(|process| process.pid == pid) {
                looks = 0;
            }
            // Twice, because a process in the middle of `exec` shows no environment.
            let process = if looks < 2 { ProcessId::find(pid)? } else { None };
            // Older ones are looked at too, so that they can be passed over from then on.
            let is_looked_at =
                |process: &ProcessId| process.started >= since || process.started < settled_before;
            if let Some(process) = process.filter(is_looked_at) {
                let is_wanted = process.started >= since;
                match Marks::of(process)? {
                    Some(marks) if marks.folder.is_some() => {
                        scan.marked.extend(is_wanted.then_some((process, marks)));
                        continue;
                    }
                    Some(_) => looks += u8::from(process.started < settled_before),
                    None => scan.is_incomplete |= is_wanted && !Marks::are_overdue(process),
                }
            }
            unmarked.insert((pid, entry.ino()), looks);
        }
        self.unmarked = unmarked;
        Ok(scan)
    }
}
