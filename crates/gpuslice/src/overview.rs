//! The cluster at a glance, for `status --cluster` and `top --cluster`.

use crate::tables::{grid, plain};
use crate::times::short;
use gpuslice_control_plane::{Overview, Team, Totals, WaitingPod};
use std::collections::BTreeMap;

fn totals(heading: &str, all: &BTreeMap<String, Totals>) -> String {
    let row = |(name, totals): (&String, &Totals)| {
        let percent = 100 * totals.booked.0 / totals.bookable.0.max(1);
        vec![
            name.clone(),
            totals.cards.to_string(),
            totals.empty_cards.to_string(),
            totals.slices.to_string(),
            format!("{}%", totals.cores_booked / totals.cards.max(1)),
            format!("{} of {} ({percent}%)", totals.booked, totals.bookable),
            totals.largest_slice.to_string(),
        ]
    };
    let header =
        [heading, "CARDS", "EMPTY", "SLICES", "COMPUTE BOOKED", "MEMORY BOOKED", "LARGEST THAT FITS"];
    grid(&header, all.iter().map(row))
}

fn against_quota(booked: impl ToString, quota: Option<impl ToString>) -> String {
    let of_quota = quota.map_or(", no quota".into(), |quota| format!(" of {}", quota.to_string()));
    booked.to_string() + &of_quota
}

fn team_row((namespace, team): (&String, &Team)) -> Vec<String> {
    let (memory, cores) =
        (against_quota(team.memory, team.most_memory), against_quota(team.cores, team.most_cores));
    vec![namespace.clone(), team.pods.to_string(), memory, cores]
}

/// Reasons are long, so each has a line of its own.
fn waiting_lines(pod: &WaitingPod) -> Vec<String> {
    let mut lines =
        vec![format!(" {} has waited {} for {}", pod.name, short(pod.waited_seconds), pod.request)];
    lines.extend(pod.reason.split_terminator(". ").map(|part| format!("   {part}")));
    if !pod.moves.is_empty() {
        let moves = Vec::from_iter(pod.moves.iter().map(|one| format!("{} (to {})", one.pod, one.to_node)));
        lines.push(format!("   It would fit if you moved {}", moves.join(", ")));
    }
    lines.iter().map(|line| plain(line)).collect()
}

/// The totals, the teams and the waiting pods.
pub fn summary(overview: &Overview) -> String {
    let mut parts = vec![totals("MODEL", &overview.models)];
    if !overview.nodes_down.is_empty() {
        parts.push(format!(" ! Not ready, and left out: {}", plain(&overview.nodes_down.join(", "))));
    }
    if !overview.teams.is_empty() {
        parts.push(grid(
            &["NAMESPACE", "PODS", "MEMORY BOOKED", "CORES BOOKED"],
            overview.teams.iter().map(team_row),
        ));
    }
    let mut waiting = Vec::from_iter(overview.waiting.iter().flat_map(waiting_lines));
    match overview.waiting_count - overview.waiting.len() {
        _ if waiting.is_empty() => waiting.push(" No pod waits for a card.".into()),
        0 => {}
        more => waiting.push(format!(" And {more} more.")),
    }
    parts.push(waiting.join("\n"));
    parts.join("\n\n")
}

pub fn nodes(overview: &Overview) -> String {
    totals("NODE", &overview.nodes)
}
