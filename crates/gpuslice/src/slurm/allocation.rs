//! Asks `scontrol` what a job has on this node. Slurm's variables cannot tell: a step has its own count, and a job
//! inherits some variables from where it was submitted.

use anyhow::{Context, Result, ensure};
use std::process::Command;

/// A job's `shard` or `mps` units on one node.
#[derive(Debug, PartialEq, Eq)]
pub struct Units {
    pub count: u64,
    /// The units lie on several cards.
    pub is_spread: bool,
}

/// `places` is such as `IDX:0,2-3`, or the units of each card, such as `4/20,0/20`.
fn names_several_cards(places: &str) -> bool {
    match places.strip_prefix("IDX:") {
        Some(indices) => indices.contains([',', '-']),
        None => places.split(',').filter(|place| !place.starts_with("0/")).count() > 1,
    }
}

/// `resources` is such as `nic:1(IDX:0),shard:a100:4(IDX:1)`. Returns None if it has neither `shard` nor `mps`.
fn units_in(resources: &str) -> Result<Option<Units>> {
    let mut entries = resources.split(')').map(|entry| entry.trim_start_matches(','));
    let has_units = |entry: &&str| matches!(entry.split([':', '(']).next(), Some("shard" | "mps"));
    let Some(entry) = entries.find(has_units) else { return Ok(None) };
    let (name, places) = entry.split_once('(').unwrap_or((entry, ""));
    let count = places.strip_prefix("CNT:").or(name.rsplit(':').next()).and_then(|count| count.parse().ok());
    let count = count.with_context(|| format!("cannot read the job's count in {resources:?}"))?;
    Ok(Some(Units { count, is_spread: names_several_cards(places) }))
}

fn scontrol(words: &[&str]) -> Result<String> {
    let output = Command::new("scontrol")
        .args(words)
        .output()
        .context("cannot run scontrol; put it on the prolog's PATH")?;
    ensure!(
        output.status.success(),
        "scontrol has failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Returns the nodes and the resources of each line of details in a job's record.
fn details(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| {
        let nodes = line.trim_start().strip_prefix("Nodes=")?.split(' ').next()?;
        Some((nodes, line.rsplit_once(" GRES=")?.1))
    })
}

/// Picks the job's own record, since for an array's number `scontrol` shows the records of all its tasks.
fn record_of(job: u32, text: &str) -> Option<&str> {
    text.split("\n\n").find(|record| record.trim_start().starts_with(&format!("JobId={job} ")))
}

/// `nodes` is one name, or a list such as `gpu[01-04]`, which only `scontrol` can expand.
fn is_among(node: &str, nodes: &str) -> Result<bool> {
    if nodes == node {
        return Ok(true);
    }
    let names = scontrol(&["show", "hostnames", nodes])?;
    Ok(names.lines().any(|name| name == node))
}

pub fn units_of(job: u32, node: &str) -> Result<Option<Units>> {
    let text = scontrol(&["--details", "show", "job", &job.to_string()])?;
    for (nodes, resources) in details(record_of(job, &text).unwrap_or_default()) {
        if is_among(node, nodes)? {
            return units_in(resources);
        }
    }
    anyhow::bail!("scontrol does not show what job {job} has on {node}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_units_are_read_in_each_form() {
        for (resources, expected) in [
            ("", None),
            ("gpu:1(IDX:0)", None),
            ("shard:4(IDX:1)", Some((4, false))),
            ("nic:2(IDX:0,1),shard:a100:30(IDX:0-1)", Some((30, true))),
            ("shard:4(0/20,4/20)", Some((4, false))),
            ("shard:24(20/20,4/20)", Some((24, true))),
            ("mps(CNT:8)", Some((8, false))),
        ] {
            assert_eq!(
                units_in(resources).unwrap(),
                expected.map(|(count, is_spread)| Units { count, is_spread }),
                "{resources}"
            );
        }
        assert!(units_in("shard:many(IDX:0)").is_err());
    }
}
