//! How a card divides its time between processes. Time is computed from the clock, not burned.

use crate::behaviour::Behaviour;
use crate::capacity::SEATS;
use crate::clock::Nanos;
use crate::os::raise;
use std::ops::Range;

/// So many of the card's last spells of work are remembered, to date events by.
const SPELLS: usize = 4096;

/// A process's work is one queue, measured in card time since the card was made.
#[repr(C)]
#[derive(Clone, Copy)]
struct Queue {
    submitted: Nanos,
    served: Nanos,
}

/// A stretch of one process's work without a gap.
#[repr(C)]
#[derive(Clone, Copy)]
struct Spell {
    client: usize,
    /// The queue's `served` at the spell's start.
    served: Nanos,
    /// How far the clock was ahead of `served`.
    lag: Nanos,
}

#[repr(C)]
pub struct Timeline {
    clock: Nanos,
    current: usize,
    switch_left: Nanos,
    slice_left: Nanos,
    clients: u64,
    busy_total: Nanos,
    pub behaviour: Behaviour,
    /// The state of a random generator. It stands in for the kernels' data, where their times vary.
    random: u64,
    queues: [Queue; SEATS],
    spell_count: u64,
    spells: [Spell; SPELLS],
}

impl Timeline {
    /// Makes the timeline of an idle card that is on no board.
    pub fn new(behaviour: Behaviour) -> Box<Self> {
        // SAFETY: a timeline is made of integers. It is too large to be built on the stack.
        #[allow(unsafe_code)]
        let mut timeline = unsafe { Box::<Self>::new_zeroed().assume_init() };
        timeline.behaviour = behaviour;
        timeline
    }

    pub fn advance(&mut self, now: Nanos) {
        while self.clock < now {
            let Self { clock, current, switch_left, slice_left, busy_total, .. } = *self;
            let span = now.saturating_sub(clock);
            let Queue { submitted, served } = self.queues[current];
            let run = slice_left.min(submitted.saturating_sub(served)).min(span);
            if switch_left > 0 {
                self.switch_left = switch_left.saturating_sub(span);
                raise(&mut self.clock, clock + switch_left.min(span));
            } else if run > 0 {
                self.note_spell();
                self.slice_left = slice_left - run;
                raise(&mut self.queues[current].served, served + run);
                raise(&mut self.busy_total, busy_total + run);
                raise(&mut self.clock, clock + run);
            } else {
                let has_work = self.start_slice();
                if !has_work {
                    raise(&mut self.clock, now);
                }
            }
        }
    }

    /// The newest spell comes first.
    fn spells(&self) -> impl Iterator<Item = &Spell> {
        let count = self.spell_count as usize;
        (count.saturating_sub(SPELLS)..count).rev().map(|spell| &self.spells[spell % SPELLS])
    }

    fn note_spell(&mut self) {
        let client = self.current;
        let served = self.served(client);
        let lag = self.clock.wrapping_sub(served);
        if self.spells().next().is_none_or(|last| (last.client, last.lag) != (client, lag)) {
            let count = self.spell_count;
            self.spells[count as usize % SPELLS] = Spell { client, served, lag };
            raise(&mut self.spell_count, count + 1);
        }
    }

    /// Gives the card to the next process with work, and returns whether there is one. A context that runs dry
    /// gives up the rest of its time slice.
    fn start_slice(&mut self) -> bool {
        let clients = self.clients as usize;
        let mut order = (1..=clients).map(|step| (self.current + step) % clients);
        let Some(next) = order.find(|&client| self.backlog(client) > 0) else { return false };
        self.switch_left = match self.backlog(self.current) {
            _ if next == self.current => 0,
            0 => self.behaviour.switch,
            _ => self.behaviour.preemption,
        };
        self.slice_left = self.behaviour.time_slice;
        self.current = next;
        true
    }

    /// Returns the value that `served` has once this work is done.
    pub fn submit(&mut self, client: usize, work: Nanos) -> Nanos {
        raise(&mut self.clients, client as u64 + 1);
        self.queues[client].submitted += work;
        self.queues[client].submitted
    }

    /// Adds a kernel of `time` on average, to a stream whose work ends at `tail`. Returns the part of
    /// the process's queue that it adds, and the position at which it ends.
    pub fn submit_kernel(&mut self, client: usize, tail: Nanos, time: Nanos) -> (Range<Nanos>, Nanos) {
        let time = self.vary(time);
        let Queue { submitted, served } = self.queues[client];
        let ahead = if self.behaviour.side_by_side == 0 { submitted } else { tail };
        let start = ahead.max(served + self.behaviour.start);
        let end = start + time;
        let last = self.submit(client, end.saturating_sub(submitted));
        (start.max(submitted)..last, end)
    }

    /// Draws a kernel's time, evenly between its shortest and its longest run.
    fn vary(&mut self, mean: Nanos) -> Nanos {
        self.random = self.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        let shortest = 2 * mean / (self.behaviour.spread + 1);
        shortest + (self.random >> 16) % (2 * (mean - shortest) + 1)
    }

