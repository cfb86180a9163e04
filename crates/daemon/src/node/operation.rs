//! The calls that only an operator makes: draining cards, choosing their policies, and promoting a waiting job.

use super::{card_changes, coordinator::Node, hardware::Hardware, jobs, settings::Role};
use crate::books::{events::Event, requests::Caller};
use crate::error::Error;
use crate::gpu::cards::{DriverCard, place_in};
use gpuslice_admin::api::DrainRequest;
use gpuslice_timeshare::Policy;
use std::path::PathBuf;

/// Drains or releases cards, or undoes that if the request has no reason. Returns the file that keeps the drains.
pub fn drain(node: &mut Node, request: &DrainRequest, caller: Caller) -> Result<PathBuf, Error> {
    if !caller.is_operator {
        return Err(Error::NotOperator("drain a card, or undo that"));
    }
    if node.life.role == Role::Kubernetes {
        return Err(Error::DrainedByKubectl);
    }
    let reason =
        request.reason.as_ref().map(|reason| format!("{reason:.200}").replace(char::is_control, "?"));
    let Hardware { cards, drains, policies, .. } = &mut node.hardware;
    // A card that is left out has no UUID, but can be released and taken back by its index.
    let is_named = |index: &u32| request.cards.iter().any(|name| name.trim().parse() == Ok(*index));
    let concerns_left_out = request.release || reason.is_none();
    let is_meant = |index: &u32| concerns_left_out && (request.cards.is_empty() || is_named(index));
    let left_out = Vec::from_iter(cards.left_out().keys().copied().filter(is_meant));
    let is_listed = |name: &&String| !name.trim().parse().is_ok_and(|index| left_out.contains(&index));
    let names = Vec::from_iter(request.cards.iter().filter(is_listed).cloned());
    // An empty list of names would stand for all cards.
    let names_only_left_out = names.is_empty() && !request.cards.is_empty();
    let listed = if names_only_left_out { Vec::new() } else { cards.named(&names)? };
    if request.release {
        let is_named_itself = |card: &&&DriverCard| {
            card.parent().is_some()
                && names.iter().any(|name| place_in(name, card.index, &card.uuid).is_some())
        };
        if let Some(card) = listed.iter().find(is_named_itself) {
            let advice = format!(
                "is a MIG instance, and only a real card can be released; name card {}",
                card.address.card
            );
            return Err(Error::UnfitCard(card.index, advice));
        }
        if let Some(card) = listed.iter().find(|card| policies.of(&card.uuid) == Policy::Parallel) {
            return Err(Error::UnfitCard(
                card.index,
                "runs MPS, which keeps it open; first give it another policy".into(),
            ));
        }
        for card in &listed {
            drains.set_released(card.address.card, reason.as_deref());
        }
    } else {
        drains.set(&listed, reason.as_deref());
    }
    for index in left_out {
        drains.set_released(index, reason.as_deref());
    }
    node.reap();
    card_changes::follow_releases(node);
    node.refresh_cards();
    Ok(node.hardware.drains.path.clone())
}

/// MPS is started or ended for a card only while it is empty.
fn check_may_change_mps(node: &Node, card: &DriverCard) -> Result<(), Error> {
    let objection = if node.life.role == Role::Kubernetes {
        "is a Kubernetes node's, whose pods cannot reach MPS"
    } else if card.parent().is_some() {
        "is a MIG instance, for which the daemon runs no MPS"
    } else if node.books.table().cards_in_use().contains(&*card.uuid) {
        "has tenants, and changes to or from the parallel policy only when it is empty; see `gpuslice drain`"
    } else {
        return Ok(());
    };
    Err(Error::UnfitCard(card.index, objection.into()))
}

/// Changes all the cards, or none. Returns the earlier policy of each, by UUID.
pub fn choose_policy(
    node: &mut Node,
    policy: Policy,
    names: &[String],
    uid: u32,
) -> Result<Vec<(String, Policy)>, Error> {
    node.reap();
    let cards = node.hardware.cards.named(names)?;
    let earlier =
        Vec::from_iter(cards.iter().map(|card| (card.uuid.clone(), node.hardware.policies.of(&card.uuid))));
    for (card, (_, old)) in cards.iter().zip(&earlier) {
        if (*old == Policy::Parallel) != (policy == Policy::Parallel) {
            check_may_change_mps(node, card)?;
        }
    }
    node.hardware.policies.choose(policy, &cards, uid);
    node.hardware.announce_policies(node.tenants.arbiter());
    node.refresh_cards();
    jobs::choose_cards_anew(node);
    Ok(earlier)
}

/// Undoes `choose_policy`, whatever has come onto the cards since.
pub fn restore_policies(node: &mut Node, earlier: &[(String, Policy)], uid: u32) {
    let Hardware { cards, policies, .. } = &mut node.hardware;
    for (uuid, policy) in earlier {
        policies.choose(*policy, cards.with_uuid(uuid).as_slice(), uid);
    }
    node.hardware.announce_policies(node.tenants.arbiter());
    node.refresh_cards();
    jobs::choose_cards_anew(node);
}

pub fn promote(node: &mut Node, name: &str, caller: Caller) -> Result<(), Error> {
    if !caller.is_operator {
        return Err(Error::NotOperator("move a job in the queue"));
    }
    let find =
        |node: &Node| node.books.queue().iter().find(|job| job.record.name.to_string() == name).cloned();
    let job = find(node).ok_or_else(|| Error::NotWaiting(name.into()))?;
    node.apply(Event::Promoted(job.id));
    if let Some(promoted) = find(node) {
        node.queue_files().store_change(&promoted)?;
    }
    jobs::serve_queue(node);
    Ok(())
}
