//! Writes `history.db`, on a thread of its own, so that a slow or full disk holds up no tenant.
//!
//! `slices` has one row for each slice. `spans` has the same sums by user and card, once by the minute, once
//! by the hour and once by the day, so that a report over a year reads few rows.
//!
//! Changes go through SQLite's write-ahead log, with which no reader holds up the writer.

use super::spans::{DAY, HOUR, MINUTE};
use super::workloads;
use crate::state::files::{remove_leftover, set_mode};
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, config::DbConfig, params};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use tokio::sync::oneshot;

pub const FILE: &str = "history.db";
pub const MINUTES_KEPT: i64 = 2 * DAY;
/// The rows of hours and of slices are kept this long. Those of days are kept for ever.
pub const DETAIL_KEPT: i64 = 400 * DAY;
/// While the disk is full, this many slices' use waits in memory.
const MOST_UNWRITTEN: usize = 100_000;
/// Each jump of the wall clock can add a day with use, and must not push out a real one.
const SPARE_DAYS: i64 = 7;
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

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

/// Slices from before version 2 have no `weighted_seconds`.
const TO_VERSION_2: &str = "
    ALTER TABLE slices ADD weighted_seconds REAL;
    ALTER TABLE slices ADD waited_seconds REAL DEFAULT 0;
    ALTER TABLE spans ADD waited_seconds REAL DEFAULT 0;
    CREATE TABLE cards (card INTEGER PRIMARY KEY);
    INSERT INTO cards SELECT DISTINCT card FROM spans WHERE width = 86400;";
pub const VERSION: u32 = 3;

const ADD_SUMS: &str = "peak_bytes = max(peak_bytes, excluded.peak_bytes),
    booked_card_seconds = booked_card_seconds + excluded.booked_card_seconds,
    used_card_seconds = used_card_seconds + excluded.used_card_seconds,
    booked_byte_seconds = booked_byte_seconds + excluded.booked_byte_seconds,
    used_byte_seconds = used_byte_seconds + excluded.used_byte_seconds,
    weighted_seconds = weighted_seconds + excluded.weighted_seconds,
    waited_seconds = waited_seconds + excluded.waited_seconds";

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Sums {
    pub booked_card_seconds: f64,
    pub used_card_seconds: f64,
    pub booked_byte_seconds: f64,
    pub used_byte_seconds: f64,
    /// The time, weighted by the part of a card that was kept from others. It counts for the user's place in the queue.
    pub weighted_seconds: f64,
    /// The time spent waiting in the queue.
    pub waited_seconds: f64,
    pub peak_bytes: u64,
}

