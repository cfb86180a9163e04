//! Who may have a context on a card: its compute mode, and MPS.

use crate::{Client, SimulatedCard};
use std::path::PathBuf;
use std::str::FromStr;

pub const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
pub const MPS_SERVER: &str = "nvidia-cuda-mps-server";

/// With NVML's numbers.
#[repr(u8)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ComputeMode {
    #[default]
    Default = 0,
    Prohibited = 2,
    Exclusive = 3,
}

impl FromStr for ComputeMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "default" => Ok(Self::Default),
            "prohibited" => Ok(Self::Prohibited),
            "exclusive" => Ok(Self::Exclusive),
            _ => Err("give default, exclusive or prohibited"),
        }
    }
}

/// Where NVML lists the clients of MPS. NVIDIA's manual and its users' reports disagree.
#[repr(u8)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MpsListing {
    /// Reported of driver 615.
    #[default]
    BothLists,
    MpsListAlone,
    /// As the manual says: the list of compute processes also gives the server all its clients' memory.
    CreditedToServer,
}

/// A process's tie to MPS. All-zero bytes are none.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MpsTie {
    pub(crate) is_client: bool,
    pub(crate) server: Client,
    /// By `terminate_client`.
    pub is_terminated: bool,
}

impl MpsTie {
    pub fn server(&self) -> Option<Client> {
        self.is_client.then_some(self.server)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoContext {
    ComputeMode,
    MpsFault,
}

/// Documented: the socket by which clients find MPS.
pub fn mps_socket() -> PathBuf {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
    PathBuf::from(folder).join("control")
}

impl SimulatedCard {
    /// Documented: to an exclusive card, all clients of an MPS server count as that server. After a fault,
    /// newcomers are refused until all clients have left.
    pub fn open_context(&mut self, client: Client, server: Option<Client>) -> Result<(), NoContext> {
        let present = || self.memory.iter().enumerate().filter(|(_, process)| process.contexts > 0);
        let owner = server.unwrap_or(client);
        let has_others = present().any(|(other, process)| process.mps.server().unwrap_or(other) != owner);
        let has_clients = present().any(|(_, process)| process.mps.is_client);
        match self.compute_mode {
            ComputeMode::Prohibited => return Err(NoContext::ComputeMode),
            ComputeMode::Exclusive if has_others => return Err(NoContext::ComputeMode),
            _ => {}
        }
        self.has_mps_fault &= has_clients;
        if self.has_mps_fault && server.is_some() {
            return Err(NoContext::MpsFault);
        }
        let own = &mut self.memory[client];
        own.contexts += 1;
        own.mps = MpsTie { is_client: server.is_some(), server: owner, ..own.mps };
        Ok(())
    }

    /// For a process that has ended. Documented: a client with work outstanding can harm the others. Assumed: it does.
    pub(crate) fn abandon_work(&mut self, client: Client) {
        self.has_mps_fault |= self.memory[client].mps.is_client && self.timeline.backlog(client) > 0;
        self.timeline.abandon(client);
    }

    /// Returns whether it was that server's client here.
    pub fn terminate_client(&mut self, server: Client, client: Client) -> bool {
        let is_its_client = self.memory[client].mps.server() == Some(server);
        if is_its_client {
            self.memory[client].mps.is_terminated = true;
            self.timeline.abandon(client);
        }
        is_its_client
    }
}
