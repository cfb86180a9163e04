//! Who may have a context on a card: its compute mode, and MPS.

use crate::capacity::Client;
use std::path::PathBuf;
use std::str::FromStr;

pub const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
pub const MPS_SERVER: &str = "nvidia-cuda-mps-server";

/// The numbers are NVML's.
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
    /// The control daemon's `terminate_client` has ended this client.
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
