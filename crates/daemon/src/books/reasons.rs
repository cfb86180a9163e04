//! Says in words why a job cannot start now, and what would help.

use super::judge::Judge;
use super::limits::allowed_cards;
use super::queue::Waiter;
use crate::tenants::record::Record;
use gpuslice_admin::api;
use gpuslice_allocation::{Candidate, CardLoad, Occupancy, Refusal, Verdict, most_that_fits, place};

const NO_FREE_INSTANCE: &str = "no MIG instance that is large enough is free";
const MOST_HOLDERS_NAMED: usize = 3;
const MOST_WAITERS_SHOWN: usize = 1000;

impl Judge<'_> {
    /// Returns true if the job waits only because of the cards that it names.
    fn fits_elsewhere(&self, Waiter { candidate, named_cards, .. }: &Waiter, loads: &[CardLoad]) -> bool {
        if named_cards.is_none() {
            return false;
        }
        let unbound = Candidate { eligible: allowed_cards(candidate.uid, self.users), ..*candidate };
        let allowed = Vec::from_iter(unbound.eligible(loads).copied());
        place(&candidate.request, &allowed, self.placement()).is_ok()
    }

    /// Names the largest few tenants on these cards, and the user of another daemon that has one of the cards.
    fn holders(&self, cards: &[CardLoad]) -> Option<String> {
        let is_there = |record: &&Record| {
            self.slices_of(record).any(|(card, _)| cards.iter().any(|load| load.index == card.index))
        };
        let mut holders: Vec<&Record> = self.records.values().filter(is_there).collect();
        holders.sort_by_key(|record| std::cmp::Reverse((record.amount().memory, record.amount().core)));
        let mut parts = Vec::new();
        for record in holders.iter().take(MOST_HOLDERS_NAMED) {
            let user = self.users.name(record.uid);
            let share = record.core.map_or(String::new(), |core| format!(" and {core}"));
            parts.push(format!("{} of user {user} holds {}{share}", record.name, record.amount().memory));
        }
        if holders.len() > MOST_HOLDERS_NAMED {
            parts.push(format!("{} more hold the rest", holders.len() - MOST_HOLDERS_NAMED));
        }
        let other_daemon = cards.iter().find_map(|card| match card.occupancy {
            Occupancy::OtherDaemon { uid } => {
                Some(format!("the other daemon is of user {}", self.users.name(uid)))
            }
            _ => None,
        });
        if let Some(other_daemon) = other_daemon {
            parts.push(other_daemon);
        }
        if parts.is_empty() { None } else { Some(parts.join(", ")) }
    }

    /// Suggests the largest request that fits now. None while other jobs wait, since the room may be kept for them.
    fn smaller_request(&self, Waiter { candidate, .. }: &Waiter, loads: &[CardLoad]) -> Option<String> {
        let others_wait = self.queue.iter().nth(1).is_some();
        if others_wait {
            return None;
        }
        let eligible = Vec::from_iter(candidate.eligible(loads).copied());
        let most = most_that_fits(&candidate.request, &eligible)?;
        let mib = most.memory.on_card(Default::default()).0 >> 20;
        let share = most.core.map(|share| format!(" --core {}", share.percent())).unwrap_or_default();
        Some(format!("the most that fits now is --memory {mib}Mi{share}"))
    }

    /// Gives the reason in full, with advice, for the job's own user.
    pub(super) fn explain(&self, waiter: &Waiter, verdict: &Verdict) -> String {
        let loads = self.loads();
        let Verdict::NoRoom(refusal @ Refusal::NoRoom { full, .. }) = verdict else {
            return self.reason(waiter, verdict, &loads);
        };
        if waiter.record.is_isolated {
            let parts = [Some(NO_FREE_INSTANCE.into()), self.holders(full)];
            return Vec::from_iter(parts.into_iter().flatten()).join("; ");
        }
        if let Some(named) = &waiter.named_cards
            && self.fits_elsewhere(waiter, &loads)
        {
            return format!(
                "other cards have room, but the job names only {named:?}; unset CUDA_VISIBLE_DEVICES, or leave out --card. There, {refusal}"
            );
        }
        let parts = [Some(refusal.to_string()), self.holders(full), self.smaller_request(waiter, &loads)];
        Vec::from_iter(parts.into_iter().flatten()).join("; ")
    }

    /// Gives the reason in short, as the list of waiting jobs shows it.
    fn reason(&self, waiter: &Waiter, verdict: &Verdict, loads: &[CardLoad]) -> String {
        match verdict {
            Verdict::Start(_) => "it is about to start".into(),
            Verdict::NoRoom(Refusal::TooFewCards { .. }) => {
                "the cards that suit it are not in service".into()
            }
            Verdict::NoRoom(_) if waiter.record.is_isolated => NO_FREE_INSTANCE.into(),
            Verdict::NoRoom(Refusal::NoRoom { full, .. }) if full.iter().all(|card| card.faulty) => {
                "its cards are out of service".into()
            }
            Verdict::NoRoom(_) if self.fits_elsewhere(waiter, loads) => {
                "it names cards that have no room, though others have".into()
            }
            Verdict::NoRoom(Refusal::NoRoom { full, .. }) if full.iter().all(|card| card.is_drained) => {
                "its cards are drained".into()
            }
            Verdict::NoRoom(_) => "no card has room".into(),
            Verdict::OverLimit(limit) => limit.clone(),
            Verdict::BehindLimit { uid } => {
                format!("an earlier job of user {} waits at a limit that covers both", self.users.name(*uid))
            }
            Verdict::Reserved { uid } => format!(
                "the room is kept for a larger job of user {}, which has waited",
                self.users.name(*uid)
            ),
        }
    }

    pub fn describe_queue(&self) -> Vec<api::Waiting> {
        let loads = self.loads();
        let mut shown = Vec::new();
        self.visit_in_order(|waiter @ Waiter { record, candidate, .. }, verdict| {
            let cards = candidate.request.cards.get();
            let request = match waiter.needs.as_ref().and_then(|needs| needs.isolated) {
                Some(memory) => format!("a MIG instance with {memory}"),
                None if cards > 1 => format!("{} on {cards} cards", candidate.request),
                None => candidate.request.to_string(),
            };
            shown.push(api::Waiting {
                name: record.name.to_string(),
                user: self.users.name(record.uid),
                pid: record.first_process.pid,
                command: record.command.clone(),
                request,
                waited_seconds: self.now.saturating_sub(candidate.queued_at) / 1000,
                reason: self.reason(waiter, &verdict, &loads),
            });
            // Any answer ends the visit.
            (shown.len() == MOST_WAITERS_SHOWN).then_some(())
        });
        shown
    }
}
