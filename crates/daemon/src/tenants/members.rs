//! The processes that a tenant is known to have. `membership.rs` finds them.

use crate::os::processes::ProcessId;

/// How a process has come to be counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tie {
    /// It names the tenant's folder, as anyone can.
    Claimed,
    /// It was admitted, has used a card in the tenant, or descends from one of the tenant's own.
    Certain,
}

pub struct Members {
    owner: u32,
    /// In the order in which they were found.
    known: Vec<(ProcessId, Tie)>,
}

impl Members {
    pub fn of_user(owner: u32) -> Self {
        Self { owner, known: Vec::new() }
    }

    pub fn add(&mut self, process: ProcessId, tie: Tie) {
        match self.known.iter_mut().find(|(known, _)| *known == process) {
            Some((_, earlier)) => *earlier = tie.max(*earlier),
            None => self.known.push((process, tie)),
        }
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = ProcessId> {
        self.known.iter().map(|(process, _)| *process)
    }

    pub fn contains(&self, process: ProcessId) -> bool {
        self.all().any(|known| known == process)
    }

    /// While it runs, the tenant does.
    pub fn latest(&self) -> Option<ProcessId> {
        self.all().next_back()
    }

    /// The running ones that end with the tenant. A mere claim counts only from its owner's processes.
    pub fn own(&self) -> impl Iterator<Item = ProcessId> {
        let is_own = |(process, tie): &&(ProcessId, Tie)| match tie {
            Tie::Claimed => process.answers_to(self.owner),
            Tie::Certain => !process.has_ended(),
        };
        self.known.iter().filter(is_own).map(|(process, _)| *process)
    }

    /// Forgets the latest ones until one runs. Returns whether one does.
    pub fn any_runs(&mut self) -> bool {
        while self.known.pop_if(|(process, _)| process.has_ended()).is_some() {}
        !self.known.is_empty()
    }
}
