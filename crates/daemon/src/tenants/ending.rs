//! The note in a tenant's folder that it has been sent SIGTERM, so that the next daemon goes on to SIGKILL.

use crate::os::processes::ProcessId;
use crate::state::files::{read_stored, store_for_this_boot};
use serde::{Deserialize, Serialize};
use std::{fs, path::Path};

const FILE: &str = "ending";

#[derive(Serialize, Deserialize)]
pub struct EndingNote {
    /// By the steady clock.
    pub began: u64,
    /// Some may bear no mark of the tenant, and lose their ancestors at SIGTERM.
    pub processes: Vec<ProcessId>,
}

impl EndingNote {
    /// On a full disk the ending lasts as long as this daemon does.
    pub fn store(&self, folder: &Path) {
        let _ = store_for_this_boot(&folder.join(FILE), self, 0o600);
    }

    pub fn load(folder: &Path) -> Option<Self> {
        read_stored(&folder.join(FILE)).ok()?
    }

    pub fn clear(folder: &Path) {
        let _ = fs::remove_file(folder.join(FILE));
    }
}
