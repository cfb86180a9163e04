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
    let end = text.parse::<Timestamp>().or_else(|_| Ok(local?.to_zoned(TimeZone::system())?.timestamp()));
    let end = end.map_err(
        |_: jiff::Error| "give a date such as 2027-01-31, or \"2027-01-31 18:00\", or a time such as 3d",
    )?;
    end.duration_since(Timestamp::now()).try_into().map_err(|_| "that is in the past")
}

/// In its largest unit, with at least two of that.
pub fn short(seconds: u64) -> String {
    let unit = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, 's'));
    format!("{}{}", seconds / unit.0, unit.1)
}
