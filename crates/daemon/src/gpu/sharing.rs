//! How the driver lets processes share a card: its compute mode, and MPS. No I/O.

use super::cards::CardProcess;
use gpuslice_allocation::{Access, Bytes};
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use std::fmt;

/// Room for an MPS server's own memory on a card. Users report about half as much.
pub const MPS_SERVER_ROOM: Bytes = Bytes::mib(64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Default,
    Exclusive,
    Prohibited,
}

impl From<ComputeMode> for Mode {
    fn from(mode: ComputeMode) -> Self {
        match mode {
            ComputeMode::Default => Self::Default,
            ComputeMode::Prohibited => Self::Prohibited,
            _ => Self::Exclusive,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The servers and clients of MPS that one survey has shown on a card.
#[derive(Clone, Default)]
pub struct Mps {
    pub servers: Vec<CardProcess>,
    pub clients: Vec<i32>,
}

impl Mps {
    pub fn runs(&self) -> bool {
        !self.servers.is_empty() || !self.clients.is_empty()
    }

    /// Tells whether these processes all run side by side.
    /// Otherwise the driver divides the time, and shares need turns.
    pub fn runs_all(&self, mut pids: impl Iterator<Item = i32>) -> bool {
        self.runs() && self.servers.len() <= 1 && pids.all(|pid| self.clients.contains(&pid))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sharing {
    pub mode: Mode,
    /// The last answer of `Mps::runs_all`, or None where no MPS runs.
    pub mps_runs_all: Option<bool>,
}

impl Sharing {
    pub fn access(self, has_own_mps: bool) -> Access {
        match self.mode {
            Mode::Prohibited => Access::Prohibited,
            _ if has_own_mps => Access::Parallel,
            Mode::Exclusive if self.mps_runs_all.is_none() => Access::Exclusive,
            Mode::Exclusive => Access::ThroughMps,
            Mode::Default => Access::Shared,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_end_only_where_one_server_has_every_process() {
        let server = |pid| CardProcess { pid, memory: Bytes(0) };
        let mps = Mps { servers: vec![server(1)], clients: vec![10, 11] };
        assert!(mps.runs_all([10, 11].into_iter()) && !mps.runs_all([10, 12].into_iter()));
        assert!(!Mps { servers: vec![server(1), server(2)], ..mps }.runs_all([10, 11].into_iter()));
        assert!(!Mps::default().runs_all([].into_iter()));
    }
}
