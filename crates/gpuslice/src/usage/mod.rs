//! `gpuslice usage`.

mod columns;
mod page;
mod period;

use crate::tables::grid;
use anyhow::{Context, Result};
use gpuslice_admin::{Client, Home};
use gpuslice_daemon::config::directory::{Account, uid_of};
use gpuslice_daemon::history::place;
use gpuslice_daemon::history::report::{Grouping, Line, Query, card_count, damaged_file, report};
use period::{DAY, Period, PeriodOptions};
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    User,
    Group,
    Tenant,
    Card,
}

#[derive(clap::Args)]
pub struct Usage {
    #[command(flatten)]
    period: PeriodOptions,
    /// One line for each user, for each Unix group, for each card, or for each slice of a tenant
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
    /// Write a page with plots
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "gpuslice-usage.html", conflicts_with_all = ["json", "csv"])]
    html: Option<PathBuf>,
}

struct Report {
    period: Period,
    lines: Vec<Line>,
    /// Of the whole period, whatever lines are shown.
    total: Line,
}

/// One history, for one period, and perhaps for one user.
struct Reader {
    home: Home,
    period: Period,
    user: Option<String>,
}

/// A user counts in each group that they are in now.
fn by_group(users: &[Line]) -> Vec<Line> {
    let mut groups = BTreeMap::<String, Line>::new();
    for line in users {
        let account = line.user.as_ref().and_then(|name| Account::read(uid_of(name).ok()?).ok()?);
        let names = account.map(|account| account.shared_groups()).filter(|names| !names.is_empty());
        for name in names.unwrap_or(vec!["(none)".into()]) {
            groups.entry(name.clone()).or_insert(Line { group: Some(name), ..Line::default() }).add(line);
        }
    }
    groups.into_values().collect()
}

impl Reader {
    fn open(home: &Home, period: Period, user: Option<String>) -> Self {
        Client::flush_history(home);
        let name_of = |number: &str| Some(Account::read(number.parse().ok()?).ok()??.name);
        Self { home: place::for_reading(home), period, user: user.map(|user| name_of(&user).unwrap_or(user)) }
    }

    fn lines(&self, by: Grouping, most_lines: u32) -> Result<Vec<Line>> {
        let Period { since, until } = self.period;
        Ok(report(&self.home, &Query { since, until, by, user: self.user.clone(), most_lines })?)
    }

    fn report(&self, by: By, most_lines: u32) -> Result<Report> {
        let users = self.lines(Grouping::User, u32::MAX)?;
        let mut total = Line::default();
        users.iter().for_each(|line| total.add(line));
        let mut lines = match by {
            By::User => users,
            By::Group => by_group(&users),
            By::Card => self.lines(Grouping::Card, most_lines)?,
            By::Tenant => self.lines(Grouping::Tenant, most_lines)?,
        };
        // A tenant's line covers its whole life, and so is no part of the period's capacity.
        if let Some(cards) = card_count(&self.home).filter(|_| !matches!(by, By::Tenant)) {
            for line in lines.iter_mut().chain([&mut total]) {
                let capacity =
                    self.period.so_far().hours() * f64::from(if line.card.is_some() { 1 } else { cards });
                line.percent_of_capacity =
                    line.card_hours_occupied.map(|hours| 100.0 * hours / capacity.max(1e-3));
            }
        }
        Ok(Report { period: self.period, lines, total })
    }
}

/// One user's sums.
pub fn last_days(home: &Home, user: String, days: i64) -> Result<Line> {
    Ok(Reader::open(home, Period::last(days * DAY), Some(user)).report(By::User, 1)?.total)
}

impl Usage {
    /// The text, and what the user should know.
    pub fn run(self, home: &Home) -> Result<(String, Option<String>)> {
        let reader = Reader::open(home, self.period.resolve()?, self.user);
        let mut report = reader.report(self.by, self.limit.saturating_add(1))?;
        let is_cut = report.lines.len() > self.limit as usize;
        let cut =
            is_cut.then(|| format!("there are more than {} lines; raise --limit for the rest", self.limit));
        let damaged = damaged_file(&reader.home)
            .map(|file| format!("earlier use is left out, since its file was damaged and is now {file:?}"));
        report.lines.truncate(self.limit as usize);
        let text = match self.html {
            Some(file) => {
                let page = page::page(&report, &reader.lines(Grouping::Day, u32::MAX)?)?;
                std::fs::write(&file, page).with_context(|| format!("cannot write {file:?}"))?;
                format!("The report is in {}.\n", file.display())
            }
            None if self.json => serde_json::to_string_pretty(&report.lines)? + "\n",
            None if self.csv => columns::csv(&report.lines)?,
            None if report.lines.is_empty() => " Nothing was booked in that time.\n".into(),
            None => {
                let (header, rows) = columns::table(&report.lines, &report.total);
                grid(&header, rows.into_iter()) + "\n"
            }
        };
        Ok((text, cut.or(damaged)))
    }
}
