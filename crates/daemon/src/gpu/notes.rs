//! Keeps other daemons off the cards of one that has been stopped. Its leases end with it, but its tenants go on.
//!
//! Each daemon leaves a note that all users can read. It names the cards in use, and the processes that they are for.

use crate::os::processes::ProcessId;
use crate::state::files::{remove_leftover, set_mode, store_for_this_boot};
use crate::state::{shim::hash, writer::Writer};
use gpuslice_admin::Home;
use nix::{libc, unistd::geteuid};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const FOLDER: &str = "/tmp/gpuslice-cards";
/// The note is written again this often, since a cleaner of `/tmp` may have removed it.
const RENEWAL: Duration = Duration::from_secs(5);
const LARGEST_FILE: u64 = 1 << 20;

/// The reasons why a card is in use.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CardUse {
    /// The card is in use for as long as one of these processes runs.
    pub processes: Vec<ProcessId>,
    /// The card has a slice that `create` has made, and so is in use even without processes.
    pub lasts: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Note {
    boot_id: String,
    /// The key is the card's UUID.
    cards: BTreeMap<String, CardUse>,
}

pub struct CardNotes {
    /// The names of all notes about this machine's cards start with this prefix.
    prefix: String,
    own_file: PathBuf,
    own: Note,
    written_at: Option<Instant>,
    writer: Writer,
}

fn store(path: &Path, note: &Note) {
    if note.cards.is_empty() {
        remove_leftover(path);
        return;
    }
    // Where `/tmp` is closed or full, any of these steps can fail. Only the leases then protect the cards.
    if fs::create_dir(FOLDER).is_ok() {
        let _ = set_mode(FOLDER.as_ref(), 0o1777);
    }
    let _ = store_for_this_boot(path, note, 0o644);
}

/// Returns the note and its owner's uid. Any user may have put anything at that path.
fn read(path: &Path) -> Option<(Note, u32)> {
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let owner = file.metadata().ok().filter(fs::Metadata::is_file)?.uid();
    let note = serde_json::from_reader(BufReader::new(file.take(LARGEST_FILE))).ok()?;
    Some((note, owner))
}

impl CardUse {
    /// Tells whether the use in `owner`'s note keeps `reader`'s daemon off the card.
    /// A user's idle slice does not stop root.
    fn goes_on(&self, owner: u32, reader: u32) -> bool {
        let has_say = owner == 0 || reader != 0;
        (self.lasts && has_say) || self.processes.iter().any(|process| process.answers_to(owner))
    }
}

impl CardNotes {
    pub fn start(scope: &str, boot_id: String, home: &Home) -> io::Result<Self> {
        let prefix = hash(&[scope.as_bytes()]);
        let name = hash(&[home.path().as_os_str().as_encoded_bytes()]);
        Ok(Self {
            own_file: Path::new(FOLDER).join(format!("{prefix}-{name}.json")),
            prefix,
            own: Note { boot_id, cards: BTreeMap::new() },
            written_at: None,
            // The notes have a writer of their own, since the state folder's may hang.
            writer: Writer::start()?,
        })
    }

    pub fn set(&mut self, cards: BTreeMap<String, CardUse>) {
        if cards == self.own.cards && self.written_at.is_some_and(|at| at.elapsed() < RENEWAL) {
            return;
        }
        self.own.cards = cards;
        self.written_at = Some(Instant::now());
        let note = self.own.clone();
        self.writer.change(self.own_file.clone(), move |path| {
            store(path, &note);
            Ok(())
        });
    }

    /// The cards that other daemons' tenants still have, by UUID, each with that daemon's user.
    pub fn of_others(&self) -> BTreeMap<String, u32> {
        let entries = fs::read_dir(FOLDER).into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&self.prefix));
        let others = files.map(|entry| entry.path()).filter(|path| *path != self.own_file);
        let mut taken = BTreeMap::new();
        for (note, owner) in others.filter_map(|path| read(&path)) {
            for (uuid, used) in note.cards {
                if note.boot_id == self.own.boot_id && used.goes_on(owner, geteuid().as_raw()) {
                    taken.insert(uuid, owner);
                }
            }
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::CardUse;

    #[test]
    fn an_idle_slice_of_a_stopped_daemon_keeps_out_users_and_not_root() {
        let idle = CardUse { processes: Vec::new(), lasts: true };
        let cases = [(1000, 1001), (0, 1001), (0, 0), (1000, 0)];
        assert_eq!(cases.map(|(owner, reader)| idle.goes_on(owner, reader)), [true, true, true, false]);
    }
}
