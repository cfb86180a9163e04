//! `gpuslice usage`.

mod cluster;
mod columns;
mod page;
mod period;

use crate::scope::Scope;
use crate::tables::grid;
use anyhow::{Context, Result, bail, ensure};
use gpuslice_admin::{Client, Home};
use gpuslice_daemon::config::directory::{Account, uid_of};
use gpuslice_daemon::history::place;
use gpuslice_daemon::history::report::{Grouping, Line, Query, card_count, damaged_file, report};
use period::{DAY, Period, PeriodOptions};
use std::collections::BTreeMap;
use std::path::PathBuf;

const NOTHING_BOOKED: &str = " Nothing was booked in that time.\n";

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    User,
    Group,
    Tenant,
    Card,
    Namespace,
    Workload,
}

#[derive(clap::Args)]
pub struct Usage {
    #[command(flatten)]
    period: PeriodOptions,
    /// One line for each user (the default), Unix group, card, or slice of a tenant. In a cluster, for each namespace (the default) or workload
    #[arg(long, value_name = "WHAT", ignore_case = true)]
    by: Option<By>,
    #[command(flatten)]
    scope: Scope,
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

pub struct Answer {
    pub text: String,
    /// A remark for stderr, such as that lines were left out.
    pub notice: Option<String>,
    /// Some nodes did not answer. The command then fails, so that no script bills by incomplete figures.
    pub lacks_nodes: bool,
}

struct Report {
    period: Period,
    lines: Vec<Line>,
    /// The total covers the whole period, whatever lines are shown.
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
        // The history has users by name, but one may also be asked for by number.
        let name_of = |number: &str| Some(Account::read(number.parse().ok()?).ok()??.name);
        let home = place::for_reading(home);
        let user = user.map(|user| name_of(&user).unwrap_or(user));
        Self { home, period, user }
    }

    fn lines(&self, by: Grouping, most_lines: u32) -> Result<Vec<Line>> {
        let Period { since, until } = self.period;
        Ok(report(&self.home, &Query { since, until, by, user: self.user.clone(), most_lines })?)
    }

    fn report(&self, by: By, most_lines: u32) -> Result<Report> {
        let users = self.lines(Grouping::User, u32::MAX)?;
        let mut total = Line::default();
        for line in &users {
            total.add(line);
        }
        let mut lines = match by {
            By::User => users,
            By::Group => by_group(&users),
            By::Card => self.lines(Grouping::Card, most_lines)?,
            By::Tenant => self.lines(Grouping::Tenant, most_lines)?,
            By::Namespace | By::Workload => bail!("only a cluster has those; add --cluster"),
        };
        // A tenant's line covers its whole life, and so is no part of the period's capacity.
        if let Some(cards) = card_count(&self.home).filter(|_| !matches!(by, By::Tenant)) {
            for line in lines.iter_mut().chain([&mut total]) {
                let cards_of_line = if line.card.is_some() { 1 } else { cards };
                let capacity = self.period.so_far().hours() * f64::from(cards_of_line);
                line.percent_of_capacity =
                    line.card_hours_occupied.map(|hours| 100.0 * hours / capacity.max(1e-3));
            }
        }
        Ok(Report { period: self.period, lines, total })
    }
}

/// Returns one user's sums over the last days.
pub fn last_days(home: &Home, user: String, days: i64) -> Result<Line> {
    let reader = Reader::open(home, Period::last(days * DAY), Some(user));
    Ok(reader.report(By::User, 1)?.total)
}

impl Usage {
    pub fn run(self) -> Result<Answer> {
        if self.scope.is_cluster() { self.of_cluster() } else { self.of_machine(&Home::locate()?) }
    }

    fn notice_of_cut(&self, lines: usize) -> Option<String> {
        let is_cut = lines > self.limit as usize;
        is_cut.then(|| format!("there are more than {} lines; raise --limit for the rest", self.limit))
    }

    fn of_cluster(self) -> Result<Answer> {
        ensure!(
            self.user.is_none() && self.html.is_none(),
            "--user and --html are for one machine, not for a cluster"
        );
        let by_workload = match self.by {
            None | Some(By::Namespace) => false,
            Some(By::Workload) => true,
            Some(_) => bail!("for a cluster, give --by namespace or --by workload"),
        };
        let (mut lines, missing) =
            cluster::read(self.scope.namespace.as_deref(), self.period.resolve()?, by_workload)?;
        let lacks_nodes = missing.is_some();
        let notices = Vec::from_iter(missing.into_iter().chain(self.notice_of_cut(lines.len())));
        lines.truncate(self.limit as usize);
        let text = if self.json {
            serde_json::to_string_pretty(&lines)? + "\n"
        } else if self.csv {
            cluster::csv(&lines)?
        } else if !lines.is_empty() {
            cluster::table(&lines) + "\n"
        } else if lacks_nodes {
            String::new()
        } else {
            NOTHING_BOOKED.into()
        };
        Ok(Answer { text, notice: (!notices.is_empty()).then(|| notices.join("; ")), lacks_nodes })
    }

    fn of_machine(self, home: &Home) -> Result<Answer> {
        let reader = Reader::open(home, self.period.resolve()?, self.user.clone());
        let mut report = reader.report(self.by.unwrap_or(By::User), self.limit.saturating_add(1))?;
        let cut = self.notice_of_cut(report.lines.len());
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
            None if report.lines.is_empty() => NOTHING_BOOKED.into(),
            None => {
                let (header, rows) = columns::table(&report.lines, &report.total);
                grid(&header, rows.into_iter()) + "\n"
            }
        };
        Ok(Answer { text, notice: cut.or(damaged), lacks_nodes: false })
    }
}
