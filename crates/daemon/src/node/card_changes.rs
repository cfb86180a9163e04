//! Follows what is done to the cards while the daemon runs: compute modes, MPS, MIG, and releases.

use super::{coordinator::Node, jobs};
use crate::gpu::cards::Changes;
use crate::gpu::sharing::Sharing;
use std::collections::BTreeSet;

/// Announces the cards that have come or gone, and brings the tenants and the waiting jobs in step with them.
pub fn follow_list(node: &mut Node, Changes { come, gone }: Changes) {
    if come.is_empty() && gone.is_empty() {
        return;
    }
    let notices = &node.watch.notices;
    for card in &gone {
        notices.of_node(
            "GPUWithdrawn",
            format!("card {} ({}) is no longer offered", card.index, card.name),
            false,
        );
    }
    for card in &come {
        let news = if card.parent().is_some() {
            format!("is new: {}", card.name)
        } else {
            "is in service again".into()
        };
        notices.of_node("GPURecovered", format!("card {} {news}", card.index), false);
    }
    node.hardware.announce_policies(node.tenants.arbiter());
    node.tenants.driver_limits_mut().follow_cards(&node.hardware.cards);
    for card in gone.iter().chain(&come) {
        node.tenants.reschedule(&card.uuid, &node.hardware.cards);
    }
    node.refresh_cards();
    jobs::choose_cards_anew(node);
}

/// Lets go of each real card that is to be released, once nothing is booked on it.
pub fn follow_releases(node: &mut Node) {
    let cards = &node.hardware.cards;
    let released = cards.library().released();
    let mut wanted = node.hardware.drains.released();
    if node.hardware.is_being_divided {
        wanted.extend(cards.list().iter().filter(|card| card.has_mig).map(|card| card.address.card));
        wanted.extend(cards.left_out().keys());
    }
    if wanted == released {
        return;
    }
    let in_use = node.books.table().cards_in_use();
    let busy = cards.list().iter().filter(|card| in_use.contains(&*card.uuid)).map(|card| card.address.card);
    let wanted = &wanted - &BTreeSet::from_iter(busy);
    let changes = node.hardware.cards.release(wanted);
    follow_list(node, changes);
}

/// Takes each card's compute mode, and the state of its MPS, from the latest survey.
pub fn follow_sharing(node: &mut Node) {
    let survey = &node.watch.survey;
    let known = node.watch.auditor.processes();
    node.tenants.signals().follow(survey.mps.values());
    let mut has_changed = false;
    for card in node.hardware.cards.list() {
        let old = node.hardware.sharing_of(card);
        let pids = survey.processes_on(card.index).iter().map(|process| process.pid);
        let of_tenants = pids.filter(|&pid| known.get(pid).is_some());
        let mps_runs_all = match survey.mps.get(&card.index) {
            Some(mps) => mps.runs().then(|| mps.runs_all(of_tenants)),
            None => old.mps_runs_all,
        };
        let new = Sharing { mode: survey.modes.get(&card.index).copied().unwrap_or(old.mode), mps_runs_all };
        if new.mode != old.mode {
            let message = format!("card {} has the {} compute mode", card.index, new.mode);
            node.watch.notices.of_node("GPUComputeMode", message, false);
        }
        has_changed |= new != old;
        node.hardware.sharing.insert(card.uuid.clone(), new);
    }
    if has_changed {
        node.hardware.announce_policies(node.tenants.arbiter());
        node.refresh_cards();
        jobs::choose_cards_anew(node);
    }
}
