//! Finds the processes of tenants among all.

use super::processes::ProcessId;
use std::collections::HashMap;
use std::os::unix::fs::DirEntryExt;
use std::{io, path::PathBuf};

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

    /// Every process that started no earlier than `since` and belongs to a tenant, with the folder that it names.
    pub fn marked_since(
        &mut self,
        since: u64,
        is_passed_over: impl Fn(i32) -> bool,
    ) -> io::Result<Vec<(ProcessId, PathBuf)>> {
        let (mut marked, mut unmarked) = (Vec::new(), HashMap::new());
        // A new process may be about to `exec` into a tenant.
        let settled_before = (nix::time::ClockId::CLOCK_BOOTTIME.now()?.tv_sec() as u64).saturating_sub(1)
            * procfs::ticks_per_second();
        for entry in std::fs::read_dir("/proc")? {
            let entry = entry?;
            let Some(pid) = entry
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok())
                .filter(|&pid| !is_passed_over(pid))
            else {
                continue;
            };
            let mut looks = self.unmarked.get(&(pid, entry.ino())).copied().unwrap_or(0);
            if self.expected.iter().any(|process| process.pid == pid) {
                looks = 0;
            }
            // Twice, because a process in the middle of `exec` shows no environment.
            if let Some(id) = if looks < 2 { ProcessId::find(pid)? } else { None } {
                let is_looked_at = id.started >= since || id.started < settled_before;
                match is_looked_at.then(|| id.marks()).transpose()?.and_then(|marks| marks.folder) {
                    Some(folder) => {
                        marked.extend((id.started >= since).then_some((id, folder)));
                        continue;
                    }
                    None => looks += u8::from(id.started < settled_before),
                }
            }
            unmarked.insert((pid, entry.ino()), looks);
        }
        self.unmarked = unmarked;
        Ok(marked)
    }
}
