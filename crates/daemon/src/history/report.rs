//! Reads `history.db`. Any user may, and no daemon need run.

use super::spans::{DAY, HOUR, MINUTE};
use super::store::{DETAIL_KEPT, FILE, MINUTES_KEPT, VERSION, open, side_files};
use crate::error::Error;
use crate::os::sync::wall_clock;
use gpuslice_admin::{Home, api::Workload};
use nix::unistd::{AccessFlags, access};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, params};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;

const GIB: f64 = (1 << 30) as f64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    User,
    Card,
    /// Days are in UTC. A line's `started` is its day's beginning.
    Day,
    /// Each slice gets a line, the latest first.
    Tenant,
}

pub struct Query {
    /// `since` and `until` are in seconds since 1970.
    pub since: i64,
    pub until: i64,
    pub by: Grouping,
    pub user: Option<String>,
    pub most_lines: u32,
}

/// One line of a report. A field that the grouping does not have is None.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Line {
    pub user: Option<String>,
    pub card: Option<u32>,
    pub tenant: Option<String>,
    pub command: Option<String>,
    /// `started` and `last_seen` are in seconds since 1970.
    pub started: Option<i64>,
    pub last_seen: Option<i64>,
    pub card_hours_booked: f64,
    pub card_hours_used: f64,
    pub gib_hours_booked: f64,
    pub gib_hours_used: f64,
    pub memory_quota_bytes: Option<i64>,
    /// The highest peak of any one slice.
    pub memory_peak_bytes: i64,
    /// This is None for a slice that began before version 2 of the history.
    pub card_hours_occupied: Option<f64>,
    pub hours_waited: f64,
    /// The caller fills in `group` and `percent_of_capacity`.
    pub group: Option<String>,
    pub percent_of_capacity: Option<f64>,
}

impl Line {
    pub fn add(&mut self, more: &Self) {
        self.card_hours_booked += more.card_hours_booked;
        self.card_hours_used += more.card_hours_used;
        self.gib_hours_booked += more.gib_hours_booked;
        self.gib_hours_used += more.gib_hours_used;
        self.memory_peak_bytes = self.memory_peak_bytes.max(more.memory_peak_bytes);
        *self.card_hours_occupied.get_or_insert(0.0) += more.card_hours_occupied.unwrap_or(0.0);
        self.hours_waited += more.hours_waited;
    }
}

fn line(row: &Row) -> rusqlite::Result<Line> {
    let hours = |column| row.get(column).map(|seconds: f64| seconds / HOUR as f64);
    Ok(Line {
        user: row.get(0)?,
        card: row.get(1)?,
        tenant: row.get(2)?,
        command: row.get(3)?,
        started: row.get(4)?,
        last_seen: row.get(5)?,
        memory_quota_bytes: row.get(6)?,
        memory_peak_bytes: row.get(7)?,
        card_hours_booked: hours(8)?,
        card_hours_used: hours(9)?,
        gib_hours_booked: hours(10)? / GIB,
        gib_hours_used: hours(11)? / GIB,
        card_hours_occupied: row.get::<_, Option<f64>>(12)?.map(|seconds| seconds / HOUR as f64),
        hours_waited: hours(13)?,
        ..Line::default()
    })
}

/// Escapes a path for one of SQLite's URIs.
fn escaped(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect()
}

/// Runs a query on the history. Returns no rows where there is no history yet.
fn read<T>(
    home: &Home,
    query: impl FnOnce(&Connection) -> rusqlite::Result<Vec<T>>,
) -> Result<Vec<T>, Error> {
    let path = home.path().join(FILE);
    let is_blank = match std::fs::metadata(&path) {
        Ok(file) => file.len() == 0,
        Err(cause) => cause.kind() == std::io::ErrorKind::NotFound,
    };
    if is_blank {
        return Ok(Vec::new());
    }
    // SQLite needs the log's files, and a user who may not write cannot make them.
    // Where they are missing, there is no log to read, and `immutable` makes SQLite do without.
    let lacks_log = !side_files(&path)[0].exists() && access(home.path(), AccessFlags::W_OK).is_err();
    let name = if lacks_log { format!("file:{}?immutable=1", escaped(&path)).into() } else { path.clone() };
    // SQLite falls back to reading where it may not write. Writing lets it undo what a crash left half done.
    let opened = open(&name, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_URI);
    let answer = opened.and_then(|database| query(&database));
    answer.map_err(|cause| Error::History(path, cause))
}

/// Rounds a time down to the start of its minute, hour or day: the shortest of those that the history still keeps.
fn rounded(time: i64, now: i64) -> i64 {
    let kept = [(MINUTE, MINUTES_KEPT), (HOUR, DETAIL_KEPT)];
    let width = kept.iter().find(|(width, kept)| now - time < kept - width).map_or(DAY, |(width, _)| *width);
    time.max(0) / width * width
}

/// Covers the period exactly once with the fewest spans. Returns runs of equal spans, each as its width, start and end.
/// `widths` has the longest first.
fn cover(from: i64, to: i64, widths: &[i64]) -> Vec<[i64; 3]> {
    if from >= to {
        return Vec::new();
    }
    let Some((&width, shorter)) = widths.split_first() else { return Vec::new() };
    let first = (from + width - 1) / width * width;
    let last = to / width * width;
    if first >= last {
        return cover(from, to, shorter);
    }
    [cover(from, first, shorter), vec![[width, first, last]], cover(last, to, shorter)].concat()
}

