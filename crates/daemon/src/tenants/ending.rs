//! The note in a tenant's folder that it has been sent SIGTERM, so that the next daemon goes on to SIGKILL.

use crate::os::processes::ProcessId;
use crate::state::files::{read_stored, store_for_this_boot};
use serde::{Deserialize, Serialize};
use std::{fs, path::Path};

const FILE: &str = "ending";

#[derive(Serialize, Deserialize)]
pub struct EndingNote {
    /// When SIGTERM was sent, by the steady clock.
    pub began: u64,
    /// The processes are listed, since some may bear no mark of the tenant, and lose their ancestors at SIGTERM.
    pub processes: Vec<ProcessId>,
}

impl EndingNote {
    pub fn store(&self, folder: &Path) {
        // On a full disk the ending must go on, although a later daemon would not know of it.
        let _ = store_for_this_boot(&folder.join(FILE), self, 0o600);
    }

    pub fn load(folder: &Path) -> Option<Self> {
        read_stored(&folder.join(FILE)).ok()?
    }

    pub fn clear(folder: &Path) {
        // Most tenants have no note.
        let _ = fs::remove_file(folder.join(FILE));
    }
}
