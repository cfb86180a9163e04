//! The processes that a tenant is known to have. `membership.rs` finds them.

use crate::os::processes::ProcessId;

/// How a process has come to be counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tie {
    /// The process names the tenant's folder, as anyone can.
    Named,
    /// The process was admitted, has used a card in the tenant, or descends from one of the tenant's own.
    Certain,
}

pub struct Members {
    owner: u32,
    /// The processes, in the order in which they were found.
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

    /// The process that was found last. While it runs, the tenant has not ended.
    pub fn latest(&self) -> Option<ProcessId> {
        self.all().next_back()
    }

    /// The running processes that end with the tenant. One that only names the folder counts only if the tenant's
    /// owner could signal it.
    pub fn own(&self) -> impl Iterator<Item = ProcessId> {
        let is_own = |(process, tie): &&(ProcessId, Tie)| match tie {
            Tie::Named => process.answers_to(self.owner),
            Tie::Certain => !process.has_ended(),
        };
        self.known.iter().filter(is_own).map(|(process, _)| *process)
    }

    /// Forgets the latest processes until one still runs. Returns whether any does.
    pub fn any_runs(&mut self) -> bool {
        while self.latest().is_some_and(|process| process.has_ended()) {
            self.known.pop();
        }
        !self.known.is_empty()
    }
}
