//! How a node reports the memory that programs outside gpuslice hold.

use gpuslice_allocation::{Bytes, Card, CardLoad};
use gpuslice_kubernetes::CardReport;
use std::collections::BTreeSet;

const CARD_MIB: u32 = 14866;

fn reported_mib(held_mib: u32) -> u32 {
    let empty = CardLoad::empty(0, Bytes::mib(CARD_MIB.into()));
    let load = CardLoad { foreign: Bytes::mib(held_mib.into()), ..empty };
    CardReport::from(Card { uuid: "GPU-0".into(), model: "T4".into(), load }).taken_mib
}

#[test]
fn it_is_rounded_up_by_at_most_a_quarter_and_never_past_the_card() {
    for held in 0..=CARD_MIB {
        let most = (held + held / 4).min(CARD_MIB);
        assert!((held..=most).contains(&reported_mib(held)), "{held} MiB");
    }
}

#[test]
fn a_program_that_grows_eightfold_changes_the_report_a_dozen_times() {
    let reports = BTreeSet::from_iter((1025..=8192).map(reported_mib));
    assert!(reports.len() <= 12, "{} reports", reports.len());
}
