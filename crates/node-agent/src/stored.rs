//! What the next agent needs before the API server has answered.

use crate::bookings::Placements;
use anyhow::Result;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_daemon::{read_stored, write_atomically};
use gpuslice_kubernetes::Pool;
use serde::{Deserialize, Serialize};
use std::path::Path;

pub const FILE: &str = "pods.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    version: u32,
    pub pods: Placements,
    pub pool: Pool,
}

impl Stored {
    pub fn new(pods: Placements, pool: Pool) -> Self {
        Self { version: FORMAT_VERSION, pods, pool }
    }

    /// Without the file, the pods' annotations suggest the same cards again.
    pub fn load(home: &Path) -> Result<Self> {
        Ok(read_stored(&home.join(FILE))?.unwrap_or_default())
    }

    pub fn save(&self, home: &Path) -> Result<()> {
        Ok(write_atomically(&home.join(FILE), &serde_json::to_vec(self)?, 0o600)?)
    }
}
