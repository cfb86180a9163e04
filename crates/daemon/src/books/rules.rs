//! Lists what the settings allow one user, for them to read.

use super::bookkeeper::Books;
use super::limits::holdings;
use gpuslice_admin::api::{Rule, in_words};
use std::collections::BTreeSet;

fn rule(subject: &str, allowed: Option<impl ToString>, held: impl ToString) -> Option<Rule> {
    Some(Rule { subject: subject.into(), allowed: allowed?.to_string(), held: held.to_string() })
}

pub fn rules_of(books: &Books, uid: u32) -> Vec<Rule> {
    let users = books.users();
    let held = holdings(books.records());
    let mut rules = Vec::new();
    for (holder, limits) in users.limits(uid) {
        let whose = users.holders_name(&holder);
        let now = users.held_by(&holder, &held);
        let percent = |core: u32| format!("{core}% of a card");
        rules.push(rule(&format!("Memory of {whose}"), limits.memory, now.memory));
        rules.push(rule(&format!("Compute of {whose}"), limits.core.map(percent), percent(now.core)));
        rules.push(rule(&format!("Slices of {whose}"), limits.slices, now.slices));
    }
    let own = books.records().filter(|record| record.uid == uid && record.kind.container().is_none());
    let cards_held = BTreeSet::from_iter(own.flat_map(|record| &record.slices).map(|slice| &slice.card_uuid));
    let list = |cards: BTreeSet<u32>| Vec::from_iter(cards.iter().map(u32::to_string)).join(",");
    rules.extend([
        rule("Cards at once", users.max_cards(uid), cards_held.len()),
        rule("Which cards", users.cards(uid).map(list), ""),
        rule("Memory without --memory", Some(users.default_memory(uid)), ""),
        rule("Growth of a plain program, on each card", Some(users.auto_memory_limit(uid)), ""),
        rule("Time without --time", users.default_time(uid).map(in_words), ""),
        rule("Longest time of a job", users.max_time(uid).map(in_words), ""),
        rule("Idle time until a job is suspended", users.suspend_idle_after(uid).map(in_words), ""),
        rule("Idle time until a job is ended", users.end_idle_after(uid).map(in_words), ""),
        rule("Slices that last, by `create`", (!users.may_create(uid)).then_some("none"), ""),
        rule("Weight in the queue", Some(users.weight(uid)).filter(|weight| *weight != 1.0), ""),
    ]);
    rules.into_iter().flatten().collect()
}
