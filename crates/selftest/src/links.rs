//! Reports the links between the machine's cards, as the daemon has read them.

use crate::report::{Report, SKIPPED};
use anyhow::Result;
use gpuslice_admin::api::Card;
use gpuslice_bench::stage::Stage;

const METHOD: &str = "As the daemon reads them from NVML. Compare them with `nvidia-smi topo -m`.";

fn describe(card: &Card, peers: usize) -> String {
    let links = Vec::from_iter(card.links.iter().map(|(index, link)| format!("{link} to {index}")));
    let node = card.numa_node.map_or("not known".into(), |node| node.to_string());
    let known = format!("NUMA node {node}; {}", links.join(", "));
    match links.len() {
        0 => format!("{SKIPPED}, as NVML tells none of its links; NUMA node {node}"),
        count if count < peers => {
            format!("{SKIPPED}, as NVML tells only {count} of its {peers} links: {known}")
        }
        _ => known,
    }
}

pub fn record(stage: &Stage, report: &mut Report) -> Result<()> {
    report.table("Links between cards", METHOD, ["Card", "Result"])?;
    let cards = &stage.status.cards;
    if cards.len() < 2 {
        return report.record("All", Some(Ok(format!("{SKIPPED}, as the machine has one card"))));
    }
    for card in cards {
        report.record(&card.index.to_string(), Some(Ok(describe(card, cards.len() - 1))))?;
    }
    Ok(())
}
