//! One card's line to NVML. A call can hang for good, so each card has threads of its own for them.

use super::health::Sign;
use super::library::{Address, Library, Session};
use super::reading::{Reading, read};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::{Device, EventSet, error::NvmlError};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};
use tokio::sync::oneshot;

const READING_PERIOD: Duration = Duration::from_secs(1);
const UNKNOWN_XID: u64 = 999;

struct Latest {
    reading: Reading,
    read_at: Instant,
    xids: Vec<u64>,
}

type Question = Box<dyn FnOnce(&Library, &Address) + Send>;

/// A thread that puts questions about one card to NVML.
pub struct Line {
    questions: mpsc::Sender<Question>,
    is_busy: Arc<AtomicBool>,
}

pub struct Probe {
    library: Arc<Library>,
    address: Address,
    pub line: Line,
    latest: Arc<Mutex<Latest>>,
}

impl Latest {
    fn set(&mut self, reading: Reading) {
        self.reading = reading;
        self.read_at = Instant::now();
    }
}

/// An instance gets the Xids of its whole card.
fn subscribe<'a>(session: Session<'a>, address: &Address) -> Result<EventSet<'a>, NvmlError> {
    let set = session.nvml().create_event_set()?;
    let card = session.real_card(address.card)?;
    card.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|failed| failed.error)
}

/// Waits for up to one period. Returns None if no Xid comes.
fn await_xid(events: &EventSet) -> Result<Option<u64>, NvmlError> {
    let event = match events.wait(READING_PERIOD.as_millis() as u32) {
        Err(NvmlError::Timeout) => return Ok(None),
        waited => waited?,
    };
    Ok(event.event_data.map(|xid| match xid {
        XidError::Value(number) => number,
        XidError::Unknown => UNKNOWN_XID,
    }))
}

/// Reads the card once a period, until the probe has gone or NVML is to be started anew.
fn watch(library: &Library, session: Session, address: &Address, latest: &Weak<Mutex<Latest>>) {
    let mut events = None;
    let mut failed_wait = None;
    while let Some(latest) = latest.upgrade() {
        let subscription = match events.take() {
            Some(events) => Ok(events),
            None => subscribe(session, address),
        };
        let mut reading = read(session, address).unwrap_or_else(|cause| Reading::unfit(&cause));
        events = reading.note("Xids", subscription);
        if let Some(cause) = failed_wait.take() {
            reading.note::<()>("Xids", Err(cause));
        }
        latest.lock().set(reading);
        // The wait for an Xid is also the pause between two readings.
        match &events {
            None => thread::sleep(READING_PERIOD),
            Some(subscribed) => match await_xid(subscribed) {
                Ok(Some(xid)) => latest.lock().xids.push(xid),
                Ok(None) => {}
                // A subscription may not outlast the card's loss, so it is made anew.
                Err(cause) => {
                    events = None;
                    failed_wait = Some(cause);
                    thread::sleep(READING_PERIOD);
                }
            },
        }
        if library.needs_restart() {
            return;
        }
    }
}

fn watch_over_restarts(library: &Library, address: &Address, latest: &Weak<Mutex<Latest>>) {
    while latest.strong_count() > 0 {
        let watched = library.ask(|session| {
            watch(library, session, address, latest);
            Ok(())
        });
        // Without NVML the card's last reading grows old, which takes the card out of service.
        if watched.is_err() {
            thread::sleep(READING_PERIOD);
        }
    }
}

impl Line {
    fn start(library: Arc<Library>, address: Address) -> io::Result<Self> {
        let (questions, inbox) = mpsc::channel::<Question>();
        thread::Builder::new().name(format!("nvml-{}", address.card)).spawn(move || {
            for question in inbox {
                question(&library, &address);
            }
        })?;
        Ok(Self { questions, is_busy: Arc::default() })
    }

    /// Puts a question behind the earlier ones. `reply` is called on the line's thread.
    fn enqueue<T>(
        &self,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
        reply: impl FnOnce(Result<T, NvmlError>) + Send + 'static,
    ) {
        // The thread lasts as long as the line does.
        let _ = self.questions.send(Box::new(move |library, address| {
            reply(library.ask(|session| question(&session.device(address)?)));
        }));
    }

