//! Spans of time, as people type and read them.

use std::time::Duration;

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = humantime::parse_duration(text.trim()).ok().filter(|span| !span.is_zero());
    span.ok_or("give a time with its unit, such as 90s, 10m, 2h or 7d")
}

/// In its largest unit, with at least two of that.
pub fn short(seconds: u64) -> String {
    let unit = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, 's'));
    format!("{}{}", seconds / unit.0, unit.1)
}
