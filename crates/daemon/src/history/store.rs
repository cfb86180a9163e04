//! Writes `history.db`, on a thread of its own, so that a slow or full disk holds up no tenant.
//!
//! `slices` has one row for each slice. `spans` has the same sums by user and card, once by the minute, once
//! by the hour and once by the day, so that a report over a year reads few rows.

use crate::state::files::set_mode;
use gpuslice_abi::FORMAT_VERSION;
use rusqlite::{Connection, ErrorCode, params};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use tokio::sync::oneshot;

pub const FILE: &str = "history.db";
pub const MINUTE: i64 = 60;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;
pub const MINUTES_KEPT: i64 = 2 * DAY;
/// For hours and for slices. Days are kept for ever.
pub const DETAIL_KEPT: i64 = 400 * DAY;
/// While the disk is full, this many slices' use waits in memory.
const MOST_UNWRITTEN: usize = 100_000;
pub const LOCK_PATIENCE: Duration = Duration::from_secs(5);

const SCHEMA: &str = "
    CREATE TABLE slices (
        id TEXT PRIMARY KEY, tenant TEXT, uid INTEGER, user TEXT, card INTEGER, command TEXT,
        started INTEGER, last_seen INTEGER, quota_bytes INTEGER, peak_bytes INTEGER,
        booked_card_seconds REAL, used_card_seconds REAL, booked_byte_seconds REAL, used_byte_seconds REAL);
    CREATE INDEX slices_by_time ON slices (last_seen);
    CREATE INDEX slices_by_user ON slices (user, last_seen);
    CREATE TABLE spans (
        width INTEGER, start INTEGER, uid INTEGER, user TEXT, card INTEGER, peak_bytes INTEGER,
        booked_card_seconds REAL, used_card_seconds REAL, booked_byte_seconds REAL, used_byte_seconds REAL,
        weighted_seconds REAL, PRIMARY KEY (width, start, uid, card)) WITHOUT ROWID;";

const ADD_SUMS: &str = "peak_bytes = max(peak_bytes, excluded.peak_bytes),
    booked_card_seconds = booked_card_seconds + excluded.booked_card_seconds,
    used_card_seconds = used_card_seconds + excluded.used_card_seconds,
    booked_byte_seconds = booked_byte_seconds + excluded.booked_byte_seconds,
    used_byte_seconds = used_byte_seconds + excluded.used_byte_seconds";

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Sums {
    pub booked_card_seconds: f64,
    pub used_card_seconds: f64,
    pub booked_byte_seconds: f64,
    pub used_byte_seconds: f64,
    /// What counts for a user's place in the queue.
    pub weighted_seconds: f64,
    pub peak_bytes: u64,
}

impl Sums {
    pub fn add(&mut self, more: Self) {
        self.booked_card_seconds += more.booked_card_seconds;
        self.used_card_seconds += more.used_card_seconds;
        self.booked_byte_seconds += more.booked_byte_seconds;
        self.used_byte_seconds += more.used_byte_seconds;
        self.weighted_seconds += more.weighted_seconds;
        self.peak_bytes = self.peak_bytes.max(more.peak_bytes);
    }
}

/// One slice's use since its last entry. Times are in seconds since 1970.
#[derive(Debug, Clone)]
pub struct Entry {
    pub tenant: String,
    pub uid: u32,
    pub user: String,
    pub card: u32,
    pub command: String,
    pub started: i64,
    pub last_seen: i64,
    pub quota_bytes: u64,
    pub sums: Sums,
}

/// By the slice's id.
#[derive(Default)]
pub struct Batch(BTreeMap<String, Entry>);

impl Batch {
    pub fn add(&mut self, id: String, mut entry: Entry) {
        self.0.remove(&id).inspect(|earlier| entry.sums.add(earlier.sums));
        if self.0.len() < MOST_UNWRITTEN {
            self.0.insert(id, entry);
        }
    }
}