fn select(Query { since, until, by, user, .. }: &Query, version: u32) -> String {
    const SUMS: &str = "booked_card_seconds, used_card_seconds, booked_byte_seconds, used_byte_seconds";
    let of_user = if user.is_some() { "user = ?1" } else { "?1 IS NULL" };
    // Only a daemon migrates the file, so a reader may find one without the columns of version 2.
    let slices_weight = if version < 2 { "NULL" } else { "weighted_seconds" };
    let waited = if version < 2 { "0" } else { "waited_seconds" };
    let (key, shown) = match by {
        Grouping::User => ("user", "user, NULL, NULL, NULL, NULL"),
        Grouping::Card => ("card", "NULL, card, NULL, NULL, NULL"),
        Grouping::Day => ("start / 86400", "NULL, NULL, NULL, NULL, start / 86400 * 86400"),
        Grouping::Tenant => {
            return format!(
                "SELECT user, card, tenant, command, started, last_seen, quota_bytes, peak_bytes, {SUMS}, {slices_weight}, {waited}
                 FROM slices WHERE {of_user} AND last_seen >= {since} AND started < {until} ORDER BY last_seen DESC LIMIT ?2"
            );
        }
    };
    let now = wall_clock() as i64 / 1000;
    let runs = cover(rounded(*since, now), rounded(*until, now), &[DAY, HOUR, MINUTE]).into_iter();
    let spans = runs.map(|[width, from, to]| {
        format!("SELECT * FROM spans WHERE width = {width} AND start >= {from} AND start < {to}")
    });
    // The last query selects nothing. It keeps the statement valid for an empty period.
    let spans = Vec::from_iter(spans.chain(["SELECT * FROM spans WHERE false".into()])).join(" UNION ALL ");
    let sums = Vec::from_iter(
        SUMS.split(", ").chain(["weighted_seconds", waited]).map(|sum| format!("total({sum})")),
    );
    format!(
        "SELECT {shown}, NULL, NULL, max(peak_bytes), {} FROM ({spans}) WHERE {of_user} GROUP BY {key} ORDER BY {key} LIMIT ?2",
        sums.join(", ")
    )
}

pub fn report(home: &Home, query: &Query) -> Result<Vec<Line>, Error> {
    read(home, |database| {
        let version = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let mut statement = database.prepare(&select(query, version))?;
        statement.query_map(params![query.user, query.most_lines], line)?.collect()
    })
}

/// Both times are in seconds since 1970.
pub fn workloads(home: &Home, since: i64, until: i64) -> Result<Vec<Workload>, Error> {
    read(home, |database| {
        let version: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version < VERSION { Ok(Vec::new()) } else { super::workloads::read(database, since, until) }
    })
}

/// The most cards that the machine has had, where the history says.
pub fn card_count(home: &Home) -> Option<u32> {
    let count = read(home, |database| {
        database.query_row("SELECT count(*) FROM cards", [], |row| Ok(vec![row.get(0)?]))
    });
    count.ok()?.pop().filter(|count| *count > 0)
}

/// A history that was found damaged, and has been put aside.
pub fn damaged_file(home: &Home) -> Option<std::path::PathBuf> {
    let mut entries = std::fs::read_dir(home.path()).ok()?.flatten();
    entries
        .find(|entry| entry.file_name().to_string_lossy().starts_with("history.damaged"))
        .map(|entry| entry.path())
}

/// Each user's weighted seconds in each hour of the last two days, with that hour's start, the oldest first.
pub(crate) fn recent_weights(home: &Home) -> Result<Vec<(u32, f64, i64)>, Error> {
    let sql = "SELECT uid, sum(weighted_seconds), start FROM spans WHERE width = ? AND start BETWEEN ? AND ? GROUP BY start, uid ORDER BY start";
    let now = wall_clock() as i64 / 1000;
    read(home, |database| {
        database.prepare(sql)?.query_map([HOUR, now - 2 * DAY, now], |row| row.try_into())?.collect()
    })
}

/// What the history has of one slice. The dates are in seconds since 1970.
pub(super) struct Counted {
    pub started: i64,
    pub last_seen: i64,
    pub used_card_seconds: f64,
}

/// Returns the rows that the history has for these slices, by id.
pub(super) fn counted(
    home: &Home,
    ids: impl Iterator<Item = String>,
) -> Result<BTreeMap<String, Counted>, Error> {
    let rows = read(home, |database| {
        let mut select =
            database.prepare("SELECT started, last_seen, used_card_seconds FROM slices WHERE id = ?")?;
        let mut rows = Vec::new();
        for id in ids {
            let found = select.query_row([&id], |row| {
                Ok(Counted { started: row.get(0)?, last_seen: row.get(1)?, used_card_seconds: row.get(2)? })
            });
            if let Some(counted) = found.optional()? {
                rows.push((id, counted));
            }
        }
        Ok(rows)
    })?;
    Ok(rows.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_begins_as_exactly_as_the_history_allows() {
        let (now, odd) = (1000 * DAY, 5 * HOUR + 7 * MINUTE + 9);
        let starts = [999, 990, 1].map(|day| rounded(day * DAY + odd, now));
        assert_eq!(starts, [999 * DAY + odd - 9, 990 * DAY + 5 * HOUR, DAY]);
    }

    #[test]
    fn spans_cover_each_minute_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let from = rng.i64(0..5000) * MINUTE;
            let to = from + rng.i64(0..9000) / rng.i64(1..100) * MINUTE;
            let mut reached = from;
            for [width, start, end] in cover(from, to, &[DAY, HOUR, MINUTE]) {
                assert_eq!((start, start % width, end % width), (reached, 0, 0));
                reached = end;
            }
            assert_eq!(reached, to);
        }
    }
}