    /// Works as `enqueue` does, but drops the question and `reply` while an earlier question is unanswered.
    fn enqueue_unless_busy<T>(
        &self,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
        reply: impl FnOnce(Result<T, NvmlError>) + Send + 'static,
    ) {
        let is_busy = self.is_busy.clone();
        let was_busy = is_busy.swap(true, SeqCst);
        if was_busy {
            return;
        }
        self.enqueue(question, move |outcome| {
            is_busy.store(false, SeqCst);
            reply(outcome);
        });
    }

    /// Sends a change that must not be lost. Unlike a question from `send`, it waits behind the earlier ones.
    pub fn order<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
    ) -> Pending<T> {
        let (reply, pending) = Pending::new();
        self.enqueue(change, reply);
        pending
    }

    /// Blocks until the answer comes, or `patience` runs out. On a busy line it times out at once.
    pub fn ask<T: Send + 'static>(
        &self,
        patience: Duration,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
    ) -> Result<T, NvmlError> {
        let (reply, answer) = mpsc::channel();
        self.enqueue_unless_busy(question, move |outcome| {
            // The send fails only if the caller has stopped waiting.
            let _ = reply.send(outcome);
        });
        answer.recv_timeout(patience).unwrap_or(Err(NvmlError::Timeout))
    }

    /// Asks as `ask` does, but returns at once, for a thread that must not block.
    pub fn send<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
    ) -> Pending<T> {
        let (reply, pending) = Pending::new();
        self.enqueue_unless_busy(question, reply);
        pending
    }
}

/// A question that has been sent.
pub struct Pending<T>(oneshot::Receiver<Result<T, NvmlError>>);

impl<T> Pending<T> {
    /// Also returns the function that gives the answer.
    fn new() -> (impl FnOnce(Result<T, NvmlError>), Self) {
        let (sender, answer) = oneshot::channel();
        let reply = move |outcome| {
            // The send fails only if the caller has stopped waiting.
            let _ = sender.send(outcome);
        };
        (reply, Self(answer))
    }

    pub async fn answer_by(self, deadline: Instant) -> Result<T, NvmlError> {
        match tokio::time::timeout_at(deadline.into(), self.0).await {
            Ok(Ok(answer)) => answer,
            // A question that a busy line has dropped counts as a timeout too.
            Ok(Err(_)) | Err(_) => Err(NvmlError::Timeout),
        }
    }
}

impl Probe {
    pub fn start(library: &Arc<Library>, address: Address) -> io::Result<Self> {
        // Until the first reading, a card that was out of service before a restart stays out.
        let latest = Latest {
            reading: Reading { sign: Sign::Damaged, ..Reading::default() },
            read_at: Instant::now(),
            xids: Vec::new(),
        };
        let latest = Arc::new(Mutex::new(latest));
        let watch = {
            let library = library.clone();
            let address = address.clone();
            let latest = Arc::downgrade(&latest);
            move || watch_over_restarts(&library, &address, &latest)
        };
        thread::Builder::new().name(format!("health-{}", address.card)).spawn(watch)?;
        let line = Line::start(library.clone(), address.clone())?;
        Ok(Self { library: library.clone(), address, line, latest })
    }

    /// Opens a line for another thread, whose questions would otherwise find the first line busy.
    pub fn second_line(&self) -> io::Result<Line> {
        Line::start(self.library.clone(), self.address.clone())
    }

    /// Forgets the reading of a card that comes back from MIG mode or a release,
    /// since it says nothing of the card's health.
    pub fn forget_reading(&self) {
        self.latest.lock().set(Reading { sign: Sign::Damaged, ..Reading::default() });
    }

    /// Returns the latest reading, and its age.
    pub fn reading(&self) -> (Reading, Duration) {
        let latest = self.latest.lock();
        (latest.reading.clone(), latest.read_at.elapsed())
    }

    pub fn take_xids(&self) -> Vec<u64> {
        std::mem::take(&mut self.latest.lock().xids)
    }
}
