//! `gpuslice usage`.

use crate::tables::grid;
use anyhow::Result;
use gpuslice_admin::{Client, Home};
use gpuslice_allocation::Bytes;
use gpuslice_daemon::config::directory::Account;
use gpuslice_daemon::history::place;
use gpuslice_daemon::history::report::{Grouping, Line, Query, damaged_file, report};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    User,
    Tenant,
    Card,
}

#[derive(clap::Args)]
pub struct Usage {
    /// How far back, such as 12h or 7d, or a date in UTC such as 2026-01-31
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = since)]
    since: SystemTime,
    /// One line for each user, for each card, or for each slice of a tenant
    #[arg(long, value_name = "WHAT", default_value = "user", ignore_case = true)]
    by: By,
    /// Only this user's
    #[arg(long)]
    user: Option<String>,
    /// The most lines. Tenants come the latest first
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    limit: u32,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
    /// Print CSV, for spreadsheets
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

fn since(text: &str) -> Result<SystemTime, &'static str> {
    let ago = |span| SystemTime::now().checked_sub(span).unwrap_or(UNIX_EPOCH);
    let date = || humantime::parse_rfc3339(&format!("{}T00:00:00Z", text.trim())).ok();
    crate::times::duration(text)
        .ok()
        .map(ago)
        .or_else(date)
        .ok_or("give a time such as 12h or 7d, or a date such as 2026-01-31")
}

fn date(seconds: Option<i64>) -> Option<String> {
    Some(
        humantime::format_rfc3339_seconds(
            UNIX_EPOCH + Duration::from_secs(seconds?.clamp(0, 1 << 37) as u64),
        )
        .to_string(),
    )
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: String) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']) {
        format!("'{cell}")
    } else {
        cell
    }
}

/// Each column that the line has, with its heading in a table and its name in CSV.
fn cells(line: &Line, for_people: bool) -> Vec<(&'static str, String)> {
    let hours = |hours: f64| Some(if for_people { format!("{hours:.2}") } else { format!("{hours:.6}") });
    let memory = |bytes: i64| if for_people { Bytes(bytes as u64).to_string() } else { bytes.to_string() };
    let all = [
        (["tenant", "TENANT"], line.tenant.clone()),
        (["user", "USER"], line.user.clone()),
        (["card", "CARD"], line.card.map(|card| card.to_string())),
        (["command", "COMMAND"], line.command.clone()),
        (["started", "STARTED"], date(line.started)),
        (["last_seen", ""], date(line.last_seen).filter(|_| !for_people)),
        (["card_hours_booked", "CARD-H BOOKED"], hours(line.card_hours_booked)),
        (["card_hours_used", "USED"], hours(line.card_hours_used)),
        (["gib_hours_booked", "GIB-H BOOKED"], hours(line.gib_hours_booked)),
        (["gib_hours_used", "USED"], hours(line.gib_hours_used)),
        (["memory_quota_bytes", "QUOTA"], line.memory_quota_bytes.map(memory)),
        (["memory_peak_bytes", "PEAK"], Some(memory(line.memory_peak_bytes))),
    ];
    all.into_iter().filter_map(|(names, cell)| Some((names[usize::from(for_people)], cell?))).collect()
}

impl Usage {
    /// The text, and what the user should know.
    pub fn run(self, home: &Home) -> Result<(String, Option<String>)> {
        Client::flush_history(home);
        let home = &place::for_reading(home);
        let by = [Grouping::User, Grouping::Tenant, Grouping::Card][self.by as usize];
        let since = self.since.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs() as i64);
        let name_of = |number: &str| Some(Account::read(number.parse().ok()?).ok()??.name);
        let user = self.user.map(|user| name_of(&user).unwrap_or(user));
        let mut lines = report(home, &Query { since, by, user, most_lines: self.limit.saturating_add(1) })?;
        let notice = (lines.len() > self.limit as usize)
            .then(|| format!("there are more than {} lines; raise --limit for the rest", self.limit));
        let notice = notice.or_else(|| {
            Some(format!(
                "earlier use is left out, since its file was damaged and is now {:?}",
                damaged_file(home)?
            ))
        });
        lines.truncate(self.limit as usize);
        let header = lines
            .first()
            .map(|line| Vec::from_iter(cells(line, !self.csv).into_iter().map(|(name, _)| name)));
        let rows =
            lines.iter().map(|line| Vec::from_iter(cells(line, !self.csv).into_iter().map(|(_, cell)| cell)));
        let text = match header {
            _ if self.json => serde_json::to_string_pretty(&lines)? + "\n",
            None if self.csv => String::new(),
            None => " Nothing was booked in that time.\n".into(),
            Some(header) if self.csv => {
                let mut writer = csv::Writer::from_writer(Vec::new());
                writer.write_record(header)?;
                rows.map(|row| row.into_iter().map(as_text)).try_for_each(|row| writer.write_record(row))?;
                String::from_utf8(writer.into_inner()?)?
            }
            Some(header) => grid(&header, rows) + "\n",
        };
        Ok((text, notice))
    }
}
