//! Turns the marks that the card has reached into charges and estimates.

use super::batch::{Batch, Kind, Lane};
use super::charges::Charges;
use super::residency::REACH;
use super::shared::Shared;
use super::stall::Stall;
use super::{Context, Event, Stream};
use crate::tuning::{BATCH, FIRST_TRICKLE, PATIENCE, PROMPT, REST, SAMPLE_PERIOD};
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::{MICROS, Nanos};

/// No launch is free.
const SHORTEST_KERNEL: Nanos = MICROS;

/// A stream of the program's, or None for the probes.
pub(super) type Source = Option<Stream>;

/// The pending events of one context, in the order in which each source reaches them.
pub(super) struct Reading {
    pub context: Context,
    pub anchor: Option<Event>,
    pub queues: Vec<(Source, Vec<Event>)>,
}

/// The next event of `source` has been reached, so long after the answer before it.
pub(super) struct Answer {
    pub context: Context,
    pub source: Source,
    pub since_anchor: Option<i64>,
}

/// A batch that has been on the card since the last look.
struct Run {
    stream: Stream,
    batch: Batch,
    began_at: Nanos,
    until: Nanos,
    has_ended: bool,
    /// Its part of the time since then.
    solid: Nanos,
}

impl Charges {
    /// `end_look` must follow, unless it gives None.
    pub(super) fn begin_look(&mut self) -> Option<Vec<Reading>> {
        if self.readers > 0 {
            return None;
        }
        self.readers += 1;
        self.lanes.values_mut().flat_map(|lane| &mut lane.marked).for_each(|batch| batch.was_listed = true);
        let is_used = |context: Context| {
            self.lanes.iter().any(|(stream, lane)| stream.context == context && !lane.marked.is_empty())
        };
        let live = self.events.iter().filter(|(context, events)| {
            !events.is_suspended && (!events.probes.is_empty() || is_used(**context))
        });
        let readings = live.map(|(&context, events)| {
            let lanes = self
                .lanes
                .iter()
                .filter(|(stream, lane)| stream.context == context && !lane.marked.is_empty());
            let marks = lanes
                .map(|(&stream, lane)| (Some(stream), lane.marked.iter().map(|batch| batch.event).collect()));
            // Probes come first, so that a mark that is pending afterwards was overtaken.
            let probes = (None, events.probes.iter().map(|(event, _)| *event).collect());
            Reading {
                context,
                anchor: events.clock.anchor(),
                queues: [probes].into_iter().chain(marks).collect(),
            }
        });
        Some(readings.collect())
    }

    pub(super) fn end_look(&mut self, shared: &Shared, look: Range<Nanos>, answers: &[Answer]) {
        self.readers = self.readers.saturating_sub(1);
        self.company = shared.company();
        let mut runs: Vec<Run> = Vec::new();
        let mut probe = None;
        for answer in answers {
            match answer.source {
                Some(stream) => runs.extend(self.take_ended(stream, answer, look.end)),
                None => probe = self.take_probe(answer, look.end).or(probe),
            }
        }
        self.take_running(look.start, &mut runs);
        let overtook = |run: &Run, probe: &Range<Nanos>| {
            run.batch.recorded_at < probe.start && run.until > probe.end + PROMPT
        };
        if probe.is_some_and(|probe| runs.iter().any(|run| overtook(run, &probe))) {
            let doubted = self.residency.note_overtaking(look.end);
            shared.refund(doubted);
            shared.usage.excused.fetch_add(doubted, Relaxed);
        }
        self.count(shared, &mut runs, look.start);
        let oldest_running = runs
            .iter()
            .filter(|run| !run.has_ended && run.batch.launches > 0)
            .map(|run| run.batch.number)
            .min();
        let last_end = runs.iter().filter(|run| run.has_ended).map(|run| run.until).max();
        for mut run in runs {
            self.charge(shared, &mut run);
            if run.has_ended {
                self.learn(&run, oldest_running.is_some_and(|oldest| oldest < run.batch.number));
            } else {
                self.lanes.entry(run.stream).or_default().marked.push_front(run.batch);
            }
        }
        self.lanes.retain(|_, lane| !lane.is_empty());
        self.forecast(look.start, last_end);
        self.find_stall(shared, look.start);
        self.publish(shared, look.end);
    }

    fn date(&mut self, answer: &Answer, event: Event, within: Range<Nanos>) -> Option<Nanos> {
        let events = self.events.get_mut(&answer.context)?;
        events.spare.extend(events.clock.anchor());
        Some(events.clock.date(event, answer.since_anchor, within))
    }

