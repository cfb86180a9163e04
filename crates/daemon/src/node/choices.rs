//! The node's decisions for programs under `gpuslice auto` that have not booked yet.

use crate::books::bookkeeper::Books;
use crate::books::ranks::{Cards, Job};
use crate::os::processes::ProcessId;
use gpuslice_allocation::{Amount, Candidate, Occupancy, Verdict, place};

/// How long a choice is kept, in milliseconds. A program that has booked nothing by then may never do so.
const CHOICE_LIFETIME: u64 = 60_000;

struct Choice {
    process: ProcessId,
    uid: u32,
    card: u32,
    amount: Amount,
    made_at: u64,
}

#[derive(Default)]
pub struct Choices {
    /// The cards chosen for programs that name none. They count as booked, so that programs which start together get
    /// different cards.
    cards: Vec<Choice>,
    /// The jobs of several ranks, each as its first rank found it.
    jobs: Vec<Job>,
}

impl Choices {
    /// A user who is on as many cards as they may be, or is about to be, gets one of those.
    fn within_max_cards(&self, candidate: &Candidate, books: &Books) -> Candidate {
        let judge = books.judge(candidate.queued_at);
        let own = books.records().filter(|record| record.uid == candidate.uid);
        let held = own.flat_map(|record| judge.slices_of(record)).map(|(card, _)| card.index);
        let chosen = self.cards.iter().filter(|choice| choice.uid == candidate.uid).map(|choice| choice.card);
        let bits = held.chain(chosen).fold(0, |bits, index| bits | 1u64.checked_shl(index).unwrap_or(0));
        let is_at_limit =
            books.users().max_cards(candidate.uid).is_some_and(|most| bits.count_ones() >= most);
        Candidate {
            eligible: if is_at_limit { candidate.eligible & bits } else { candidate.eligible },
            ..*candidate
        }
    }

    /// Chooses a card for the process, and returns its index. None where no card has room.
    pub fn choose(&mut self, process: ProcessId, candidate: &Candidate, books: &Books) -> Option<u32> {
        let now = candidate.queued_at;
        self.cards.retain(|choice| now < choice.made_at + CHOICE_LIFETIME && choice.process.may_be_running());
        if let Some(earlier) = self.cards.iter().find(|choice| choice.process == process) {
            return Some(earlier.card);
        }
        let candidate = &self.within_max_cards(candidate, books);
        let judge = books.judge(now);
        let mut loads = judge.loads();
        for load in &mut loads {
            let index = load.index;
            for choice in self.cards.iter().filter(|choice| choice.card == index) {
                load.add(Occupancy::Open, choice.amount);
            }
        }
        let grant = match &*judge.scheduler(&loads, &[]).judge(candidate) {
            Verdict::Start(grants) => *grants.first()?,
            // A program whose user is at a limit is still shown a card that has room.
            _ => {
                let eligible = Vec::from_iter(candidate.eligible(&loads).copied());
                let grants = place(&candidate.request, &eligible, judge.placement()).ok()?;
                *grants.first()?
            }
        };
        let amount = Amount::slice(grant.memory, candidate.request.core).suspendable_if(grant.suspendable);
        self.cards.push(Choice { process, uid: candidate.uid, card: grant.card, amount, made_at: now });
        Some(grant.card)
    }

    /// Returns the job as an earlier rank found it, or else remembers the one that this process has `found`.
    ///
    /// Ranks that are refused end. So a later rank would find a smaller job, which might fit and then wait for them.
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
