//! `gpuslice status` for people.

use crate::times::short;
use comfy_table::{Table, presets::NOTHING};
use gpuslice_admin::Check;
use gpuslice_admin::api::{Card, Moves, Slice, StatusResponse, Suspension, Tenant, Waiting};
use gpuslice_allocation::Bytes;
use gpuslice_timeshare::Policy;

/// Replaces control characters, since text from elsewhere must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
}

pub fn grid(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(NOTHING)
        .set_header(header)
        .add_rows(rows.map(|row| Vec::from_iter(row.iter().map(|cell| plain(cell)))));
    table.trim_fmt()
}

fn table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> String {
    grid(&header, rows.map(Vec::from))
}

fn card_row(card: &Card) -> [String; 7] {
    let foreign = match card.memory_foreign_bytes {
        0 => String::new(),
        bytes => format!(", and {} held outside gpuslice", Bytes(bytes)),
    };
    let overbook = card.overbook.filter(|factor| *factor > 1.0 || card.memory_suspendable_bytes > 0);
    let suspendable = match overbook {
        Some(factor) => format!(" ({} suspendable, overbook {factor})", Bytes(card.memory_suspendable_bytes)),
        None => String::new(),
    };
    [
        card.index.to_string(),
        card.parent.map_or(card.name.clone(), |parent| format!("{}, of card {parent}", card.name)),
        card.policy.clone(),
        if card.exclusive { "exclusive".into() } else { format!("{} of {}", card.slices, card.max_slices) },
        format!("{}%", card.core_booked_percent),
        format!(
            "{} of {}{suspendable}{foreign}",
            Bytes(card.memory_booked_bytes),
            Bytes(card.memory_bookable_bytes)
        ),
        if card.has_driver_limits { "shim and driver" } else { "shim" }.into(),
    ]
}

pub fn compute_used(status: &StatusResponse, tenant: &Tenant, slice: &Slice) -> String {
    let used = status.core_used_by(slice).map_or("unmeasured".into(), |used| format!("{used:.0}%"));
    let granted = slice.core_granted_percent.round();
    let is_suspended = tenant.suspension.as_ref().is_some_and(|of| of.state == "suspended");
    let is_under_mps =
        status.cards.iter().any(|card| card.index == slice.card && card.mps_runs_all == Some(true));
    match slice.core_percent {
        Some(percent) if is_under_mps => format!("{percent}% of the multiprocessors"),
        Some(percent) if is_suspended => format!("{used} of its {percent}% (suspended)"),
        Some(percent) if granted == f64::from(percent) || granted == 0.0 => {
            format!("{used} of its {percent}%")
        }
        Some(percent) => format!("{used} of its {percent}% (the policy allows {granted}%)"),
        None => format!("{used}, from spare time"),
    }
}

pub fn memory_used(slice: &Slice) -> String {
    let limit = slice.memory_limit_bytes.filter(|limit| *limit > slice.memory_quota_bytes);
    let growth = limit.map(|limit| format!(" (may grow to {})", Bytes(limit))).unwrap_or_default();
    format!("{} of {}{growth}", Bytes(slice.memory_used_bytes), Bytes(slice.memory_quota_bytes))
}

fn slice_row(status: &StatusResponse, tenant: &Tenant, slice: &Slice) -> [String; 10] {
    [
        tenant.name.clone(),
        if tenant.user.is_empty() { tenant.uid.to_string() } else { tenant.user.clone() },
        if tenant.pid == 0 { "-".into() } else { tenant.pid.to_string() },
        tenant.priority.clone(),
        slice.card.to_string(),
        compute_used(status, tenant, slice),
        memory_used(slice),
        short(tenant.age_seconds),
        short(tenant.idle_seconds),
        tenant.command.clone(),
    ]
}

fn suspensions(status: &StatusResponse) -> String {
    let row = |(tenant, of): (&Tenant, &Suspension)| {
        let last =
            |moves: Option<Moves>| moves.map_or("-".into(), |moves| format!("{:.1} s", moves.last_seconds));
        [
            tenant.name.clone(),
            of.state.clone(),
            Bytes(of.memory_on_host_bytes).to_string(),
            of.moves_out.unwrap_or_default().count.to_string(),
            last(of.moves_out),
            last(of.moves_in),
        ]
    };
    let suspendable = status.tenants.iter().filter_map(|tenant| Some((tenant, tenant.suspension.as_ref()?)));
    let rows = Vec::from_iter(suspendable.map(row));
    if rows.is_empty() {
        return String::new();
    }
    let header = ["SUSPENDABLE", "STATE", "ON THE HOST", "MOVES OUT", "LAST OUT", "LAST IN"];
    format!("\n\n{}", table(header, rows.into_iter()))
}

