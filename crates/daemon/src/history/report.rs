//! Reads `history.db`. Any user may, and no daemon need run.

use super::store::{DAY, DETAIL_KEPT, FILE, HOUR, MINUTE, MINUTES_KEPT, open, side_files};
use crate::error::Error;
use crate::os::sync::wall_clock;
use gpuslice_admin::Home;
use nix::unistd::{AccessFlags, access};
use rusqlite::{Connection, OpenFlags, Row, params};
use serde::Serialize;
use std::path::Path;

const GIB: f64 = (1 << 30) as f64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    User,
    Card,
    /// One line for each slice, the latest first.
    Tenant,
}

pub struct Query {
    /// In seconds since 1970.
    pub since: i64,
    pub by: Grouping,
    pub user: Option<String>,
    pub most_lines: u32,
}

/// What the grouping does not have is None.
#[derive(Debug, Default, Serialize)]
pub struct Line {
    pub user: Option<String>,
    pub card: Option<u32>,
    pub tenant: Option<String>,
    pub command: Option<String>,
    /// Both in seconds since 1970.
    pub started: Option<i64>,
    pub last_seen: Option<i64>,
    pub card_hours_booked: f64,
    pub card_hours_used: f64,
    pub gib_hours_booked: f64,
    pub gib_hours_used: f64,
    pub memory_quota_bytes: Option<i64>,
    /// Of any one slice.
    pub memory_peak_bytes: i64,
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
    })
}

/// For SQLite's URIs.
fn escaped(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect()
}

/// Nothing where there is no history yet.
fn read<T>(
    home: &Home,
    query: impl FnOnce(&Connection) -> rusqlite::Result<Vec<T>>,
) -> Result<Vec<T>, Error> {
    let path = home.path().join(FILE);
    if std::fs::metadata(&path)
        .map_or_else(|cause| cause.kind() == std::io::ErrorKind::NotFound, |file| file.len() == 0)
    {
        return Ok(Vec::new());
    }
    // A user who may not write needs the log's files to be there. Where they are not, there is no log to read.
    let lacks_log = !side_files(&path)[0].exists() && access(home.path(), AccessFlags::W_OK).is_err();
    let name = if lacks_log { format!("file:{}?immutable=1", escaped(&path)).into() } else { path.clone() };
    // SQLite opens it for reading where that is all it may do. Writing lets it undo what a crash left half done.
    let opened = open(&name, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_URI);
    let answer = opened.and_then(|database| query(&database));
    answer.map_err(|cause| Error::History(path, cause))
}

/// Where the minutes, the hours and the days begin that together cover all from `since` on, each once.
fn starts(since: i64, now: i64) -> [i64; 3] {
    let finest = [(MINUTE, MINUTES_KEPT), (HOUR, DETAIL_KEPT)]
        .iter()
        .find(|(width, kept)| now - since < kept - width)
        .map_or(DAY, |(width, _)| *width);
    let first = since.max(0) / finest * finest;
    [MINUTE, HOUR, DAY].map(|width| (first + width - 1) / width * width)
}

pub fn report(home: &Home, Query { since, by, user, most_lines }: &Query) -> Result<Vec<Line>, Error> {
    const SUMS: [&str; 4] =
        ["booked_card_seconds", "used_card_seconds", "booked_byte_seconds", "used_byte_seconds"];
    let of_user = if user.is_some() { "user = ?1" } else { "?1 IS NULL" };
    let (key, shown) = match by {
        Grouping::User => ("user", "user, NULL"),
        Grouping::Card => ("card", "NULL, card"),
        Grouping::Tenant => {
            let sql = format!(
                "SELECT user, card, tenant, command, started, last_seen, quota_bytes, peak_bytes, {}
                 FROM slices WHERE {of_user} AND last_seen >= ?2 ORDER BY last_seen DESC LIMIT ?3",
                SUMS.join(", ")
            );
            return read(home, |database| {
                database.prepare(&sql)?.query_map(params![user, since, most_lines], line)?.collect()
            });
        }
    };
    let [minutes, hours, days] = starts(*since, wall_clock() as i64 / 1000);
    let spans =
        [(MINUTE, minutes, hours), (HOUR, hours, days), (DAY, days, i64::MAX)].map(|(width, from, to)| {
            format!("SELECT * FROM spans WHERE width = {width} AND start >= {from} AND start < {to}")
        });
    let sql = format!(
        "SELECT {shown}, NULL, NULL, NULL, NULL, NULL, max(peak_bytes), {} FROM ({}) WHERE {of_user} GROUP BY {key} ORDER BY {key} LIMIT ?2",
        SUMS.map(|sum| format!("sum({sum})")).join(", "),
        spans.join(" UNION ALL ")
    );
    read(home, |database| database.prepare(&sql)?.query_map(params![user, most_lines], line)?.collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_begins_as_exactly_as_the_history_allows() {
        let (now, odd) = (1000 * DAY, 5 * HOUR + 7 * MINUTE + 9);
        assert_eq!(starts(999 * DAY + odd, now), [999 * DAY + odd - 9, 999 * DAY + 6 * HOUR, now]);
        assert_eq!(starts(990 * DAY + odd, now), [990 * DAY + 5 * HOUR, 990 * DAY + 5 * HOUR, 991 * DAY]);
        assert_eq!(starts(DAY + odd, now), [DAY; 3]);
    }
}
