//! All that a process knows about its work on a slice, behind one lock.

use super::admission::{Admission, Lack, Launch};
use super::batch::{Batch, Kind};
use super::events::Events;
use super::handles::{Break, Context, Event, Stream};
use super::meter::Meter;
use super::pricing::{Prices, Shape};
use super::queue::Queue;
use super::samples::Samples;
use super::shared::{Company, Shared};
use super::stall::Stalls;
use crate::mechanisms::Mechanism;
use crate::tuning::*;
use alloc::{boxed::Box, collections::BTreeMap, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use core::{mem, ops::Range};
use gpuslice_abi::{Nanos, Usage};

/// The error is how long to sleep on the gate at most, before asking again.
pub type Admitted<T = ()> = Result<T, Nanos>;

/// An admitted launch.
pub struct Ticket {
    /// Boxed, because most launches have none.
    pub(super) marks: Option<Box<Marks>>,
    pub(super) has_news: bool,
}

/// The batches that get their marks round a launch.
pub(super) struct Marks {
    pub before: Option<Batch>,
    pub blank: Option<Batch>,
    pub after: Option<Batch>,
    /// The launching thread dates the marks by watching them, since they are not timed.
    pub are_awaited: bool,
}

/// A context's last timed mark that was read, and each of its streams' pending marks.
pub(super) type Reading = (Context, Option<Event>, Vec<(Stream, Vec<Event>)>);

/// A stream's next mark has been reached, so long after the last timed one.
pub(super) type Answer = (Stream, Option<i64>);

#[derive(Default)]
pub struct Charges {
    prices: Prices,
    queue: Queue,
    samples: Samples,
    meter: Meter,
    admission: Admission,
    stalls: Stalls,
    events: BTreeMap<Context, Events>,
    launches: u64,
    last_stream: Option<Stream>,
    /// Streams may share a hardware queue, in which a timed event would hold up the others.
    shares_queues: bool,
    /// Until then, no thread awaits a sample that only keeps a price fresh.
    next_awaited_at: Nanos,
    /// A thread is calling the driver with the events.
    is_reading: bool,
    watcher_is_awake: bool,
    wakes_watcher: bool,
}

impl Charges {
    pub fn launches(&self) -> u64 {
        self.launches
    }

    /// Documented: streams share hardware queues once there are more streams. The program may add one at any time.
    pub fn set_streams(&mut self, streams: usize, hardware_queues: usize) {
        self.shares_queues = streams >= hardware_queues;
    }

    /// For code whose handle is about to mean something else.
    pub fn forget(&mut self, shape: Shape) {
        self.prices.forget(shape);
    }

    /// The streams of `context` with launches that have no mark yet.
    pub fn unmarked(&self, context: Context) -> Vec<Stream> {
        let open = self.queue.lanes.iter().filter(|(_, lane)| lane.open.launches > 0);
        open.map(|(&stream, _)| stream).filter(|stream| stream.context == context).collect()
    }

    /// Once `is_reading` is false as well, no event of a suspended context is touched.
    pub fn suspend(&mut self, context: Context, is_suspended: bool) {
        self.events.entry(context).or_default().is_suspended = is_suspended;
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// The context has ended, and its events with it. If it had work left, the driver `waited` for that.
    pub fn retire(&mut self, shared: &Shared, context: Context, waited: Nanos) {
        let lanes: Vec<_> = self.queue.lanes.extract_if(.., |stream, _| stream.context == context).collect();
        let remaining = lanes.iter().flat_map(|(_, lane)| lane.running()).map(Batch::remaining);
        if let Some(paid) = remaining.reduce(Nanos::saturating_add) {
            shared.charge(waited.saturating_sub(paid));
        }
        self.events.remove(&context);
    }

    /// The program reads a time from two events, so its next timed event starts another measurement.
    pub fn stop_timing(&mut self) {
        self.admission.stopwatch = None;
    }

    pub(super) fn admit(&mut self, shared: &Shared, launch: &mut Launch, now: Nanos) -> Admitted<Ticket> {
        launch.quote = self.prices.quote(launch.shape, now);
        self.decide(shared, launch, now)?;
        Ok(self.book(shared, launch, now))
    }

    /// A program's timed events are taken to start and end a measurement in turn. A start waits as a
    /// launch would, so that the launches which are measured need not.
    pub(super) fn admit_event(&mut self, shared: &Shared, event: &mut Launch, now: Nanos) -> Admitted {
        let starts = self.admission.stopwatch.is_none() && shared.has(Mechanism::Stopwatch);
        if starts {
            self.decide(shared, event, now)?;
        } else {
            self.admission.note_wait(shared, event, None, now);
        }
        // A start that was let through for a stall has earned nothing, or each measurement would lead to the next.
        let has_credit = || self.admission.lack(shared, &self.queue, event, now) != Some(Lack::Permit);
        let allowance = starts.then(has_credit).map(|has_credit| LONGEST_TURN * u64::from(has_credit));
        self.admission.stopwatch = allowance;
        Ok(())
    }

    fn decide(&mut self, shared: &Shared, launch: &mut Launch, now: Nanos) -> Admitted {
        let mut lack = self.admission.lack(shared, &self.queue, launch, now);
        if !shared.all_limits.is_paced(shared.number) {
            lack = None;
        } else if launch.quote.is_piling_up && !self.stalls.looks_like_a_wait() {
            lack = lack.or(Some(Lack::Mark));
        } else if lack.is_some() && self.stalls.release(shared, launch, now) {
            lack = None;
        }
        self.admission.note_wait(shared, launch, lack, now);
        self.admission.nap(shared, &self.queue, launch, now).map_or(Ok(()), Err)
    }

    /// Charges a launch and puts it into a batch.
    fn book(&mut self, shared: &Shared, &Launch { stream, shape, quote, .. }: &Launch, now: Nanos) -> Ticket {
        let depth = self.queue.depth(now);
        // After a wait that was in vain, not even a new kernel is awaited for a while.
        let has_patience = self.next_awaited_at < now + LIGHT_DEPTH * RAREST_SAMPLE * 3 / 4;
        let is_soon_over = depth < INTERRUPTIBLE && quote.price <= INTERRUPTIBLE && !self.queue.is_late();
        let can_await = self.shares_queues && has_patience && is_soon_over;
        let can_refresh = !self.shares_queues || (can_await && now >= self.next_awaited_at);
        let is_sample = quote.needs_sample || (quote.is_drawn && can_refresh);
        // Unmarked work on several streams would hide how long they took together.
        let changes_stream = self.last_stream.replace(stream) != Some(stream) && self.admission.is_heavy();
        let most = if changes_stream && shared.has(Mechanism::FinerMarks) { BATCH / 10 } else { BATCH };
        let kind = if is_sample { Kind::Sample { shape, is_first: quote.is_unpriced } } else { Kind::Work };
        if quote.is_unpriced {
            self.prices.kernel(shape).note_unpriced(now);
        }
        if self.queue.idle(now) > 0 {
            shared.usage.arrivals.fetch_add(1, Relaxed);
        }
        self.launches += 1;
        self.meter.charge(shared, &self.queue, quote.price, now);
        self.admission.stopwatch = self.admission.stopwatch.map(|left| left.saturating_sub(quote.price));
        let before = self.queue.prepare(stream, kind, now);
        let mut after = self.queue.add(stream, shape, quote.price, most, now);
        self.wakes_watcher |= self.admission.publish(shared, &self.queue, now);
        if before.is_none() && after.is_none() {
            return Ticket { marks: None, has_news: self.admission.has_news };
        }
        if let Some(sample) = after.as_mut().filter(|_| is_sample && !quote.is_unpriced) {
            sample.is_spoilt = depth > 0 && self.queue.unmarked_price() > 0;
        }
        // The thread may be the one that feeds the tenant's other cards.
        let are_awaited = is_sample && can_await && shared.busy_peers(now).next().is_none();
        let measures_marks = is_sample && !self.shares_queues && self.samples.wants_blank(shared);
        let blank = (are_awaited || measures_marks).then(|| Batch::empty(Kind::Blank, now));
        Ticket { marks: Some(Box::new(Marks { before, blank, after, are_awaited })), has_news: true }
    }

    /// Returns the batch that needs a mark now.
    pub(super) fn interrupt(&mut self, shared: &Shared, stream: Stream, reason: Break) -> Option<Batch> {
        let lane = match reason {
            Break::Dependency => self.queue.lanes.entry(stream).or_default(),
            _ => self.queue.lanes.get_mut(&stream)?,
        };
        lane.has_dependency = reason == Break::Dependency || (reason == Break::Event && lane.has_dependency);
        // The program would wait to be switched in for the mark alone, so a small remainder joins its next batch.
        let is_small = reason == Break::Synchronisation && lane.open.price < BATCH / 5;
        let is_light_in_company = !self.admission.is_heavy() && shared.limits.company.load(Relaxed) > 0;
        let can_wait =
            is_small && is_light_in_company && !self.shares_queues && shared.has(Mechanism::LateMarks);
        (lane.open.launches > 0 && !can_wait).then(|| mem::take(&mut lane.open))
    }

    /// An event to reuse, and whether the mark is to be timed. In a shared hardware queue, a timed mark
    /// holds up later work of other streams, unless there is nothing for it to wait for.
    pub(super) fn next_mark(&mut self, context: Context, kind: Kind) -> (Option<Event>, bool) {
        let is_timed = !self.shares_queues || (kind == Kind::Blank && self.queue.lanes.is_empty());
        (self.events.entry(context).or_default().spare(is_timed), is_timed)
    }

    /// A batch that could not be marked stays charged at its price.
    pub(super) fn add_marked(&mut self, stream: Stream, mut batch: Batch, mark: Option<Event>) {
        let Some(mark) = mark else { return self.end_sample(&batch) };
        batch.mark = mark;
        batch.uncounted_from = batch.recorded_at;
        if let Kind::Sample { shape, .. } = batch.kind {
            // Calls that are slow every time are waiting for the kernel, as under `CUDA_LAUNCH_BLOCKING`.
            let is_slow = batch.recorded_at.saturating_sub(batch.opened_at) > SLOW_CALL;
            if mem::replace(&mut self.prices.kernel(shape).was_slow, is_slow) || !is_slow {
                batch.uncounted_from = batch.opened_at;
            }
        }
        let lane = self.queue.lanes.entry(stream).or_default();
        lane.marked_launches += batch.launches;
        lane.marked.push_back(batch);
        self.wakes_watcher |= !self.watcher_is_awake;
    }

    fn end_sample(&mut self, batch: &Batch) {
        if let Kind::Sample { shape, is_first: true } = batch.kind {
            self.prices.kernel(shape).note_priced();
        }
    }

    /// Whether a thread that began to await its marks at `began` is to go on. A kernel may be waiting for its next launch.
    pub(super) fn goes_on_awaiting(&mut self, began: Nanos, now: Nanos) -> bool {
        let waited = now.saturating_sub(began);
        self.next_awaited_at = self.next_awaited_at.max(now + waited * RAREST_SAMPLE);
        self.queue.has_marks() && waited < LIGHT_DEPTH && !self.is_reading
    }

    /// `end_look` must follow, unless it gives None.
    pub(super) fn begin_look(&mut self) -> Option<Vec<Reading>> {
        if mem::replace(&mut self.is_reading, true) {
            return None;
        }
        let mut readings = Vec::new();
        for (&context, events) in self.events.iter().filter(|(_, events)| !events.is_suspended) {
            let mut marks = Vec::new();
            for (&stream, lane) in self.queue.lanes.iter_mut().filter(|(stream, _)| stream.context == context)
            {
                lane.marked.iter_mut().for_each(|batch| batch.is_asked = true);
                marks.push((stream, lane.marked.iter().map(|batch| batch.mark).collect()));
            }
            readings.extend((!marks.is_empty()).then(|| (context, events.anchor(), marks)));
        }
        Some(readings)
    }

    pub(super) fn end_look(&mut self, shared: &Shared, look: Range<Nanos>, answers: &[Answer]) {
        self.is_reading = false;
        let company = shared.company(look.end);
        let take = |&(stream, since_anchor): &Answer| {
            let events = self.events.get_mut(&stream.context)?;
            let earliest = |batch: &Batch| batch.recorded_at.max(batch.span.end);
            let date = |batch: &Batch| events.date(batch.mark, since_anchor, earliest(batch)..look.end);
            self.queue.lanes.get_mut(&stream)?.take_ended(date)
        };
        let mut ended: Vec<Batch> = answers.iter().filter_map(take).collect();
        let pending = self.queue.lanes.values_mut().filter_map(|lane| lane.note_pending(look.start));
        self.meter.count(ended.iter_mut().chain(pending).collect(), company);
        ended.sort_by_key(|batch| batch.span.start);
        for batch in &ended {
            let due = self.learn(shared, batch, company);
            self.meter.close(shared, batch, due);
            self.end_sample(batch);
        }
        self.queue.forecast(ended.iter().map(|batch| batch.span.end + batch.unseen / 2).max(), look.start);
        self.meter.review(shared, &self.queue, look.start);
        if self.stalls.find(shared, &self.queue, &mut self.prices, look.start) {
            self.admission.note_stall();
        }
        self.wakes_watcher |= self.admission.publish(shared, &self.queue, look.end);
    }

    /// Returns what the batch should have been charged at its launch.
    fn learn(&mut self, shared: &Shared, batch: &Batch, company: Company) -> Nanos {
        if batch.kind == Kind::Blank {
            self.samples.read_blank(batch);
        }
        let has_overrun = batch.taken(company.longest_wait()) > 4 * batch.price + PATIENCE;
        if has_overrun && batch.kind == Kind::Work && batch.mark.is_timed {
            batch.shapes.iter().for_each(|&shape| self.prices.kernel(shape).suspect());
        }
        let Kind::Sample { shape, is_first } = batch.kind else { return batch.price };
        let kernel = self.prices.kernel(shape);
        if self.stalls.has_freed(batch) && !self.admission.has_sleepers() {
            // It was waiting, and its next wait is to be found soon.
            kernel.bound(0..=BATCH);
        } else if !batch.is_spoilt {
            self.samples.read(shared, batch, kernel, company);
        }
        if is_first { kernel.price() } else { batch.price }
    }

    /// How soon the watcher is to look again, unless it can sleep until it is woken.
    pub(super) fn watchers_pause(&mut self, now: Nanos) -> Option<Nanos> {
        let is_active =
            self.queue.idle(now) < Usage::HEARTBEAT_LIFE + REVIEW_PERIOD || self.queue.has_marks();
        // The daemon looks at an idle card only now and then.
        self.admission.has_news |= is_active && !self.watcher_is_awake;
        self.watcher_is_awake = is_active;
        let pause = match self.queue.ends_at().checked_sub(now) {
            _ if !self.admission.is_busy() => 3 * LOOK,
            Some(left) => left.saturating_add(LINGER).min(LOOK),
            None => ((now - self.queue.ends_at()) / 4).clamp(LINGER, LOOK),
        };
        is_active.then_some(pause)
    }

    /// Whether there is any for the daemon, and for the watcher.
    pub(super) fn take_news(&mut self) -> (bool, bool) {
        (mem::take(&mut self.admission.has_news), mem::take(&mut self.wakes_watcher))
    }
}
