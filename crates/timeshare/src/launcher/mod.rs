//! One process's side of one slice: what a launch costs, whether it may go, and what the card took.
//!
//! A launch is charged its kernel's estimated time at once. Launches are gathered into batches, each
//! ended by a *mark*, a timed event. The marks then hold the charge between what the card must have
//! spent and what it can have spent. Only a thread that is using a stream marks it, so the program
//! sees no new order between streams, and no mark falls into a capture.

mod admit;
mod batch;
mod charges;
mod clock;
mod fallback;
mod kernels;
mod meter;
mod residency;
mod shared;
mod stall;

pub use admit::{Ticket, Wait};
pub use charges::Charges;
pub use kernels::Shape;
pub use shared::Shared;

use admit::Verdict;
use alloc::vec::Vec;
use batch::Batch;
use gpuslice_abi::Nanos;
use meter::{Answer, Reading};

/// The driver's handles.
pub type Context = usize;
pub type Event = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub context: Context,
    pub handle: usize,
    /// Tells per-thread streams apart, which share a handle. Zero for others.
    pub thread: usize,
}

/// The clock, the driver and the other threads. The driver is never called from within `charges`.
pub trait Port {
    fn now(&self) -> Nanos;
    fn charges<T>(&self, change: impl FnOnce(&mut Charges) -> T) -> T;
    /// Records the `spare` event, or a new one.
    fn record(&self, stream: Stream, spare: Option<Event>) -> Option<Event>;
    /// A stream in `context` that the program does not know.
    fn side_stream(&self, context: Context) -> Option<Stream>;
    /// Prepares the thread for the two calls below.
    fn reading<T>(&self, context: Context, read: impl FnOnce() -> T) -> Option<T>;
    fn is_reached(&self, event: Event) -> bool;
    fn elapsed(&self, from: Event, to: Event) -> Option<i64>;
    /// Wakes the daemon.
    fn ring(&self);
    /// Has `Launcher::watch` called soon.
    fn wake_watcher(&self);
}

/// Why a stream's launches stop for now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Break {
    /// The program records an event.
    Event,
    /// The program waits for the stream.
    Synchronisation,
    /// No launch will follow.
    Destruction,
    /// The stream is about to wait, or to copy over the bus, which takes none of the card's time.
    Obstacle,
}

pub struct Launcher<'a, P> {
    pub port: P,
    pub shared: Shared<'a>,
}

impl<P: Port> Launcher<'_, P> {
    /// Either the launch may go at once, and `launched` must follow it, or the caller sleeps on the
    /// gate for at most the time given, and asks again with the same `wait`.
    #[inline]
    pub fn admit(&self, stream: Stream, shape: Shape, wait: &mut Wait) -> Result<Ticket, Nanos> {
        let ask = |wait: &mut Wait| {
            let now = self.port.now();
            self.port.charges(|charges| charges.admit(&self.shared, now, stream, shape, wait))
        };
        let mut verdict = ask(wait);
        if matches!(verdict, Verdict::Hold { .. }) {
            self.interrupt(stream, Break::Event);
            self.look();
            verdict = ask(wait);
        }
        match verdict {
            Verdict::Go(mut ticket) => {
                if let Some(before) = ticket.before.take() {
                    self.mark(stream, before);
                }
                if let Some(blank) = ticket.blank.take() {
                    self.mark(stream, blank);
                }
                if let Some(sample) = ticket.after.as_mut().filter(|batch| batch.is_sample()) {
                    sample.opened_at = self.port.now();
                }
                Ok(ticket)
            }
            Verdict::Hold { nap } => {
                self.tell();
                Err(nap)
            }
        }
    }

    #[inline]
    pub fn launched(&self, stream: Stream, ticket: Ticket, succeeded: bool) {
        let has_news = ticket.has_news || ticket.after.is_some();
        if let Some(mut batch) = ticket.after {
            batch.has_failed = !succeeded;
            self.mark(stream, batch);
        }
        if has_news {
            self.tell();
        }
    }

    /// Marks the end of a burst. Only for a thread that is using the stream, outside any capture.
    pub fn interrupt(&self, stream: Stream, reason: Break) {
        if let Some(batch) = self.port.charges(|charges| charges.interrupt(stream, reason)) {
            self.mark(stream, batch);
            self.tell();
        }
    }

    /// For the watcher. Returns how soon to call again, unless it can sleep until it is woken.
    pub fn watch(&self) -> Option<Nanos> {
        self.look();
        let now = self.port.now();
        let (probe, pause) =
            self.port.charges(|charges| (charges.probe_due(now), charges.watchers_pause(now)));
        if let Some((context, spare)) = probe {
            let stream = self.port.side_stream(context);
            let before = self.port.now();
            let event = stream.and_then(|stream| self.port.record(stream, spare));
            let after = self.port.now();
            self.port.charges(|charges| charges.add_probe(context, event, before..after));
        }
        self.tell();
        pause
    }

    /// Reads the marks that the card has reached, unless another thread is doing so.
    pub fn look(&self) {
        let began = self.port.now();
        let Some(readings) = self.port.charges(Charges::begin_look) else { return };
        let mut answers = Vec::new();
        for Reading { context, mut anchor, queues } in readings {
            self.port.reading(context, || {
                for (source, events) in queues {
                    for event in events.into_iter().take_while(|&event| self.port.is_reached(event)) {
                        let since_anchor = anchor.and_then(|anchor| self.port.elapsed(anchor, event));
                        answers.push(Answer { context, source, since_anchor });
                        anchor = Some(event);
                    }
                }
            });
        }
        let now = self.port.now();
        self.port.charges(|charges| charges.end_look(&self.shared, began..now, &answers));
    }

    fn mark(&self, stream: Stream, batch: Batch) {
        let spare = self.port.charges(|charges| charges.spare_event(stream.context));
        let recorded_at = self.port.now();
        let event = self.port.record(stream, spare);
        self.port.charges(|charges| charges.add_marked(stream, batch, event, recorded_at));
    }

    /// Apart from the marks, since a system call within a timed launch would be timed with it.
    fn tell(&self) {
        let news = self.port.charges(|charges| core::mem::take(&mut charges.news));
        if news.for_daemon {
            self.port.ring();
        }
        if news.for_watcher {
            self.port.wake_watcher();
        }
    }
}
