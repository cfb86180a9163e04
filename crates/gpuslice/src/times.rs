//! Spans of time, as people type and read them.

use jiff::{Timestamp, civil::Date, civil::DateTime, tz::TimeZone};
use std::time::Duration;

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = humantime::parse_duration(text.trim()).ok().filter(|span| !span.is_zero());
    span.ok_or("give a time with its unit, such as 90s, 10m, 2h or 7d")
}

/// The time from now until an instant in the machine's time zone. A date lasts to its end.
pub fn time_until(text: &str) -> Result<Duration, &'static str> {
    if let Ok(span) = duration(text) {
        return Ok(span);
    }
    let text = text.trim();
    let local = match Date::strptime("%Y-%m-%d", text) {
        Ok(day) => day.tomorrow().map(DateTime::from),
        Err(_) => text.parse(),
    };
    let in_own_zone = |local: DateTime| local.to_zoned(TimeZone::system()).map(|zoned| zoned.timestamp());
    let end = text.parse::<Timestamp>().or_else(|_| local.and_then(in_own_zone));
    let end =
        end.map_err(|_| "give a date such as 2027-01-31, or \"2027-01-31 18:00\", or a time such as 3d")?;
    end.duration_since(Timestamp::now()).try_into().map_err(|_| "that is in the past")
}

/// Writes a time in the largest unit of which it has at least two, such as `90m` or `2h`.
pub fn short(seconds: u64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, letter) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{letter}", seconds / length)
}