    /// Returns the time from its call until it was reached.
    fn take_probe(&mut self, answer: &Answer, now: Nanos) -> Option<Range<Nanos>> {
        let (event, call) = self.events.get_mut(&answer.context)?.probes.pop_front()?;
        let reached_at = self.date(answer, event, call.start..now)?;
        self.residency.note_reached(call.end, reached_at);
        Some(call.start..reached_at)
    }

    fn take_ended(&mut self, stream: Stream, answer: &Answer, now: Nanos) -> Option<Run> {
        let batch = self.lanes.get_mut(&stream)?.marked.pop_front()?;
        let earliest = batch.recorded_at.max(batch.pending_at.saturating_sub(PROMPT / 2));
        let until = self.date(answer, batch.event, earliest..now)?;
        let lane = self.lanes.get_mut(&stream)?;
        let began_at = core::mem::replace(&mut lane.reached_at, until).max(batch.opened_at);
        (lane.marked_launches, lane.is_parked) = (lane.marked_launches.saturating_sub(batch.launches), false);
        Some(Run { stream, batch, began_at, until, has_ended: true, solid: 0 })
    }

    /// Takes each stream's first pending batch, unless it was marked after the look began.
    fn take_running(&mut self, now: Nanos, runs: &mut Vec<Run>) {
        let is_read =
            |stream: &Stream| self.events.get(&stream.context).is_some_and(|events| !events.is_suspended);
        for (&stream, lane) in self.lanes.iter_mut().filter(|(stream, _)| is_read(stream)) {
            let Some(mut batch) = lane.marked.pop_front() else { continue };
            if !batch.was_listed {
                lane.marked.push_front(batch);
                continue;
            }
            let began_at = lane.reached_at.max(batch.opened_at);
            batch.pending_at = now;
            lane.is_parked = batch.kind == Kind::Obstacle && now.saturating_sub(began_at) > PATIENCE;
            runs.push(Run { stream, batch, began_at, until: now, has_ended: false, solid: 0 });
        }
    }

    /// Shares out the time in which some stream surely had work. The batch that began first gets it.
    fn count(&mut self, shared: &Shared, runs: &mut [Run], now: Nanos) {
        let counted_until = self.counted_until;
        let from = |run: &Run| run.batch.solid_from.max(run.began_at);
        runs.sort_unstable_by_key(|run| (from(run).max(counted_until), run.batch.number));
        for run in runs.iter_mut().filter(|run| run.batch.launches > 0) {
            let from = from(run);
            run.solid = run.until.saturating_sub(from.max(self.counted_until));
            run.batch.loose.get_or_insert(from.saturating_sub(run.began_at));
            run.batch.solid_from = from.max(run.until);
            self.counted_until = self.counted_until.max(run.until);
        }
        let solid = runs.iter().map(|run| run.solid).sum();
        let oldest_probe =
            self.events.values().filter_map(|events| events.probes.front()).map(|(_, call)| call.end).min();
        let (looked_at, grace) = (core::mem::replace(&mut self.looked_at, now), self.grace());
        let mut away = self.residency.away(
            looked_at..now,
            solid,
            now.saturating_sub(oldest_probe.unwrap_or(now)),
            grace,
        );
        shared.usage.excused.fetch_add(away, Relaxed);
        let is_unwatched = self.company > 0 && now.saturating_sub(looked_at) > REACH;
        // The time away came first, since a probe that waits is what shows it.
        for Run { batch, solid, .. } in runs {
            let own = away.min(*solid);
            away -= own;
            (batch.solid, batch.resident) = (batch.solid + *solid, batch.resident + *solid - own);
            batch.was_unwatched |= is_unwatched && *solid > 0;
        }
    }

    /// Holds the charge for a batch to what its marks show.
    fn charge(&self, shared: &Shared, run: &mut Run) {
        let batch = &mut run.batch;
        let mut due = batch.price.max(batch.least(self.grace()));
        if run.has_ended {
            // Where a batch is not charged for running longer than its price, it gains nothing by a shorter run.
            let slack = if batch.is_clocked || batch.is_sample() { 0 } else { self.grace() };
            due = due.min(batch.most().saturating_add(slack));
        }
        let paid = batch.price.saturating_add(batch.surcharge);
        shared.charge(due.saturating_sub(paid));
        shared.refund(paid.saturating_sub(due));
        batch.surcharge = due.saturating_sub(batch.price);
    }

