//! What the node has decided for programs under `gpuslice auto` that have not booked yet.

use crate::books::bookkeeper::Books;
use crate::books::ranks::{Cards, Job};
use crate::os::processes::ProcessId;
use gpuslice_allocation::{Amount, Candidate, Occupancy, Verdict, place};

/// In milliseconds. A program that has booked nothing by then may never do so.
const MEMORY: u64 = 60_000;

struct Choice {
    process: ProcessId,
    card: u32,
    amount: Amount,
    made_at: u64,
}

#[derive(Default)]
pub struct Choices {
    /// For programs that name none. They count as if they were booked, so that those which start together get different cards.
    cards: Vec<Choice>,
    /// Of several ranks, as their first found them.
    jobs: Vec<Job>,
}

impl Choices {
    /// By index. None where no card has room. A worker gets its parent's, whose slice it is to share.
    pub fn choose(&mut self, process: ProcessId, candidate: &Candidate, books: &Books) -> Option<u32> {
        let now = candidate.queued_at;
        self.cards.retain(|choice| now < choice.made_at + MEMORY && choice.process.may_be_running());
        let of = |process| self.cards.iter().find(|choice| choice.process == process);
        if let Some(earlier) = process.lineage().find_map(of) {
            return Some(earlier.card);
        }
        let judge = books.judge(now);
        let mut loads = judge.loads();
        for load in &mut loads {
            let index = load.index;
            self.cards
                .iter()
                .filter(|choice| choice.card == index)
                .for_each(|choice| load.add(Occupancy::Open, choice.amount));
        }
        let grant = match &*judge.scheduler(&loads, &[]).judge(candidate) {
            Verdict::Start(grants) => *grants.first()?,
            // At its user's limit it may still look.
            _ => *place(
                &candidate.request,
                &Vec::from_iter(candidate.eligible(&loads).copied()),
                judge.placement(),
            )
            .ok()?
            .first()?,
        };
        let amount = Amount::slice(grant.memory, candidate.request.core).suspendable_if(grant.suspendable);
        self.cards.push(Choice { process, card: grant.card, amount, made_at: now });
        Some(grant.card)
    }

    /// Ranks that are refused end, so a later one would find a smaller job, which might fit and then wait for them.
    pub fn settle(&mut self, process: ProcessId, found: Job) -> Job {
        self.jobs.retain(|job| job.peers.iter().any(ProcessId::may_be_running));
        let covers = |earlier: &Job| match (&earlier.cards, &found.cards) {
            (Cards::These(all), Cards::These(own)) => all.is_superset(own),
            (all, own) => all == own,
        };
        if let Some(earlier) = self.jobs.iter().find(|job| job.peers.contains(&process) && covers(job)) {
            return earlier.clone();
        }
        if found.leader != process {
            self.jobs.push(found.clone());
        }
        found
    }

    pub fn has_settled(&self, process: ProcessId) -> bool {
        self.jobs.iter().any(|job| job.peers.contains(&process))
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.cards.retain(|choice| choice.process != process);
    }
}
