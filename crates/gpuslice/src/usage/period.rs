//! The time that a report covers. Dates are in UTC, as the history's days are.

use anyhow::{Result, ensure};
use jiff::{Timestamp, civil::Date, tz::TimeZone};

pub const DAY: i64 = 86_400;

/// Both ends are in seconds since 1970. The period ends just before `until`.
#[derive(Clone, Copy)]
pub struct Period {
    pub since: i64,
    pub until: i64,
}

#[derive(clap::Args)]
pub struct PeriodOptions {
    /// How far back, such as 12h or 7d, or a date in UTC such as 2026-01-31. By default, 7 days before the end
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| instant(text, 0))]
    since: Option<i64>,
    /// Up to so long ago, or to the end of this date
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| instant(text, DAY))]
    until: Option<i64>,
    /// One month, such as 2026-01, this or last
    #[arg(long, value_parser = month, conflicts_with_all = ["since", "until"])]
    month: Option<Period>,
}

fn now() -> i64 {
    Timestamp::now().as_second()
}

fn beginning_of(date: Date) -> Option<i64> {
    Some(date.to_zoned(TimeZone::UTC).ok()?.timestamp().as_second())
}

/// Reads a time ago, or a date. A date stands for the instant `into_day` seconds after its beginning.
fn instant(text: &str, into_day: i64) -> Result<i64, &'static str> {
    if let Ok(ago) = crate::times::duration(text) {
        return Ok(now().saturating_sub_unsigned(ago.as_secs()).max(0));
    }
    let beginning = Date::strptime("%Y-%m-%d", text.trim()).ok().and_then(beginning_of);
    let beginning = beginning.ok_or("give a time such as 12h or 7d, or a date such as 2026-01-31")?;
    Ok(beginning + into_day)
}

fn month(text: &str) -> Result<Period, &'static str> {
    let this = Timestamp::now().to_zoned(TimeZone::UTC).date().first_of_month();
    let day = match text.trim().to_lowercase().as_str() {
        "this" => Ok(this),
        "last" => this.yesterday(),
        given => Date::strptime("%Y-%m-%d", format!("{given}-01")),
    };
    let period = |day: Date| {
        Some(Period {
            since: beginning_of(day.first_of_month())?,
            until: beginning_of(day.last_of_month())? + DAY,
        })
    };
    day.ok().and_then(period).ok_or("give a month such as 2026-01, or this, or last")
}

impl PeriodOptions {
    pub fn resolve(&self) -> Result<Period> {
        let end = self.until.unwrap_or(now()).min(now());
        let since = self.since.unwrap_or(end - 7 * DAY);
        let period = self.month.unwrap_or(Period { since, until: self.until.unwrap_or(i64::MAX / 2) });
        ensure!(period.since < period.until, "--until is before --since");
        Ok(period)
    }
}

impl Period {
    pub fn last(seconds: i64) -> Self {
        Self { since: now() - seconds, until: i64::MAX / 2 }
    }

    /// Returns the part of the period that has passed.
    pub fn so_far(self) -> Self {
        Self { until: self.until.min(now()).max(self.since), ..self }
    }

    pub fn hours(self) -> f64 {
        (self.until - self.since) as f64 / 3600.0
    }
}

pub fn date(seconds: i64) -> String {
    Timestamp::from_second(seconds).unwrap_or_default().to_string()
}
