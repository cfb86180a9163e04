//! The cluster at a glance, for `status --cluster` and `top --cluster`.

use crate::tables::{grid, plain};
use crate::times::short;
use gpuslice_allocation::Bytes;
use gpuslice_control_plane::{ClusterStatus, Overview, Team, Totals, WaitingPod};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// At this width nothing is wrapped or shortened.
pub const ANY_WIDTH: usize = usize::MAX;
const SHORTEST_NAME: usize = 9;

/// Cuts the middle out of a long name, since the pods of one workload and the nodes of one pool differ at the end.
pub fn shortened(name: &str, width: usize) -> String {
    let letters: Vec<char> = plain(name).chars().collect();
    if letters.len() <= width {
        return letters.iter().collect();
    }
    let head = width / 3;
    let tail = width - head - 1;
    let start = String::from_iter(&letters[..head]);
    let end = String::from_iter(&letters[letters.len() - tail..]);
    format!("{start}~{end}")
}

/// Returns a table whose names, in the first column, are shortened until the figures fit in `width`.
fn grid_within(width: usize, header: &[&str], mut rows: Vec<Vec<String>>) -> String {
    let widest_line = grid(header, rows.iter().cloned()).lines().map(|line| line.chars().count()).max();
    let excess = widest_line.unwrap_or(0).saturating_sub(width);
    let widest_name = rows.iter().map(|row| row[0].chars().count()).max().unwrap_or(0);
    for row in &mut rows {
        row[0] = shortened(&row[0], widest_name.saturating_sub(excess).max(SHORTEST_NAME));
    }
    grid(header, rows.into_iter())
}

/// Breaks the text into lines between words. Later lines are indented further.
fn wrapped(indent: &str, text: &str, width: usize) -> String {
    let text = plain(text);
    let mut words = text.split(' ');
    let mut lines = Vec::new();
    let mut line = format!("{indent}{}", words.next().unwrap_or_default());
    for word in words {
        if line.chars().count() + 1 + word.chars().count() > width {
            lines.push(line);
            line = format!("{indent} ");
        }
        line = format!("{line} {word}");
    }
    lines.push(line);
    lines.join("\n")
}

fn totals(heading: &str, all: &BTreeMap<String, Totals>, width: usize) -> String {
    let gib = |bytes: Bytes| bytes.0 as f64 / f64::from(1 << 30);
    let row = |(name, totals): (&String, &Totals)| {
        let percent = 100 * totals.booked.0 / totals.bookable.0.max(1);
        vec![
            name.clone(),
            totals.cards.to_string(),
            totals.empty_cards.to_string(),
            totals.slices.to_string(),
            format!("{}%", totals.cores_booked / totals.cards.max(1)),
            format!("{:.0}/{:.0} ({percent}%)", gib(totals.booked), gib(totals.bookable)),
            totals.largest_slice.to_string(),
        ]
    };
    let header = [heading, "CARDS", "EMPTY", "SLICES", "COMPUTE", "GIB BOOKED", "LARGEST FIT"];
    grid_within(width, &header, all.iter().map(row).collect())
}

fn against_quota(booked: impl ToString, quota: Option<impl ToString>) -> String {
    let of_quota = quota.map_or(", no quota".into(), |quota| format!(" of {}", quota.to_string()));
    booked.to_string() + &of_quota
}

fn team_row((namespace, team): (&String, &Team)) -> Vec<String> {
    let memory = against_quota(team.memory, team.most_memory);
    let cores = against_quota(team.cores, team.most_cores);
    vec![namespace.clone(), team.pods.to_string(), memory, cores]
}

/// Reasons are long, so each has a line of its own.
fn waiting_lines(pod: &WaitingPod, width: usize) -> Vec<String> {
    let first = format!("{} has waited {} for {}", pod.name, short(pod.waited_seconds), pod.request);
    let mut lines = vec![wrapped(" ", &first, width)];
    lines.extend(pod.reason.split_terminator(". ").map(|part| wrapped("   ", part, width)));
    if !pod.moves.is_empty() {
        let moves = Vec::from_iter(pod.moves.iter().map(|one| format!("{} (to {})", one.pod, one.to_node)));
        lines.push(wrapped("   ", &format!("It would fit if you moved {}", moves.join(", ")), width));
    }
    lines
}

/// The totals, the teams and the waiting pods.
pub fn summary(overview: &Overview, width: usize) -> String {
    let mut parts = vec![totals("MODEL", &overview.models, width)];
    if !overview.nodes_down.is_empty() {
        parts.push(wrapped(
            " ",
            &format!("! Not ready, and left out: {}", overview.nodes_down.join(", ")),
            width,
        ));
    }
    if let Some(cause) = &overview.claims_error {
        parts.push(wrapped(" ", &format!("! Claims are left out below: {cause}"), width));
    }
    if !overview.teams.is_empty() {
        let header = ["NAMESPACE", "PODS", "MEMORY BOOKED", "CORES BOOKED"];
        parts.push(grid_within(width, &header, overview.teams.iter().map(team_row).collect()));
    }
    let mut waiting = Vec::from_iter(overview.waiting.iter().flat_map(|pod| waiting_lines(pod, width)));
    let more = overview.waiting_count - overview.waiting.len();
    if waiting.is_empty() {
        waiting.push(" No pod waits for a card.".into());
    } else if more > 0 {
        waiting.push(format!(" And {more} more."));
    }
    parts.push(waiting.join("\n"));
    parts.join("\n\n")
}

/// The summary, and a line for each node.
pub fn with_nodes(overview: &Overview, width: usize) -> String {
    format!("{}\n\n{}", summary(overview, width), totals("NODE", &overview.nodes, width))
}

/// The list that `status --cluster --json` prints.
pub fn node_entries(cluster: &ClusterStatus) -> Value {
    let entries = cluster.nodes.iter().map(|(node, status)| {
        let totals = cluster.overview.as_ref().ok().and_then(|overview| overview.nodes.get(node));
        json!({"node": node, "status": status.as_ref().ok(), "error": status.as_ref().err(), "totals": totals})
    });
    entries.collect()
}
