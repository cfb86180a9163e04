//! Finds the processes of tenants among all.

use super::marks::Marks;
use super::processes::ProcessId;
use std::collections::HashMap;
use std::io;
use std::os::unix::fs::DirEntryExt;

/// A process in the middle of `exec` shows no environment, so one look is not enough to pass it over for good.
const LOOKS_NEEDED: u8 = 2;

#[derive(Default)]
pub struct Scan {
    /// The processes that name a tenant's folder.
    pub marked: Vec<(ProcessId, Marks)>,
    /// A process that may be a tenant's is slow to be read.
    pub is_incomplete: bool,
}

/// A server may have thousands of processes, so the scanner remembers those that are no tenant's.
#[derive(Default)]
pub struct Scanner {
    /// How often each process was found unmarked.
    /// The key is its pid and the inode of its folder in `/proc`, which tells a reused pid apart.
    unmarked: HashMap<(i32, u64), u8>,
    /// These processes have asked to enter a tenant, and may `exec` into it at any time.
    expected: Vec<ProcessId>,
}

impl Scanner {
    pub fn expect(&mut self, process: ProcessId) {
        self.expected.retain(ProcessId::may_be_running);
        self.expected.push(process);
    }

    /// Finds the marked processes that started no earlier than `since`, in clock ticks since the boot.
    pub fn scan(&mut self, since: u64, is_passed_over: impl Fn(i32) -> bool) -> io::Result<Scan> {
        let mut scan = Scan::default();
        let mut unmarked = HashMap::new();
        let seconds_since_boot = nix::time::ClockId::CLOCK_BOOTTIME.now()?.tv_sec() as u64;
        // A process that is younger than this may be about to `exec` into a tenant.
        let settled_before = seconds_since_boot.saturating_sub(1) * procfs::ticks_per_second();
        for entry in std::fs::read_dir("/proc")? {
            let entry = entry?;
            let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(pid) = pid.filter(|&pid| !is_passed_over(pid)) else { continue };
            let mut looks = self.unmarked.get(&(pid, entry.ino())).copied().unwrap_or(0);
            if self.expected.iter().any(|process| process.pid == pid) {
                looks = 0;
            }
            let process = if looks < LOOKS_NEEDED { ProcessId::find(pid)? } else { None };
            if let Some(process) = process {
                let is_wanted = process.started >= since;
                let is_settled = process.started < settled_before;
                // A settled process is looked at even if it is not wanted, so that it can be passed over from then on.
                if is_wanted || is_settled {
                    match Marks::of(process)? {
                        Some(marks) if marks.folder.is_some() => {
                            if is_wanted {
                                scan.marked.push((process, marks));
                            }
                            continue;
                        }
                        Some(_) if is_settled => looks += 1,
                        None if is_wanted && !Marks::are_overdue(process) => scan.is_incomplete = true,
                        Some(_) | None => {}
                    }
                }
            }
            unmarked.insert((pid, entry.ino()), looks);
        }
        self.unmarked = unmarked;
        Ok(scan)
    }
}
