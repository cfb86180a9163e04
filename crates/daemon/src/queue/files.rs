//! Each waiting job has a file for the next daemon, and a FIFO on which its process sleeps.
//!
//! So a waiting job holds no connection, and costs the daemon no descriptor.

use crate::books::queue::Waiter;
use crate::error::{Error, OnPath};
use crate::state::files::{read_stored, remove_leftover, set_mode};
use crate::state::storage::{QUEUE, Storage};
use nix::{libc, sys::stat::Mode, unistd::mkfifo};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub struct QueueFiles(pub Storage);

/// Removes a waiting job's files, and wakes its process. The byte is written after the FIFO's name has gone, so the
/// process either reads it or cannot open the FIFO.
fn wake(fifo: &Path) {
    let opened = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(fifo);
    remove_leftover(&fifo.with_extension("json"));
    remove_leftover(fifo);
    // A job that started at once has no FIFO.
    if let Ok(mut opened) = opened {
        // The write fails only if the FIFO is full, and then the process has something to read already.
        let _ = opened.write(b"!");
    }
}

impl QueueFiles {
    /// Returns the waiting jobs, the oldest first.
    /// A job that sleeps in another folder is moved, and woken to ask for its new FIFO.
    pub fn load(&self, boot_id: &str) -> Result<Vec<Waiter>, Error> {
        let mut found = Vec::<Waiter>::new();
        for folder in self.0.subfolders(QUEUE)? {
            let paths = fs::read_dir(&folder).on("list", &folder)?.flatten().map(|entry| entry.path());
            for path in Vec::from_iter(paths.filter(|path| path.extension().is_some())) {
                let fifo = path.with_extension("");
                let waiter = read_stored::<Waiter>(&path)?.filter(|waiter| waiter.record.boot_id == boot_id);
                let new_fifo = match &waiter {
                    // A job that cannot be stored is woken too, and so asks again.
                    Some(waiter) => self.store(waiter).ok(),
                    None => None,
                };
                if new_fifo.as_ref() != Some(&fifo) {
                    wake(&fifo);
                }
                if let Some(waiter) = waiter {
                    found.push(waiter);
                }
            }
        }
        found.sort_by_key(|waiter| (waiter.candidate.queued_at, waiter.record.first_process.pid));
        found.dedup_by(|one, other| one.id == other.id);
        Ok(found)
    }

    fn fifo(&self, id: &str) -> PathBuf {
        self.0.runtime.path().join(QUEUE).join(id)
    }

    /// Returns the job's FIFO. A power cut ends the job too, so nothing is synced.
    pub fn store(&self, waiter: &Waiter) -> Result<PathBuf, Error> {
        let fifo = self.fifo(&waiter.id);
        if !fifo.exists() {
            self.0.runtime.subfolder(QUEUE)?;
            self.store_change(waiter)?;
            mkfifo(&fifo, Mode::empty()).on("create", &fifo)?;
            set_mode(&fifo, 0o666)?;
        }
        Ok(fifo)
    }

    pub fn store_change(&self, waiter: &Waiter) -> Result<(), Error> {
        let file = self.fifo(&waiter.id).with_extension("json");
        fs::write(&file, serde_json::to_vec(waiter).on("write", &file)?).on("write", &file)
    }

    /// Wakes the job's process, which then asks the daemon again.
    pub fn wake(&self, id: &str) {
        wake(&self.fifo(id));
    }
}
