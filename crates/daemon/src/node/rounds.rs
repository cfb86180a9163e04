//! The work that the node does without being asked by a user.

use super::coordinator::Node;
use super::{card_changes, growth, jobs, moves, stopping};
use crate::audit::survey::{Answers, Questions};
use crate::books::events::Event;
use crate::config::file::Config;
use crate::tenants::tenant::Tenant;
use gpuslice_timeshare::Rules;
use std::mem;

fn check_health(node: &mut Node) {
    let notices = &node.watch.notices;
    for (card, fault) in node.hardware.health.check(&node.hardware.cards, notices) {
        let message = format!("is on card {}, which is out of service: {fault}", card.index);
        for record in node.tenants.iter().map(Tenant::record) {
            if record.slice_on(&card.uuid).is_some() {
                notices.of_tenant(record, "GPULost", message.clone());
            }
        }
        if let Some(holder) = node.pods.holder(node.books.table(), &card.uuid) {
            notices.of_container(&holder, "GPULost", &message);
        }
    }
    node.tenants.tell_of_faults(|slice| node.hardware.fault_of(slice));
}

/// The periodic work that needs no answer from NVML. Slow checks that seldom find anything are made only `thoroughly`.
pub fn keep_house(node: &mut Node, thoroughly: bool) {
    node.tenants.mend(&node.hardware.cards, thoroughly);
    check_health(node);
    if thoroughly || node.tenants.any_may_have_ended() {
        node.reap();
    }
    stopping::carry_on(node);
    moves::pin(node);
    growth::take_back(node);
    // The driver refuses a limit below the present use, so it may have to be asked again.
    for tenant in node.tenants.iter() {
        // Nothing here waits for the driver's answers.
        node.limit_tenant_in_driver(tenant);
    }
    card_changes::follow_releases(node);
    let parallel_cards = node.hardware.policies.parallel_cards();
    if thoroughly && !parallel_cards.is_empty() {
        // Nobody waits for the outcome. An MPS that does not start is tried again in the next thorough round.
        drop(node.hardware.mps.follow(parallel_cards));
    }
    node.watch.announcer.announce(&node.tenants, &node.watch.notices);
    if node.watch.recorder.is_sample_due() {
        node.sample();
    }
    node.note_idle_tenants();
    stopping::delete_expired(node);
    node.watch.recorder.flush_if_due();
    node.drop_ended_jobs(1, thoroughly);
    node.follow_books();
}

/// The periodic work that follows a survey.
pub fn audit(node: &mut Node, thoroughly: bool) {
    let watch = &mut node.watch;
    let cards = &node.hardware.cards;
    watch.auditor.run(&watch.survey, cards, &mut node.tenants, node.books.table(), &node.directory);
    if thoroughly && node.hardware.proofs.wants_overbooking() {
        node.prove_cards();
    }
    if thoroughly {
        node.prove_driver_limits();
    }
    jobs::serve_queue(node);
}

/// Puts a survey's questions to the cards. Only a thorough survey asks which cards there are.
pub fn begin_survey(node: &Node, thoroughly: bool) -> Questions {
    let samples_since = |card| node.watch.auditor.wants_samples_since(card);
    Questions::put(&node.hardware.cards, &node.tenants, thoroughly, samples_since)
}

pub fn finish_survey(node: &mut Node, mut answers: Answers) {
    for (card, samples) in answers.take_samples() {
        node.watch.auditor.set_samples(card, samples);
    }
    let descriptions = mem::take(&mut answers.descriptions);
    node.watch.survey = answers.into_survey(&node.tenants);
    card_changes::follow_sharing(node);
    let changes = node.hardware.cards.take_in(descriptions);
    card_changes::follow_list(node, changes);
}

/// Applies the settings that can change while the daemon runs. With a `problem` alone, they stay as they are.
pub fn configure(node: &mut Node, config: Option<Config>, problem: Option<String>) {
    if let Some(config) = config {
        let rules = Rules { policy: config.policy.unwrap_or_default(), ..Rules::default() };
        node.hardware.set_default_rules(rules, node.tenants.arbiter());
        node.watch.auditor.set_on_violation(config.on_violation.unwrap_or_default());
        node.set_overbooking(config.overbook.unwrap_or_default());
        node.directory.expire();
        node.refresh_users(None);
        node.apply(Event::Configured(Box::new(config)));
    }
    if let Some(problem) = &problem {
        tracing::error!("{problem}");
    }
    node.watch.settings_problem = problem;
}

/// Writes the daemon's files again, after the state folder was removed.
pub fn put_back_files(node: &mut Node) {
    // A file that cannot be written must not keep the others from coming back. This daemon runs on without it.
    let _ = node.tenants.storage().note_runtime_folder();
    node.tenants.mend(&node.hardware.cards, true);
    for tenant in node.tenants.iter() {
        // If this fails, `mend` tries a missing record again, and logs the cause.
        let _ = tenant.save();
    }
    for job in node.books.queue().iter() {
        // The job keeps its place in the books, even if its file cannot be written.
        let _ = node.queue_files().store(job);
    }
    node.hardware.policies.save();
    node.hardware.drains.save();
    node.hardware.health.save_again();
    node.pods.save_again();
}