impl Sums {
    pub fn add(&mut self, more: Self) {
        self.booked_card_seconds += more.booked_card_seconds;
        self.used_card_seconds += more.used_card_seconds;
        self.booked_byte_seconds += more.booked_byte_seconds;
        self.used_byte_seconds += more.used_byte_seconds;
        self.weighted_seconds += more.weighted_seconds;
        self.waited_seconds += more.waited_seconds;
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

#[derive(Default)]
pub struct Batch {
    /// The key is the slice's id.
    slices: BTreeMap<String, Entry>,
    pub workloads: workloads::Unwritten,
}

impl Batch {
    pub fn add(&mut self, id: String, mut entry: Entry) {
        if let Some(earlier) = self.slices.remove(&id) {
            entry.sums.add(earlier.sums);
        }
        if self.slices.len() < MOST_UNWRITTEN {
            self.slices.insert(id, entry);
        }
    }
}

/// The paths of SQLite's write-ahead log, and of the log's index.
pub fn side_files(path: &Path) -> [PathBuf; 2] {
    ["db-wal", "db-shm"].map(|extension| path.with_extension(extension))
}

pub fn remove_side_files(path: &Path) {
    for file in side_files(path) {
        remove_leftover(&file);
    }
}

/// The connection leaves the side files in place when it is closed, since readers who may not write cannot make them.
pub fn open(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let database = Connection::open_with_flags(path, flags)?;
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    database.busy_timeout(LOCK_PATIENCE)?;
    Ok(database)
}

/// Makes the file if it is missing.
pub(super) fn open_to_write(path: &Path) -> rusqlite::Result<Connection> {
    let mut database = open(path, OpenFlags::default())?;
    let version: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    match version {
        0 => {
            // The side files get the same mode. A failure only keeps other users from reading the history.
            let _ = set_mode(path, 0o644);
        }
        1..=VERSION => {}
        _ => return Err(rusqlite::Error::InvalidColumnName("it is from a newer gpuslice".into())),
    }
    database.pragma_update(None, "journal_mode", "wal")?;
    if version < VERSION {
        let change = database.transaction()?;
        let steps = [SCHEMA, TO_VERSION_2, workloads::SCHEMA];
        for step in &steps[version as usize..] {
            change.execute_batch(step)?;
        }
        change.pragma_update(None, "user_version", VERSION)?;
        change.commit()?;
    }
    Ok(database)
}

/// Adds another history to the one at `path`, unless that has all of it already.
pub fn merge(other: &Path, path: &Path) -> rusqlite::Result<()> {
    // Opening the other history migrates it, so that both have the same columns.
    drop(open_to_write(other)?);
    let mut database = open_to_write(path)?;
    database.execute("ATTACH ? AS other", [other.to_string_lossy()])?;
    let change = database.transaction()?;
    let has_news = "SELECT EXISTS (SELECT 1 FROM other.slices theirs WHERE NOT EXISTS
        (SELECT 1 FROM main.slices ours WHERE ours.id = theirs.id AND ours.last_seen >= theirs.last_seen))
        OR EXISTS (SELECT start, namespace, name, container, model, whole FROM other.workloads
        EXCEPT SELECT start, namespace, name, container, model, whole FROM main.workloads)";
    if change.query_row(has_news, [], |row| row.get(0))? {
        change.execute_batch(&format!(
            "INSERT INTO main.slices SELECT * FROM other.slices WHERE true
             ON CONFLICT DO UPDATE SET last_seen = max(last_seen, excluded.last_seen), {ADD_SUMS};
             INSERT INTO main.spans SELECT * FROM other.spans WHERE true
             ON CONFLICT DO UPDATE SET {ADD_SUMS};
             INSERT INTO main.workloads SELECT * FROM other.workloads WHERE true
             ON CONFLICT DO UPDATE SET {};
             INSERT OR IGNORE INTO main.cards SELECT * FROM other.cards;",
            workloads::ADD_SUMS
        ))?;
    }
    change.commit()
}

/// `cards` is how many the machine has.
fn write(path: &Path, batch: &Batch, cards: u32) -> rusqlite::Result<()> {
    if batch.slices.is_empty() && batch.workloads.is_empty() && !path.exists() {
        return Ok(());
    }
    let mut database = open_to_write(path)?;
    let change = database.transaction()?;
    add(&change, &batch.slices)?;
    batch.workloads.write(&change)?;
    for card in 0..cards {
        change.execute("INSERT OR IGNORE INTO cards VALUES (?)", [card])?;
    }
    if let Some(now) = batch.slices.values().map(|entry| entry.last_seen).max() {
        prune(&change, now)?;
    }
    change.commit()?;
    // The batch is safe now. Emptying the log fails at once beside a reader, and is then left to a later write.
    let _ = database.busy_timeout(Duration::ZERO);
    let _ = database.pragma_update(None, "wal_checkpoint", "truncate");
    Ok(())
}

fn add(change: &Connection, entries: &BTreeMap<String, Entry>) -> rusqlite::Result<()> {
    let mut of_slice = change.prepare(&format!(
        "INSERT INTO slices VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
         ON CONFLICT DO UPDATE SET last_seen = excluded.last_seen, quota_bytes = excluded.quota_bytes, {ADD_SUMS}"
    ))?;
    let mut of_span = change.prepare(&format!(
        "INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
         ON CONFLICT DO UPDATE SET {ADD_SUMS}"
    ))?;
    for (id, Entry { tenant, uid, user, card, command, started, last_seen, quota_bytes, sums }) in entries {
        let quota = *quota_bytes as i64;
        let peak = sums.peak_bytes as i64;
        let sum_columns = params![
            sums.booked_card_seconds,
            sums.used_card_seconds,
            sums.booked_byte_seconds,
            sums.used_byte_seconds,
            sums.weighted_seconds,
            sums.waited_seconds
        ];
        let slice_columns = params![id, tenant, uid, user, card, command, started, last_seen, quota, peak];
        of_slice.execute(&*[slice_columns, sum_columns].concat())?;
        for width in [MINUTE, HOUR, DAY] {
            let start = last_seen / width * width;
            let span_columns = params![width, start, uid, user, card, peak];
            of_span.execute(&*[span_columns, sum_columns].concat())?;
        }
    }
    Ok(())
}

/// Deletes old rows.
/// The wall clock may be wrong, so a row is only as old as the number of days with use that came after it.
fn prune(change: &Connection, now: i64) -> rusqlite::Result<()> {
    let oldest_kept = |kept: i64| -> rusqlite::Result<i64> {
        let sql = "SELECT DISTINCT start FROM spans WHERE width = ? ORDER BY start DESC LIMIT 1 OFFSET ?";
        let day = change.query_row(sql, [DAY, kept / DAY + SPARE_DAYS], |row| row.get(0)).optional()?;
        Ok(day.unwrap_or(0).min(now - kept))
    };
    let oldest_detail = oldest_kept(DETAIL_KEPT)?;
    let oldest_minute = oldest_kept(MINUTES_KEPT)?;
    for (width, oldest) in [(MINUTE, oldest_minute), (HOUR, oldest_detail)] {
        change.execute("DELETE FROM spans WHERE width = ? AND start < ?", [width, oldest])?;
    }
    change.execute("DELETE FROM workloads WHERE start < ?", [oldest_detail])?;
    change.execute("DELETE FROM slices WHERE last_seen < ?", [oldest_detail]).map(drop)
}

fn put_aside(path: &Path, cause: &rusqlite::Error) {
    let aside = path.with_extension(format!("damaged-{}", crate::os::sync::wall_clock()));
    tracing::warn!("{path:?} is damaged, and is moved to {aside:?}: {cause}");
    // If the file stays, the next write finds it damaged and tries again.
    let _ = std::fs::rename(path, aside);
    remove_side_files(path);
}

fn is_damage(cause: &rusqlite::Error) -> bool {
    matches!(cause.sqlite_error_code(), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
}

pub struct Store {
    batches: mpsc::Sender<(Batch, oneshot::Sender<()>)>,
    problem: Arc<Mutex<Option<String>>>,
}

impl Store {
    pub fn start(path: PathBuf, cards: u32) -> std::io::Result<Self> {
        let (batches, inbox) = mpsc::channel::<(Batch, oneshot::Sender<()>)>();
        let own = Self { batches, problem: Arc::default() };
        let problem = own.problem.clone();
        let run = move || {
            let mut unwritten = Batch::default();
            for (batch, done) in inbox {
                for (id, entry) in batch.slices {
                    unwritten.add(id, entry);
                }
                unwritten.workloads.extend(batch.workloads);
                match write(&path, &unwritten, cards) {
                    Ok(()) => {
                        unwritten = Batch::default();
                        *problem.lock() = None;
                    }
                    Err(cause) if is_damage(&cause) => put_aside(&path, &cause),
                    Err(cause) => {
                        let words = format!("cannot write {path:?}: {cause}");
                        let earlier = problem.lock().replace(words.clone());
                        if earlier.is_none() {
                            tracing::warn!("{words}");
                        }
                    }
                }
                // Most batches have nobody who waits for them.
                let _ = done.send(());
            }
        };
        std::thread::Builder::new().name("history".into()).spawn(run)?;
        Ok(own)
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// The answer comes once the batch is written, or is kept to be tried again.
    pub fn write(&self, batch: Batch) -> oneshot::Receiver<()> {
        let (done, answer) = oneshot::channel();
        // The thread lasts as long as the store does.
        let _ = self.batches.send((batch, done));
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::report::{Grouping, Query, card_count, report};

    #[test]
    fn the_first_versions_history_opens_whole_before_and_after_its_migration() {
        let folder = tempfile::tempdir().unwrap();
        let (path, home) = (folder.path().join(FILE), gpuslice_admin::Home::unresolved(folder.path().into()));
        let rows = "INSERT INTO slices VALUES ('id', 'job', 7, 'ann', 1, 'python', 0, 9, 1, 1, 3600, 1, 1, 1);
            INSERT INTO spans VALUES (86400, 0, 7, 'ann', 1, 1, 3600, 1, 1, 1, 7200); PRAGMA user_version = 1;";
        Connection::open(&path).unwrap().execute_batch(&format!("{SCHEMA} {rows}")).unwrap();
        for cards in [None, Some(2)] {
            let read = |by| {
                let query = Query { since: 0, until: DAY, by, user: None, most_lines: 9 };
                let line = report(&home, &query).unwrap().remove(0);
                (line.card_hours_booked, line.card_hours_occupied, line.hours_waited)
            };
            assert_eq!(
                [Grouping::User, Grouping::Tenant].map(read),
                [(1.0, Some(2.0), 0.0), (1.0, None, 0.0)]
            );
            assert_eq!(card_count(&home), cards);
            write(&path, &Batch::default(), 2).unwrap();
        }
    }

    #[test]
    fn the_second_versions_history_takes_workloads() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        let second = format!("{SCHEMA} {TO_VERSION_2} PRAGMA user_version = 2;");
        Connection::open(&path).unwrap().execute_batch(&second).unwrap();
        let mut batch = Batch::default();
        batch.workloads.add(0, Default::default());
        write(&path, &batch, 1).unwrap();
        assert_eq!(workloads::read(&Connection::open(&path).unwrap(), 0, 1).unwrap().len(), 1);
    }

    #[test]
    fn old_slices_go_as_the_days_pass_and_not_when_the_clock_jumps() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        let slices_after = |days: std::ops::Range<i64>| {
            let mut batch = Batch::default();
            for day in days {
                let (started, last_seen) = (day * DAY, day * DAY);
                let entry = Entry {
                    tenant: Default::default(),
                    uid: 0,
                    user: Default::default(),
                    card: 0,
                    command: Default::default(),
                    started,
                    last_seen,
                    quota_bytes: 0,
                    sums: Default::default(),
                };
                batch.add(day.to_string(), entry);
            }
            write(&path, &batch, 1).unwrap();
            let count = "SELECT count(*) FROM slices";
            Connection::open(&path).unwrap().query_row(count, [], |row| row.get::<_, i64>(0)).unwrap()
        };
        assert_eq!(slices_after(20_000..20_400), 400);
        assert_eq!(slices_after(30_000..30_001), 401);
        assert_eq!(slices_after(20_400..20_500), 401 + SPARE_DAYS);
    }
}