fn write(path: &Path, Batch(entries): &Batch) -> rusqlite::Result<()> {
    let Some(now) = entries.values().map(|entry| entry.last_seen).max() else { return Ok(()) };
    let mut database = Connection::open(path)?;
    database.busy_timeout(LOCK_PATIENCE)?;
    let change = database.transaction()?;
    match change.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => {
            let _ = set_mode(path, 0o644);
            change.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {FORMAT_VERSION};"))?
        }
        FORMAT_VERSION => {}
        _ => return Err(rusqlite::Error::InvalidColumnName("it is from a newer gpuslice".into())),
    }
    let mut of_slice = change.prepare(&format!(
        "INSERT INTO slices VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
         ON CONFLICT DO UPDATE SET last_seen = excluded.last_seen, quota_bytes = excluded.quota_bytes, {ADD_SUMS}"
    ))?;
    let mut of_span = change.prepare(&format!(
        "INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
         ON CONFLICT DO UPDATE SET weighted_seconds = weighted_seconds + excluded.weighted_seconds, {ADD_SUMS}"
    ))?;
    for (id, Entry { tenant, uid, user, card, command, started, last_seen, quota_bytes, sums }) in entries {
        let [quota, peak] = [*quota_bytes, sums.peak_bytes].map(|bytes| bytes as i64);
        let [a, b, c, d] = [
            sums.booked_card_seconds,
            sums.used_card_seconds,
            sums.booked_byte_seconds,
            sums.used_byte_seconds,
        ];
        of_slice.execute(params![
            id, tenant, uid, user, card, command, started, last_seen, quota, peak, a, b, c, d
        ])?;
        for width in [MINUTE, HOUR, DAY] {
            of_span.execute(params![
                width,
                last_seen / width * width,
                uid,
                user,
                card,
                peak,
                a,
                b,
                c,
                d,
                sums.weighted_seconds
            ])?;
        }
    }
    drop((of_slice, of_span));
    for (width, kept) in [(MINUTE, MINUTES_KEPT), (HOUR, DETAIL_KEPT)] {
        change.execute("DELETE FROM spans WHERE width = ? AND start < ?", [width, now - kept])?;
    }
    change.execute("DELETE FROM slices WHERE last_seen < ?", [now - DETAIL_KEPT])?;
    change.commit()
}

pub struct Store(mpsc::Sender<(Batch, oneshot::Sender<()>)>);

impl Store {
    pub fn start(path: PathBuf) -> std::io::Result<Self> {
        let (sender, batches) = mpsc::channel::<(Batch, oneshot::Sender<()>)>();
        let run = move || {
            let (mut unwritten, mut is_failing) = (Batch::default(), false);
            for (batch, done) in batches {
                batch.0.into_iter().for_each(|(id, entry)| unwritten.add(id, entry));
                match write(&path, &unwritten) {
                    Ok(()) => (unwritten, is_failing) = (Batch::default(), false),
                    Err(cause)
                        if matches!(
                            cause.sqlite_error_code(),
                            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)
                        ) =>
                    {
                        let aside = path.with_extension(format!("damaged-{}", crate::os::sync::wall_clock()));
                        tracing::warn!("{path:?} is damaged, and is moved to {aside:?}: {cause}");
                        let _ = std::fs::rename(&path, aside);
                    }
                    Err(cause) if !std::mem::replace(&mut is_failing, true) => {
                        tracing::warn!("cannot write {path:?}: {cause}")
                    }
                    Err(_) => {}
                }
                let _ = done.send(());
            }
        };
        std::thread::Builder::new().name("history".into()).spawn(run).map(|_| Self(sender))
    }

    /// The answer comes once the batch is written, or is kept to be tried again.
    pub fn write(&self, batch: Batch) -> oneshot::Receiver<()> {
        let (done, answer) = oneshot::channel();
        let _ = self.0.send((batch, done));
        answer
    }
}
