//! `gpuslice me`: one user's limits, jobs, places in the queue and recent use.

use crate::tables::{compute_used, grid, memory_used, plain};
use crate::{detached, times::short, usage};
use anyhow::Result;
use gpuslice_admin::api::{StatusResponse, Tenant};
use gpuslice_admin::{Client, Home};

const DAYS: i64 = 30;
const MOST_ROWS: usize = 20;

/// Returns a table, or None if it would have no rows.
fn section(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Option<String> {
    let mut rows = rows.peekable();
    rows.peek()?;
    Some(grid(header, rows))
}

fn time_left(tenant: &Tenant) -> String {
    let of_job = tenant.time_limit_seconds.map(|limit| limit.saturating_sub(tenant.age_seconds));
    of_job.or(tenant.expires_in_seconds).map_or("-".into(), short)
}

fn running(status: &StatusResponse, user: &str) -> Option<String> {
    let rows = status.slices().filter(|(tenant, _)| tenant.user == user).map(|(tenant, slice)| {
        vec![
            tenant.name.clone(),
            slice.card.to_string(),
            compute_used(status, tenant, slice),
            memory_used(slice),
            short(tenant.idle_seconds),
            time_left(tenant),
        ]
    });
    section(&["RUNNING", "CARD", "COMPUTE USED", "MEMORY USED", "IDLE", "ENDS IN"], rows)
}

fn waiting(status: &StatusResponse, user: &str) -> Option<String> {
    let own = (1..).zip(&status.waiting).filter(|(_, job)| job.user == user).take(MOST_ROWS);
    let shown = own.clone().count();
    let rows = own.map(|(place, job)| {
        let place = format!("{place} of {}", status.waiting_count());
        vec![job.name.clone(), place, job.request.clone(), short(job.waited_seconds), job.reason.clone()]
    });
    let count =
        status.users.iter().find(|known| known.name == user).map_or(0, |known| known.waiting as usize);
    let table = section(&["WAITING", "PLACE", "ASKS FOR", "WAITED", "WHY"], rows);
    if count <= shown {
        return table;
    }
    let more = format!(" {} more wait further back.", count - shown);
    Some(match table {
        Some(table) => format!("{table}\n{more}"),
        None => more,
    })
}

fn detached_jobs() -> Option<String> {
    let rows = detached::latest(MOST_ROWS).into_iter().map(|job| {
        let unknown = if job.is_kept { "not yet" } else { "lost" };
        let code = job.note.exit_code.map_or(unknown.into(), |code| code.to_string());
        vec![job.name, code, job.note.log.display().to_string()]
    });
    section(&["DETACHED", "EXIT CODE", "LOG"], rows)
}

pub fn describe(home: &Home, other_user: Option<String>) -> Result<String> {
    let client = Client::connect(home)?;
    let detached = if other_user.is_none() { detached_jobs() } else { None };
    let allowed = client.rules(other_user)?;
    let status = client.status()?;
    let rules = allowed.rules.into_iter().map(|rule| vec![rule.subject, rule.allowed, rule.held]);
    let used = usage::last_days(home, allowed.user.clone(), DAYS)?;
    let summary = format!(
        " In the last {DAYS} days, user {} occupied {:.1} card-hours, computed for {:.1}, and waited for {:.1} hours.",
        plain(&allowed.user),
        used.card_hours_occupied.unwrap_or(0.0),
        used.card_hours_used,
        used.hours_waited
    );
    let sections = [
        section(&["SETTING", "ALLOWED", "HELD NOW"], rules),
        running(&status, &allowed.user),
        waiting(&status, &allowed.user),
        detached,
        Some(summary),
    ];
    Ok(Vec::from_iter(sections.into_iter().flatten()).join("\n\n"))
}