fn processes(status: &StatusResponse) -> String {
    let mut rows = Vec::new();
    for (tenant, slice) in status.slices() {
        for process in &slice.processes {
            rows.push([
                process.pid.to_string(),
                tenant.name.clone(),
                slice.card.to_string(),
                Bytes(process.memory_bytes).to_string(),
                process.command.clone(),
            ]);
        }
    }
    if rows.is_empty() {
        return "\n\n No process holds memory on a card.".into();
    }
    format!("\n\n{}", table(["PROCESS", "TENANT", "CARD", "MEMORY", "NAME"], rows.into_iter()))
}

/// Lists the first waiting jobs, and counts the rest.
fn queue(status: &StatusResponse) -> String {
    const MOST_SHOWN: usize = 20;
    if status.waiting.is_empty() {
        return String::new();
    }
    let row = |job: &Waiting| {
        [
            job.name.clone(),
            job.user.clone(),
            job.request.clone(),
            short(job.waited_seconds),
            job.reason.clone(),
        ]
    };
    let jobs = table(
        ["WAITING", "USER", "ASKS FOR", "WAITED", "WHY"],
        status.waiting.iter().take(MOST_SHOWN).map(row),
    );
    match status.waiting_count().saturating_sub(MOST_SHOWN) {
        0 => format!("\n\n{jobs}"),
        more => format!("\n\n{jobs}\n And {more} more."),
    }
}

fn remarks(status: &StatusResponse) -> String {
    let line = |Check { finding, fix, .. }| {
        format!("\n {} {}", if fix.is_some() { '!' } else { '-' }, plain(&finding))
    };
    status.remarks().map(line).collect()
}

pub fn cluster(statuses: &gpuslice_control_plane::Statuses, with_processes: bool) -> String {
    let of_node = |(node, answer): (&String, &Result<StatusResponse, String>)| {
        let text = match answer {
            Ok(answer) => status(answer, with_processes),
            Err(cause) => format!(" ! {}", plain(cause)),
        };
        format!("Node {}\n{text}", plain(node))
    };
    if statuses.is_empty() {
        return "No node is in a pool; see `gpuslice pool list`.".into();
    }
    statuses.iter().map(of_node).collect::<Vec<_>>().join("\n\n")
}

fn summary(policy: Policy) -> &'static str {
    match policy {
        Policy::Native => "only memory is limited, and the driver divides the time",
        Policy::Fixed => "each slice gets its share and no more",
        Policy::Average => "each slice gets a twentieth, whatever it asked for",
        Policy::Preemptive => "equal parts for the slices that have the card open",
        Policy::Weighted => "the whole card, in proportion to the shares",
        Policy::Hybrid => "shares with bursts; slices without one get the unused time",
        Policy::Elastic => "as weighted, and idle slices lend their time",
        Policy::Parallel => "slices run at the same time under MPS; one's fault reaches all",
    }
}

pub fn policies() -> String {
    let row = |policy: Policy| [(policy as u8).to_string(), policy.to_string(), summary(policy).into()];
    table(["NUMBER", "POLICY", "MEANING"], Policy::ALL.into_iter().map(row))
}

pub fn status(status: &StatusResponse, with_processes: bool) -> String {
    let cards = table(
        ["CARD", "NAME", "POLICY", "SLICES", "COMPUTE BOOKED", "MEMORY BOOKED", "ENFORCED BY"],
        status.cards.iter().map(card_row),
    );
    if status.tenants.is_empty() {
        return format!("{cards}\n\n No tenants.{}{}", queue(status), remarks(status));
    }
    let slices = status.slices().map(|(tenant, slice)| slice_row(status, tenant, slice));
    let tenants = table(
        [
            "TENANT",
            "USER",
            "PID",
            "PRIORITY",
            "CARD",
            "COMPUTE USED",
            "MEMORY USED",
            "AGE",
            "IDLE",
            "COMMAND",
        ],
        slices,
    );
    let processes = if with_processes { processes(status) } else { String::new() };
    format!("{cards}\n\n{tenants}{processes}{}{}{}", suspensions(status), queue(status), remarks(status))
}