    /// The position of a timed event on a stream whose work ends at `tail`. The card writes the time,
    /// so the event waits for its process to be switched in.
    pub fn submit_stamp(&mut self, client: usize, tail: Nanos) -> Nanos {
        let Queue { submitted, served, .. } = self.queues[client];
        if tail.max(served) < submitted {
            return tail.max(served + 1);
        }
        self.submit(client, self.behaviour.event)
    }

    /// Returns the time at which `served` reached `position`. Documented: two events span all the time between them.
    pub fn reached_at(&self, client: usize, position: Nanos) -> Option<Nanos> {
        if self.served(client) < position {
            return None;
        }
        let spell = self.spells().find(|spell| spell.client == client && spell.served < position);
        Some(spell.map_or(self.clock, |spell| position.wrapping_add(spell.lag)))
    }

    pub fn served(&self, client: usize) -> Nanos {
        self.queues[client].served
    }

    pub fn backlog(&self, client: usize) -> Nanos {
        self.queues[client].submitted.saturating_sub(self.queues[client].served)
    }

    pub fn busy_total(&self) -> Nanos {
        self.busy_total
    }

    pub fn abandon(&mut self, client: usize) {
        self.queues[client].served = self.queues[client].submitted;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROS: Nanos = 1_000;
    const USUAL: Behaviour = Behaviour::USUAL;
    const SPAN: Nanos = 4_000_000 * MICROS;

    /// Percentages of the card, where `feed` says how much each of two processes submits now.
    fn shares(mut feed: impl FnMut(&Timeline, usize) -> Nanos) -> [f64; 2] {
        let mut card = Timeline::new(USUAL);
        for now in (0..SPAN).step_by(10_000) {
            card.advance(now);
            for client in 0..2 {
                let work = feed(&card, client);
                card.submit(client, work);
            }
        }
        [0, 1].map(|client| card.served(client) as f64 * 100.0 / SPAN as f64)
    }

    const KERNELS: [Nanos; 2] = [20_000 * MICROS, 200 * MICROS];

    #[test]
    fn a_pair_of_events_spans_its_own_cost_and_the_time_switched_out() {
        let span = |neighbours_work| {
            let mut card = Timeline::new(USUAL);
            let start = card.submit_stamp(0, 0);
            let tail = card.submit(0, 3000 * MICROS);
            let end = card.submit_stamp(0, tail);
            card.advance(MICROS);
            card.submit(1, neighbours_work);
            assert_eq!(card.reached_at(0, end), None);
            card.advance(SPAN);
            card.reached_at(0, end).unwrap() - card.reached_at(0, start).unwrap()
        };
        assert_eq!(span(0), 3000 * MICROS + USUAL.event);
        assert_eq!(span(500 * MICROS), 3500 * MICROS + USUAL.event + USUAL.preemption + USUAL.switch);
    }

    #[test]
    fn a_kernels_end_follows_the_cards_behaviour() {
        let second_end = |line: &str| {
            let mut card = Timeline::new(line.parse().unwrap());
            card.submit_kernel(0, 0, 100 * MICROS);
            card.submit_kernel(0, 0, 30 * MICROS).1 / MICROS
        };
        assert_eq!(["usual", "slow-starts", "side-by-side"].map(second_end), [130, 135, 30]);
    }

    #[test]
    fn uneven_kernels_keep_their_mean() {
        let mut card = Timeline::new("uneven-kernels".parse().unwrap());
        let times: Vec<Nanos> = (0..10_000).map(|_| card.vary(100)).collect();
        assert_eq!((times.iter().min(), times.iter().max()), (Some(&40), Some(&160)));
        assert!(times.iter().sum::<Nanos>().abs_diff(1_000_000) < 10_000);
    }

    #[test]
    fn one_context_gets_the_whole_card() {
        let [got, _] =
            shares(|card, client| if client == 0 && card.backlog(0) < KERNELS[1] { KERNELS[1] } else { 0 });
        assert!(got > 99.9, "{got}");
    }

    #[test]
    fn two_busy_contexts_get_equal_time_and_lose_a_tenth() {
        let [long, mid] =
            shares(
                |card, client| if card.backlog(client) < 50 * KERNELS[client] { KERNELS[client] } else { 0 },
            );
        assert!((long - mid).abs() < 0.5 && (89.0..=90.0).contains(&(long + mid)), "{long} and {mid}");
    }

    /// The scheme that gave 75.6 and 17.0 for 70 and 30 on an H200: paced queues, gates that are
    /// open together, and each of two busy tenants charged half.
    #[test]
    fn turns_that_overlap_fail_as_on_a_card() {
        let mut credit = [0.0; 2];
        let [long, mid] = shares(|card, client| {
            let busy = (0..2).filter(|&client| card.backlog(client) > 0).count() as f64;
            credit[client] += [0.7, 0.3][client] - if card.backlog(client) > 0 { 1.0 / busy } else { 0.0 };
            // One long kernel in flight, or two batches of two short ones.
            let batch = KERNELS[client] * [1, 2][client];
            let has_room = card.backlog(client) <= [0, batch][client];
            if credit[client] > 0.0 && has_room { batch } else { 0 }
        });
        assert!((long - 75.6).abs() < 4.0 && (mid - 17.0).abs() < 1.0, "{long} and {mid}");
    }
}
