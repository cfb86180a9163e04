//! Keeps other daemons off the cards of one that has been stopped. Its leases end with it, but its tenants go on.
//!
//! Each daemon has a file that all users can read. It names the cards in use, and the processes that they are for.

use crate::os::processes::ProcessId;
use crate::state::files::{read_stored, set_mode, store_for_this_boot};
use crate::state::{shim::hash, storage::Storage, writer::Writer};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, mem};

const FOLDER: &str = "/tmp/gpuslice-cards";
/// So that no cleaner takes the file for old.
const RENEWAL: Duration = Duration::from_secs(3600);
const LARGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// It holds while one of these runs.
    pub processes: Vec<ProcessId>,
    /// It also holds without them, for a slice that `create` has made.
    pub lasts: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    /// By UUID.
    cards: BTreeMap<String, Claim>,
}

pub struct Claims {
    /// The files for this machine's cards start with it.
    prefix: String,
    own_file: PathBuf,
    own: Stored,
    written_at: Option<Instant>,
    writer: Writer,
}

fn store(path: &Path, stored: &Stored) {
    if stored.cards.is_empty() {
        let _ = fs::remove_file(path);
        return;
    }
    if fs::create_dir(FOLDER).is_ok() {
        let _ = set_mode(FOLDER.as_ref(), 0o1777);
    }
    // Where `/tmp` is closed or full, only the leases protect the cards.
    let _ = store_for_this_boot(path, stored, 0o644);
}

impl Claims {
    pub fn new(scope: &str, boot_id: String, storage: &Storage) -> Self {
        let prefix = hash(&[scope.as_bytes()]);
        let home = hash(&[storage.state.path().as_os_str().as_encoded_bytes()]);
        let own_file = Path::new(FOLDER).join(format!("{prefix}-{home}.json"));
        Self {
            prefix,
            own_file,
            own: Stored { boot_id, cards: BTreeMap::new() },
            written_at: None,
            writer: storage.writer.clone(),
        }
    }

    pub fn set(&mut self, cards: BTreeMap<String, Claim>) {
        let is_old = self.written_at.is_none_or(|at| at.elapsed() > RENEWAL);
        if mem::replace(&mut self.own.cards, cards) != self.own.cards || is_old {
            self.written_at = Some(Instant::now());
            let stored = self.own.clone();
            self.writer.change(self.own_file.clone(), move |path| {
                store(path, &stored);
                Ok(())
            });
        }
    }

    /// The cards that other daemons' tenants still have, by UUID, each with that daemon's user.
    pub fn of_others(&self) -> BTreeMap<String, u32> {
        let mut claimed = BTreeMap::new();
        for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
            let path = entry.path();
            if path == self.own_file || !entry.file_name().to_string_lossy().starts_with(&self.prefix) {
                continue;
            }
            let file = entry.metadata().ok().filter(|file| file.is_file() && file.len() <= LARGEST_FILE);
            let Some(file) = file else { continue };
            let stored = read_stored::<Stored>(&path).ok().flatten();
            let Some(stored) = stored.filter(|stored| stored.boot_id == self.own.boot_id) else { continue };
            for (uuid, Claim { processes, lasts }) in stored.cards {
                if lasts || processes.iter().any(|process| !process.has_ended()) {
                    claimed.insert(uuid, file.uid());
                }
            }
        }
        claimed
    }
}
