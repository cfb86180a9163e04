//! All that a process knows about its work on a slice.

use super::batch::{Batch, Kind, Lane};
use super::clock::Clock;
use super::fallback::Fallback;
use super::kernels::Kernels;
use super::residency::Residency;
use super::shared::Shared;
use super::stall::{Released, Stall};
use super::{Break, Context, Event, Shape, Stream};
use crate::tuning::{BATCH, INTERRUPTIBLE, LINGER, LOOK, NEIGHBOURS_SLICE, SLOW_CALL};
use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::*;
use gpuslice_abi::{Nanos, Usage};

/// More than are pending beside twenty busy neighbours.
const MOST_PROBES: usize = 64;

#[derive(Default)]
pub(super) struct Events {
    pub clock: Clock,
    pub spare: Vec<Event>,
    /// Each with the span of the call that recorded it.
    pub probes: VecDeque<(Event, Range<Nanos>)>,
    /// The context may be ending, so its events are left alone.
    pub is_suspended: bool,
}

#[derive(Default)]
pub(super) struct News {
    pub for_daemon: bool,
    pub for_watcher: bool,
}

#[derive(Default)]
pub struct Charges {
    pub(super) kernels: Kernels,
    pub(super) lanes: BTreeMap<Stream, Lane>,
    pub(super) events: BTreeMap<Context, Events>,
    pub(super) batches: u64,
    pub(super) launches: u64,
    pub(super) launched_at: Nanos,
    pub(super) last_stream: Option<Stream>,
    /// When the launches that were left without a mark should end: on that stream, and on any other.
    pub(super) unmarked_until: [Nanos; 2],
    pub(super) untimed: u32,
    pub(super) random: u64,

    /// When the queued work should end, or did.
    pub(super) ends_at: Nanos,
    /// Work is still running that should have ended.
    pub(super) is_late: bool,
    /// It has outrun a light slice's queue, and has left few `gaps` since. So it runs only in its turns.
    pub(super) is_heavy: bool,
    pub(super) gaps: Nanos,
    /// It has told the daemon that it is heavy and has work on the card.
    pub(super) is_busy: bool,
    pub(super) waiters: u32,
    pub(super) sleepers: u32,
    pub(super) stall: Option<Stall>,
    pub(super) released: Released,
    pub(super) fallback: Fallback,

    pub(super) company: u64,
    pub(super) residency: Residency,
    /// Up to here, time has been counted. Streams that run side by side pay for it once.
    pub(super) counted_until: Nanos,
    /// What a mark adds to the time before it: from its call on an idle stream, and from the mark ahead of it.
    pub(super) idle_pair_cost: Option<Nanos>,
    pub(super) queued_pair_cost: Option<Nanos>,
    /// Of the last 32 samples, those that were queued whole before the card began them.
    pub(super) sheltered: u32,
    pub(super) looked_at: Nanos,
    /// How many threads are calling the driver with the events.
    pub(super) readers: u32,
    /// The watcher has been woken to send a probe.
    pub(super) expects_probe: bool,
    pub(super) watcher_is_awake: bool,
    pub(super) news: News,
}

impl Charges {
    pub fn launches(&self) -> u64 {
        self.launches
    }

    /// For code whose handle is about to mean something else.
    pub fn forget(&mut self, shape: Shape) {
        self.kernels.forget(shape);
    }

    /// The streams of `context` with launches that have no mark yet.
    pub fn unmarked(&self, context: Context) -> Vec<Stream> {
        let open =
            self.lanes.iter().filter(|(stream, lane)| stream.context == context && lane.open.launches > 0);
        open.map(|(&stream, _)| stream).collect()
    }

    /// Once `is_reading` is false as well, no event of a suspended context is touched.
    pub fn suspend(&mut self, context: Context, is_suspended: bool) {
        self.events.entry(context).or_default().is_suspended = is_suspended;
    }

    pub fn is_reading(&self) -> bool {
        self.readers > 0
    }

    /// The context has ended, and its events with it. If it had work left, the driver `waited` for that.
    pub fn retire(&mut self, shared: &Shared, context: Context, waited: Nanos) {
        let lanes = self.lanes.iter().filter(|(stream, _)| stream.context == context);
        let left = lanes.flat_map(|(_, lane)| lane.running()).filter(|batch| batch.launches > 0);
        left.map(Batch::remaining)
            .reduce(Nanos::saturating_add)
            .inspect(|&paid| shared.charge(waited.saturating_sub(paid)));
        self.events.remove(&context);
        self.lanes.retain(|stream, _| stream.context != context);
    }

    pub(super) fn turn_heavy(&mut self) {
        (self.is_heavy, self.gaps) = (true, 0);
    }

    /// For how long neighbours can keep a light slice's work waiting.
    pub(super) fn grace(&self) -> Nanos {
        self.company.saturating_mul(NEIGHBOURS_SLICE)
    }

    pub(super) fn interrupt(&mut self, stream: Stream, reason: Break) -> Option<Batch> {
        let lane = match reason {
            Break::Obstacle => self.lanes.entry(stream).or_default(),
            _ => self.lanes.get_mut(&stream)?,
        };
        lane.is_obstructed = reason == Break::Obstacle || (reason == Break::Event && lane.is_obstructed);
        // Beside others, the context may be off the card by now, and the program would wait for it to
        // be switched in for the mark alone. So a light slice's small remainder mostly goes into the next batch.
        let can_wait = reason == Break::Synchronisation
            && self.company > 0
            && !self.is_heavy
            && lane.open.price < BATCH / 4
            && !lane.open.number.is_multiple_of(4);
        (lane.open.launches > 0 && !can_wait).then(|| core::mem::take(&mut lane.open))
    }

