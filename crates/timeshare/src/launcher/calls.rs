//! The steps of a launch and of a look, between which the driver is called.
//!
//! Only a thread that is using a stream marks it, so no mark falls into a capture.

use super::admission::Launch;
use super::batch::{Batch, Kind};
use super::charges::{Admitted, Charges, Ticket};
use super::handles::{Break, Context, Event, Stream};
use super::shared::Shared;
use alloc::vec::Vec;
use gpuslice_abi::Nanos;

/// The clock, the driver and the other threads. The driver is never called from within `charges`.
pub trait Port {
    fn now(&self) -> Nanos;
    fn charges<T>(&self, change: impl FnOnce(&mut Charges) -> T) -> T;
    /// Records the `spare` event, or a new one.
    fn record(&self, stream: Stream, spare: Option<Event>, is_timed: bool) -> Option<Event>;
    /// Prepares the thread for the two calls below.
    fn reading<T>(&self, context: Context, read: impl FnOnce() -> T) -> Option<T>;
    fn is_reached(&self, event: Event) -> bool;
    fn elapsed(&self, from: Event, to: Event) -> Option<i64>;
    /// Wakes the daemon.
    fn ring(&self);
    /// Has `Launcher::watch` called soon.
    fn wake_watcher(&self);
}

pub struct Launcher<'a, P> {
    pub port: P,
    pub shared: Shared<'a>,
}

impl<P: Port> Launcher<'_, P> {
    /// `launched` must follow a launch that is admitted.
    pub fn admit(&self, launch: &mut Launch) -> Admitted<Ticket> {
        let stream = launch.stream;
        let mut ticket = self.ask(stream, |charges, now| charges.admit(&self.shared, launch, now))?;
        if let Some(marks) = &mut ticket.marks {
            self.mark(stream, marks.before.take());
            self.await_marks(marks.are_awaited);
            self.mark(stream, marks.blank.take());
            if let Some(sample) = marks.after.as_mut().filter(|batch| batch.kind != Kind::Work) {
                sample.opened_at = self.port.now();
            }
        }
        Ok(ticket)
    }

    /// Admits a timed event of the program's own, as `admit` does a launch.
    pub fn admit_event(&self, event: &mut Launch) -> Admitted {
        self.ask(event.stream, |charges, now| charges.admit_event(&self.shared, event, now))?;
        self.tell();
        Ok(())
    }

    /// Before a refusal stands, the marks are read: they may show that there is room.
    fn ask<T>(&self, stream: Stream, mut ask: impl FnMut(&mut Charges, Nanos) -> Admitted<T>) -> Admitted<T> {
        let mut ask_at = |now| self.port.charges(|charges| ask(charges, now));
        if let Ok(admitted) = ask_at(self.port.now()) {
            return Ok(admitted);
        }
        self.interrupt(stream, Break::Event);
        self.look();
        let answer = ask_at(self.port.now());
        if answer.is_err() {
            self.tell();
        }
        answer
    }

    pub fn launched(&self, stream: Stream, ticket: Ticket, succeeded: bool) {
        if let Some(marks) = ticket.marks {
            let after = marks.after.map(|batch| Batch { is_spoilt: batch.is_spoilt || !succeeded, ..batch });
            self.mark(stream, after);
            self.await_marks(marks.are_awaited);
        }
        if ticket.has_news {
            self.tell();
        }
    }

    fn await_marks(&self, are_awaited: bool) {
        let began = self.port.now();
        if !are_awaited {
            return;
        }
        loop {
            let now = self.port.now();
            if !self.port.charges(|charges| charges.goes_on_awaiting(began, now)) {
                return;
            }
            self.look();
        }
    }

    /// Marks the end of a run of launches. The calling thread must be using the stream, outside any capture.
    pub fn interrupt(&self, stream: Stream, reason: Break) {
        if let Some(batch) = self.port.charges(|charges| charges.interrupt(&self.shared, stream, reason)) {
            self.mark(stream, Some(batch));
            self.tell();
        }
    }

    /// Does one round of the watcher's work. Returns how soon to call again, or None to sleep until it is woken.
    pub fn watch(&self) -> Option<Nanos> {
        self.look();
        let now = self.port.now();
        let pause = self.port.charges(|charges| charges.watchers_pause(now));
        self.tell();
        pause
    }

    /// Reads the marks that the card has reached, unless another thread is doing so.
    pub fn look(&self) {
        let began = self.port.now();
        let Some(readings) = self.port.charges(Charges::begin_look) else { return };
        let mut answers = Vec::new();
        for (context, mut anchor, marks) in readings {
            self.port.reading(context, || {
                for (stream, events) in marks {
                    for event in events.into_iter().take_while(|&event| self.port.is_reached(event)) {
                        let previous = if event.is_timed { anchor.replace(event) } else { None };
                        let since_anchor = previous.and_then(|from| self.port.elapsed(from, event));
                        answers.push((stream, since_anchor));
                    }
                }
            });
        }
        let now = self.port.now();
        self.port.charges(|charges| charges.end_look(&self.shared, began..now, &answers));
    }

    fn mark(&self, stream: Stream, batch: Option<Batch>) {
        let Some(mut batch) = batch else { return };
        let (spare, is_timed) = self.port.charges(|charges| charges.next_mark(stream.context, batch.kind));
        batch.recorded_at = self.port.now();
        let event = self.port.record(stream, spare, is_timed);
        self.port.charges(|charges| charges.add_marked(stream, batch, event));
    }

    /// Wakes the daemon and the watcher if there is news for them. This is kept apart from recording marks, since a
    /// system call between a sample's marks would be timed with it.
    fn tell(&self) {
        let (for_daemon, for_watcher) = self.port.charges(Charges::take_news);
        if for_daemon {
            self.port.ring();
        }
        if for_watcher {
            self.port.wake_watcher();
        }
    }
}
