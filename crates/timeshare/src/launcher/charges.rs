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
    /// The marks are boxed, because most launches have none.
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

/// A stream whose next mark has been reached, and the time from the context's last timed mark to that one.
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
    /// Until this time, no thread awaits a sample that only keeps a price fresh.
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

    /// CUDA documents that streams share hardware queues once they outnumber them. Equal numbers count as sharing
    /// too, since the program may add a stream at any time.
    pub fn set_streams(&mut self, streams: usize, hardware_queues: usize) {
        self.shares_queues = streams >= hardware_queues;
    }

    /// Forgets the price of code whose handle is about to mean something else.
    pub fn forget(&mut self, shape: Shape) {
        self.prices.forget(shape);
    }

    /// The streams of `context` with launches that have no mark yet.
    pub fn unmarked(&self, context: Context) -> Vec<Stream> {
        let open = self.queue.lanes.iter().filter(|(_, lane)| lane.open.launches > 0);
        open.map(|(&stream, _)| stream).filter(|stream| stream.context == context).collect()
    }

    /// Keeps later looks off a context's events, or allows them again. `is_reading` shows a look still under way.
    pub fn suspend(&mut self, context: Context, is_suspended: bool) {
        self.events.entry(context).or_default().is_suspended = is_suspended;
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Forgets a context that has ended. If it had work left, the time that the driver `waited` for that is charged.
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
        if !starts {
            self.admission.note_wait(shared, event, None, now);
            self.admission.stopwatch = None;
            return Ok(());
        }
        self.decide(shared, event, now)?;
        // A start that passed only because of a stall gets no allowance, or each measurement would lead to the next.
        let lack = self.admission.lack(shared, &self.queue, event, now);
        let allowance = if lack == Some(Lack::Permit) { 0 } else { LONGEST_TURN };
        self.admission.stopwatch = Some(allowance);
        Ok(())
    }

    fn decide(&mut self, shared: &Shared, launch: &mut Launch, now: Nanos) -> Admitted {
        let lack = self.lack(shared, launch, now);
        self.admission.note_wait(shared, launch, lack, now);
        match self.admission.nap(shared, &self.queue, launch, now) {
            Some(nap) => Err(nap),
            None => Ok(()),
        }
    }

    /// Returns what the launch must wait for. A launch that passes because of a stall spends that stall's allowance.
    fn lack(&mut self, shared: &Shared, launch: &Launch, now: Nanos) -> Option<Lack> {
        // This comes first, since it keeps the pace up to date in an unpaced slice too.
        let lack = self.admission.lack(shared, &self.queue, launch, now);
        if !shared.all_limits.is_paced(shared.number) {
            return None;
        }
        if launch.quote.is_piling_up && !self.stalls.looks_like_a_wait() {
            return lack.or(Some(Lack::Mark));
        }
        let lack = lack?;
        if self.stalls.release(shared, launch, now) {
            return None;
        }
        Some(lack)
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
        let previous_stream = self.last_stream.replace(stream);
        let changes_stream = previous_stream != Some(stream) && self.admission.is_heavy();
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
        if is_sample
            && !quote.is_unpriced
            && let Some(sample) = &mut after
        {
            sample.is_spoilt = depth > 0 && self.queue.unmarked_price() > 0;
        }
        // While the tenant's other cards are busy, this thread may be the one that feeds them, and must not wait.
        let are_awaited = is_sample && can_await && shared.busy_peers(now).next().is_none();
        let measures_marks =
            if is_sample && !self.shares_queues { self.samples.count_and_want_blank(shared) } else { false };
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
        if lane.open.launches == 0 || can_wait {
            return None;
        }
        Some(mem::take(&mut lane.open))
    }

    /// An event to reuse, and whether the mark is to be timed. In a shared hardware queue, a timed mark
    /// holds up later work of other streams, unless there is nothing for it to wait for.
    pub(super) fn next_mark(&mut self, context: Context, kind: Kind) -> (Option<Event>, bool) {
        let is_timed = !self.shares_queues || (kind == Kind::Blank && self.queue.lanes.is_empty());
        let spare = self.events.entry(context).or_default().take_spare(is_timed);
        (spare, is_timed)
    }

    /// A batch that could not be marked stays charged at its price.
    pub(super) fn add_marked(&mut self, stream: Stream, mut batch: Batch, mark: Option<Event>) {
        let Some(mark) = mark else { return self.end_sample(&batch) };
        batch.mark = mark;
        batch.uncounted_from = batch.recorded_at;
        if let Kind::Sample { shape, .. } = batch.kind {
            // Calls that are slow every time are waiting for the kernel, as under `CUDA_LAUNCH_BLOCKING`.
            let is_slow = batch.recorded_at.saturating_sub(batch.opened_at) > SLOW_CALL;
            let was_slow = mem::replace(&mut self.prices.kernel(shape).was_slow, is_slow);
            if was_slow || !is_slow {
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

    /// Returns whether a thread that has awaited its marks since `began` is to go on. The wait is short, since a
    /// kernel may be waiting for this thread's next launch.
    pub(super) fn goes_on_awaiting(&mut self, began: Nanos, now: Nanos) -> bool {
        let waited = now.saturating_sub(began);
        self.next_awaited_at = self.next_awaited_at.max(now + waited * RAREST_SAMPLE);
        self.queue.has_marks() && waited < LIGHT_DEPTH && !self.is_reading
    }

    /// Returns the marks to read, or None if another thread is reading them. Otherwise `end_look` must follow.
    pub(super) fn begin_look(&mut self) -> Option<Vec<Reading>> {
        if self.is_reading {
            return None;
        }
        self.is_reading = true;
        let mut readings = Vec::new();
        for (&context, events) in self.events.iter().filter(|(_, events)| !events.is_suspended) {
            let mut marks = Vec::new();
            for (&stream, lane) in self.queue.lanes.iter_mut().filter(|(stream, _)| stream.context == context)
            {
                for batch in &mut lane.marked {
                    batch.is_asked = true;
                }
                marks.push((stream, lane.marked.iter().map(|batch| batch.mark).collect()));
            }
            if !marks.is_empty() {
                readings.push((context, events.anchor(), marks));
            }
        }
        Some(readings)
    }

    pub(super) fn end_look(&mut self, shared: &Shared, look: Range<Nanos>, answers: &[Answer]) {
        self.is_reading = false;
        let company = shared.company(look.end);
        let mut ended = Vec::new();
        for &(stream, since_anchor) in answers {
            let Some(events) = self.events.get_mut(&stream.context) else { continue };
            let Some(lane) = self.queue.lanes.get_mut(&stream) else { continue };
            let earliest = |batch: &Batch| batch.recorded_at.max(batch.span.end);
            let date = |batch: &Batch| events.date(batch.mark, since_anchor, earliest(batch)..look.end);
            if let Some(batch) = lane.take_ended(date) {
                ended.push(batch);
            }
        }
        let mut ended_and_pending = Vec::new();
        ended_and_pending.extend(&mut ended);
        for lane in self.queue.lanes.values_mut() {
            if let Some(pending) = lane.note_pending(look.start) {
                ended_and_pending.push(pending);
            }
        }
        self.meter.count(ended_and_pending, company);
        ended.sort_by_key(|batch| batch.span.start);
        for batch in &ended {
            let due = self.learn(shared, batch, company);
            self.meter.close(shared, batch, due);
            self.end_sample(batch);
        }
        let last_end = ended.iter().map(|batch| batch.span.end + batch.unseen / 2).max();
        self.queue.forecast(last_end, look.start);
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
        let has_overrun = batch.taken(company.longest_wait()) > 4 * batch.price + STALL_MARGIN;
        if has_overrun && batch.kind == Kind::Work && batch.mark.is_timed {
            for &shape in &batch.shapes {
                self.prices.kernel(shape).suspect();
            }
        }
        let Kind::Sample { shape, is_first } = batch.kind else { return batch.price };
        let kernel = self.prices.kernel(shape);
        if self.stalls.has_freed(batch) && !self.admission.has_sleepers() {
            // The kernel was only waiting for another launch. A low price makes its next wait show as a stall soon.
            kernel.bound(0..=BATCH);
        } else if !batch.is_spoilt {
            self.samples.read(shared, batch, kernel, company);
        }
        if is_first { kernel.price() } else { batch.price }
    }

    /// Returns how soon the watcher is to look again, or None if it can sleep until it is woken.
    pub(super) fn watchers_pause(&mut self, now: Nanos) -> Option<Nanos> {
        let is_active =
            self.queue.idle(now) < Usage::HEARTBEAT_LIFE + REVIEW_PERIOD || self.queue.has_marks();
        // The daemon looks at an idle card only now and then.
        self.admission.has_news |= is_active && !self.watcher_is_awake;
        self.watcher_is_awake = is_active;
        let pause = match self.queue.ends_at().checked_sub(now) {
            _ if !self.admission.is_busy() => 3 * POLL_PERIOD,
            Some(left) => left.saturating_add(LINGER).min(POLL_PERIOD),
            None => ((now - self.queue.ends_at()) / 4).clamp(LINGER, POLL_PERIOD),
        };
        is_active.then_some(pause)
    }

    /// Returns whether there is news for the daemon, and whether there is for the watcher.
    pub(super) fn take_news(&mut self) -> (bool, bool) {
        let for_daemon = mem::take(&mut self.admission.has_news);
        let for_watcher = mem::take(&mut self.wakes_watcher);
        (for_daemon, for_watcher)
    }
}