    pub(super) fn spare_event(&mut self, context: Context) -> Option<Event> {
        self.events.entry(context).or_default().spare.pop()
    }

    /// A batch that could not be marked stays charged at its price.
    pub(super) fn add_marked(
        &mut self,
        stream: Stream,
        mut batch: Batch,
        event: Option<Event>,
        recorded_at: Nanos,
    ) {
        let Some(event) = event else { return self.note_end_of_untimed(&batch) };
        (batch.event, batch.recorded_at, batch.solid_from) = (event, recorded_at, recorded_at);
        if let Kind::Sample { shape, .. } = batch.kind {
            // Calls that are slow every time are waiting for the kernel, as under `CUDA_LAUNCH_BLOCKING`.
            let is_slow = recorded_at.saturating_sub(batch.opened_at) > SLOW_CALL;
            if core::mem::replace(&mut self.kernels.get(shape).was_slow, is_slow) || !is_slow {
                batch.solid_from = batch.opened_at;
            }
        }
        // Until then the card may be running another stream's work, which pays for itself.
        let [own, others] = self.unmarked_until;
        let beside = if self.last_stream == Some(stream) { others } else { others.max(own) };
        batch.solid_from = batch.solid_from.max(if batch.is_untimed() { 0 } else { beside });
        let queued = self.ends_at.saturating_sub(recorded_at);
        batch.is_clocked =
            self.company == 0 || self.is_heavy || (queued >= INTERRUPTIBLE && !batch.is_untimed());
        let starts_probes = batch.is_clocked
            && self.company > 0
            && !self.residency.is_probing(recorded_at)
            && !self.expects_probe;
        self.expects_probe |= starts_probes;
        let lane = self.lanes.entry(stream).or_default();
        lane.marked_launches += batch.launches;
        lane.marked.push_back(batch);
        self.news.for_watcher |= !self.watcher_is_awake || starts_probes;
    }

    pub(super) fn note_end_of_untimed(&mut self, batch: &Batch) {
        if let Kind::Sample { shape, is_untimed: true } = batch.kind {
            let kernel = self.kernels.get(shape);
            (self.untimed, kernel.untimed) =
                (self.untimed.saturating_sub(1), kernel.untimed.saturating_sub(1));
        }
    }

    /// Tells the daemon whether this process fills the card, and until when.
    #[inline]
    pub(super) fn publish(&mut self, shared: &Shared, now: Nanos) {
        let is_busy = self.is_heavy && (self.is_late || now < self.ends_at.saturating_add(LINGER));
        if is_busy {
            shared.usage.ends_at.store(self.ends_at, Relaxed);
            shared.own.busy_at.store(now, Release);
        }
        if core::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            if !is_busy {
                shared.own.busy_at.store(0, Release);
            }
            self.news.for_daemon = true;
            self.news.for_watcher |= is_busy;
        }
    }

    fn needs_probes(&self) -> Option<Context> {
        let is_clocked = |lane: &Lane| lane.running().any(|batch| batch.is_clocked && batch.launches > 0);
        let mut lanes = self.lanes.iter().filter(|_| self.company > 0);
        lanes.find(|(_, lane)| is_clocked(lane)).map(|(stream, _)| stream.context)
    }

    /// `add_probe` must follow.
    pub(super) fn probe_due(&mut self, now: Nanos) -> Option<(Context, Option<Event>)> {
        self.expects_probe = false;
        let context = self.needs_probes();
        if context.is_none() {
            self.residency.stop();
        }
        let context = context.filter(|_| self.residency.is_due(now))?;
        let events = self
            .events
            .get_mut(&context)
            .filter(|events| !events.is_suspended && events.probes.len() < MOST_PROBES)?;
        self.readers += 1;
        Some((context, events.spare.pop()))
    }

    pub(super) fn add_probe(&mut self, context: Context, event: Option<Event>, call: Range<Nanos>) {
        self.readers = self.readers.saturating_sub(1);
        if let Some(event) = event {
            self.residency.note_sent(call.end);
            self.events.entry(context).or_default().probes.push_back((event, call));
        }
    }

    pub(super) fn watchers_pause(&mut self, now: Nanos) -> Option<Nanos> {
        let is_active = now < self.ends_at.saturating_add(Usage::LEASE)
            || self.lanes.values().any(|lane| !lane.marked.is_empty());
        // The daemon looks at an idle card only now and then.
        self.news.for_daemon |= is_active && !self.watcher_is_awake;
        self.watcher_is_awake = is_active;
        let pause = match self.ends_at.checked_sub(now) {
            Some(left) if self.is_busy => left.saturating_add(LINGER).min(LOOK),
            None if self.is_busy => ((now - self.ends_at) / 4).clamp(LINGER, LOOK),
            _ if self.needs_probes().is_some() => LOOK,
            _ => 3 * LOOK,
        };
        is_active.then_some(pause)
    }
}