    /// A batch that `overtook` an older one ran beside it, and so was given none of the time.
    fn learn(&mut self, Run { batch, began_at, until, .. }: &Run, overtook: bool) {
        let span = until.saturating_sub(*began_at);
        let is_sheltered = *began_at >= batch.recorded_at;
        let is_queued = if batch.is_sample() { *began_at > batch.opened_at } else { is_sheltered };
        let pair_cost = if is_queued { &mut self.queued_pair_cost } else { &mut self.idle_pair_cost };
        if batch.kind == Kind::Blank {
            // It follows the median, since a switch can fall between the two marks.
            let span = until.saturating_sub(batch.recorded_at.max(*began_at));
            let cost = pair_cost.unwrap_or(span.min(2 * MICROS));
            *pair_cost = Some(span.clamp(cost - cost / 16, cost + cost / 16 + 50));
        }
        let pair_cost = pair_cost.or(self.idle_pair_cost).unwrap_or(0);
        if !batch.is_sample() && batch.surcharge > (4 * batch.price).max(SAMPLE_PERIOD) {
            batch.shapes.iter().for_each(|&shape| self.kernels.get(shape).suspect());
        }
        let Kind::Sample { shape, .. } = batch.kind else { return };
        self.note_end_of_untimed(batch);
        // A context that runs dry between two of the sample's calls may be switched out there. So where
        // enough samples were queued whole, only those count.
        self.sheltered = self.sheltered << 1 | u32::from(is_sheltered);
        let is_exposed = !is_sheltered
            && self.company > 0
            && self.sheltered.count_ones() >= 8
            && span < 2 * SAMPLE_PERIOD + self.grace();
        let was_released = self.stall.as_ref().is_some_and(|stall| stall.batch == batch.number)
            && self.sleepers == 0
            && until.saturating_sub(self.released.at) < REST;
        let kernel = self.kernels.get(shape);
        let is_unsure = batch.was_unwatched && batch.solid > kernel.price();
        let is_blurred = batch.loose.unwrap_or(0) > span / 10;
        if batch.has_failed
            || was_released
            || is_blurred
            || (kernel.is_settled() && (is_exposed || is_unsure))
        {
            return;
        }
        let time = match () {
            _ if overtook => span,
            // Probes are too far apart to say anything about a shorter one.
            _ if batch.is_clocked && batch.solid >= SAMPLE_PERIOD => batch.resident,
            _ => batch.solid,
        };
        kernel.learn(time.saturating_sub(pair_cost).max(SHORTEST_KERNEL));
    }

    /// Works out anew when the queue will be empty.
    fn forecast(&mut self, now: Nanos, last_end: Option<Nanos>) {
        let running = || self.lanes.values().flat_map(|lane| lane.running());
        self.untimed = running().filter(|batch| batch.is_untimed()).count() as u32;
        // An unmarked tail that is not behind a mark has had its time, unless it is fresh.
        let is_queued = |lane: &&Lane| lane.running().next().is_some() || Some(lane.reached_at) == last_end;
        let tails = self.lanes.values().filter(is_queued).map(|lane| lane.open.price);
        let work = running().map(Batch::remaining).chain(tails).fold(0, Nanos::saturating_add);
        let is_running = running().any(|batch| batch.launches > 0);
        // Marks say little of how far the card is while unmarked work lies on several streams.
        if self.unmarked_until[1] > now
            && self.lanes.values().filter(|lane| lane.open.launches > 0).count() > 1
        {
            (self.ends_at, self.is_late) = (self.ends_at.max(now.saturating_add(work)), false);
            return;
        }
        self.is_late = is_running && work == 0;
        self.ends_at = match last_end {
            _ if self.is_late => self.ends_at.min(now),
            _ if is_running => now.saturating_add(work),
            Some(last_end) => last_end.saturating_add(work).max(self.launched_at),
            None => self.ends_at.min(now + BATCH),
        };
    }

    fn find_stall(&mut self, shared: &Shared, now: Nanos) {
        let grace = self.grace();
        let mut overdue = |batch: &&Batch| {
            // A kernel may have been timed since it was priced.
            let longest = batch
                .shapes
                .iter()
                .map(|&shape| self.kernels.get(shape).price())
                .fold(batch.price, Nanos::max);
            batch.least(grace) > longest.saturating_add(longest / 2 + PATIENCE)
        };
        let firsts = self.lanes.values().filter_map(|lane| lane.marked.front());
        let stalled = firsts
            .filter(|batch| batch.least(grace) > PATIENCE)
            .filter(|batch| overdue(batch))
            .min_by_key(|batch| batch.number);
        if stalled.map(|batch| batch.number) != self.stall.as_ref().map(|stall| stall.batch) {
            self.stall =
                stalled.map(|batch| Stall { batch: batch.number, since: now, shapes: batch.shapes.clone() });
            // Of a kernel that has never been timed, the other cards hear later: it is most likely just long.
            let told_from =
                stalled.map_or(0, |batch| if batch.is_untimed() { now + FIRST_TRICKLE } else { now });
            shared.usage.stalled_since.store(told_from, Relaxed);
        }
        if self.stall.is_some() {
            self.turn_heavy();
        }
    }
}
