//! Programs on a card that belong to no tenant.

use crate::api::Outsider;
use crate::cards::CardProcess;
use crate::home::write_atomically;
use crate::remarks::name_outsiders;
use crate::tenant::Tenant;
use gpuslice_abi::OUTSIDERS_FILE;
use nix::unistd::User;
use procfs::process::Process;

/// The largest first. Only the command's name is given: its arguments may hold secrets.
pub fn describe<'a>(processes: impl Iterator<Item = &'a CardProcess>) -> Vec<Outsider> {
    let describe = |&CardProcess { pid, memory }: &CardProcess| {
        let status = Process::new(pid).ok()?.status().ok()?;
        let user = User::from_uid(status.ruid.into())
            .ok()
            .flatten()
            .map_or(status.ruid.to_string(), |user| user.name);
        Some(Outsider { pid, user, command: status.name, memory_bytes: memory.0 })
    };
    let mut outsiders: Vec<_> = processes.filter_map(describe).collect();
    outsiders.sort_by_key(|outsider| std::cmp::Reverse(outsider.memory_bytes));
    outsiders
}

impl Tenant {
    /// The shim adds the line to a refusal.
    pub fn tell_of_outsiders(&mut self, outsiders: &[Outsider]) {
        let line = (!outsiders.is_empty()).then(|| name_outsiders(outsiders));
        if self.told_of_outsiders.as_ref() != Some(&line) {
            let path = self.folder.path.join(OUTSIDERS_FILE);
            match &line {
                Some(line) => _ = write_atomically(&path, line.as_bytes(), 0o644),
                None => _ = std::fs::remove_file(path),
            }
            self.told_of_outsiders = Some(line);
        }
    }
}
