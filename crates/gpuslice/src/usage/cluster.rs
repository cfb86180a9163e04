//! `gpuslice usage --cluster`: the nodes' histories, summed by namespace or by workload.

use super::columns::{Cells, Form, write_csv};
use super::period::Period;
use crate::tables::grid;
use anyhow::Result;
use gpuslice_admin::api::Workload;
use serde::Serialize;
use std::collections::BTreeMap;

const GIB: f64 = (1 << 30) as f64;
const ADVICE_STEP: u64 = 256 << 20;

/// In a sum by namespace, the optional fields are None.
#[derive(Serialize)]
pub struct Line {
    namespace: String,
    workload: Option<String>,
    container: Option<String>,
    model: String,
    whole_cards: bool,
    card_hours_occupied: f64,
    card_hours_booked: f64,
    card_hours_used: f64,
    gib_hours_booked: f64,
    gib_hours_used: f64,
    memory_quota_bytes: Option<u64>,
    memory_peak_bytes: Option<u64>,
    /// The advice is also None if the workload was refused memory, or never took any.
    memory_advised_bytes: Option<u64>,
    memory_refused: Option<bool>,
}

/// The advice is a quarter above the peak, but a workload that has always fitted is not told to grow.
fn advised_bytes(workload: &Workload) -> Option<u64> {
    let peak = workload.memory_peak_bytes;
    if peak == 0 || workload.refused {
        return None;
    }
    let with_margin = peak.saturating_add(peak / 4).checked_next_multiple_of(ADVICE_STEP)?;
    Some(with_margin.min(workload.memory_quota_bytes.max(peak)))
}

impl Line {
    fn of(sum: Workload, by_workload: bool) -> Self {
        let hours = |seconds: f64| seconds / 3600.0;
        Self {
            whole_cards: sum.whole,
            card_hours_occupied: hours(sum.occupied_card_seconds),
            card_hours_booked: hours(sum.booked_card_seconds),
            card_hours_used: hours(sum.used_card_seconds),
            gib_hours_booked: hours(sum.booked_byte_seconds) / GIB,
            gib_hours_used: hours(sum.used_byte_seconds) / GIB,
            memory_quota_bytes: by_workload.then_some(sum.memory_quota_bytes),
            memory_peak_bytes: by_workload.then_some(sum.memory_peak_bytes),
            memory_advised_bytes: advised_bytes(&sum).filter(|_| by_workload),
            memory_refused: by_workload.then_some(sum.refused),
            namespace: sum.namespace,
            workload: by_workload.then_some(sum.name),
            container: by_workload.then_some(sum.container),
            model: sum.model,
        }
    }

    fn cells(&self, form: Form) -> Cells {
        let hours = |hours: f64| Some(form.hours(hours));
        let memory = |bytes: u64| form.memory(bytes);
        let advice = self.memory_refused.map(|was_refused| match self.memory_advised_bytes {
            Some(bytes) => memory(bytes),
            None if form == Form::Csv => String::new(),
            None if was_refused => "more: it was refused".into(),
            None => "nothing: it took none".into(),
        });
        let all = [
            (["namespace", "NAMESPACE"], Some(self.namespace.clone())),
            (["workload", "WORKLOAD"], self.workload.clone()),
            (["container", "CONTAINER"], self.container.clone()),
            (["model", "MODEL"], Some(self.model.clone())),
            (["whole_cards", "WHOLE CARDS"], Some(self.whole_cards.to_string())),
            (["card_hours_occupied", "CARD-H OCCUPIED"], hours(self.card_hours_occupied)),
            (["card_hours_booked", "BOOKED"], hours(self.card_hours_booked)),
            (["card_hours_used", "USED"], hours(self.card_hours_used)),
            (["gib_hours_booked", "GIB-H BOOKED"], hours(self.gib_hours_booked)),
            (["gib_hours_used", "USED"], hours(self.gib_hours_used)),
            (["memory_quota_bytes", "BOOKS"], self.memory_quota_bytes.map(memory)),
            (["memory_peak_bytes", "PEAKS AT"], self.memory_peak_bytes.map(memory)),
            (["memory_advised_bytes", "ASK FOR"], advice),
            (
                ["memory_refused", ""],
                self.memory_refused.filter(|_| form == Form::Csv).map(|flag| flag.to_string()),
            ),
        ];
        form.cells(all)
    }
}

fn sum_up(workloads: impl Iterator<Item = Workload>, by_workload: bool) -> Vec<Line> {
    let mut sums = BTreeMap::<_, Workload>::new();
    for mut workload in workloads {
        if !by_workload {
            workload.name.clear();
            workload.container.clear();
        }
        sums.entry(workload.key()).and_modify(|sum| sum.add(&workload)).or_insert(workload);
    }
    sums.into_values().map(|sum| Line::of(sum, by_workload)).collect()
}

/// Returns the lines, and a notice if nodes are missing from them. `namespace` is the chart's.
pub fn read(
    namespace: Option<&str>,
    Period { since, until }: Period,
    by_workload: bool,
) -> Result<(Vec<Line>, Option<String>)> {
    let answers =
        gpuslice_control_plane::ask_nodes::<Vec<Workload>>(namespace, &format!("usage/{since}/{until}"))?;
    let silent =
        Vec::from_iter(answers.iter().filter_map(|(node, answer)| Some((node, answer.as_ref().err()?))));
    let notice = silent.first().map(|(node, cause)| {
        crate::tables::plain(&format!(
            "{} of {} nodes are left out; {node}: {cause}",
            silent.len(),
            answers.len()
        ))
    });
    let workloads = answers.into_values().filter_map(Result::ok).flatten();
    Ok((sum_up(workloads, by_workload), notice))
}

/// `lines` must not be empty.
pub fn table(lines: &[Line]) -> String {
    let header = Vec::from_iter(lines[0].cells(Form::Table).into_iter().map(|(name, _)| name));
    grid(
        &header,
        lines.iter().map(|line| line.cells(Form::Table).into_iter().map(|(_, cell)| cell).collect()),
    )
}

pub fn csv(lines: &[Line]) -> Result<String> {
    write_csv(lines.iter().map(|line| line.cells(Form::Csv)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_has_a_margin_but_is_never_a_guess() {
        let advise = |(peak, quota, refused): (u64, u64, bool)| {
            let workload = Workload {
                memory_peak_bytes: peak << 20,
                memory_quota_bytes: quota << 20,
                refused,
                ..Workload::default()
            };
            advised_bytes(&workload).map(|bytes| bytes >> 20)
        };
        let cases = [
            (1126, 12288, false),
            (4000, 4096, false),
            (6000, 4096, false),
            (4000, 4096, true),
            (0, 4096, false),
        ];
        assert_eq!(cases.map(advise), [Some(1536), Some(4096), Some(6000), None, None]);
    }
}
