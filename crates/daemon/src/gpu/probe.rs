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

/// Reads the card once a period, until the probe has gone or NVML is to be started anew.
fn watch(library: &Library, session: Session, address: &Address, latest: &Weak<Mutex<Latest>>) {
    let (mut events, mut waited) = (None, Ok(()));
    while let Some(latest) = latest.upgrade() {
        let subscription = events.take().map_or_else(|| subscribe(session, address), Ok);
        let mut reading = read(session, address).unwrap_or_else(|cause| Reading::unfit(&cause));
        events = reading.note("Xids", subscription);
        reading.note("Xids", std::mem::replace(&mut waited, Ok(())));
        latest.lock().set(reading);
        match events.as_ref().map(|events| events.wait(READING_PERIOD.as_millis() as u32)) {
            Some(Ok(event)) => latest.lock().xids.extend(event.event_data.map(|xid| match xid {
                XidError::Value(number) => number,
                XidError::Unknown => UNKNOWN_XID,
            })),
            Some(Err(NvmlError::Timeout)) => {}
            // A subscription may not outlast the card's loss.
            failed => {
                (events, waited) = (None, failed.map_or(Ok(()), |failed| failed.map(drop)));
                thread::sleep(READING_PERIOD);
            }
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
        // Without NVML its readings grow old, which takes the card out of service.
        if watched.is_err() {
            thread::sleep(READING_PERIOD);
        }
    }
}

impl Line {
    fn start(library: Arc<Library>, address: Address) -> io::Result<Self> {
        let (questions, inbox) = mpsc::channel::<Question>();
        thread::Builder::new()
            .name(format!("nvml-{}", address.card))
            .spawn(move || inbox.iter().for_each(|question| question(&library, &address)))?;
        Ok(Self { questions, is_busy: Arc::default() })
    }

    /// `reply` is called on the line's thread.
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

    /// As `enqueue`, but `reply` is dropped at once while an earlier question still hangs.
    fn put<T>(
        &self,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
        reply: impl FnOnce(Result<T, NvmlError>) + Send + 'static,
    ) {
        let is_busy = self.is_busy.clone();
        if is_busy.swap(true, SeqCst) {
            return;
        }
        self.enqueue(question, move |outcome| {
            is_busy.store(false, SeqCst);
            reply(outcome);
        });
    }

    /// As `send`, for a change that must not be lost. It waits behind the earlier ones.
    pub fn order<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
    ) -> Pending<T> {
        let (reply, answer) = oneshot::channel();
        self.enqueue(change, move |outcome| _ = reply.send(outcome));
        Pending(answer)
    }

    pub fn ask<T: Send + 'static>(
        &self,
        patience: Duration,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
    ) -> Result<T, NvmlError> {
        let (reply, answer) = mpsc::channel();
        self.put(question, move |outcome| _ = reply.send(outcome));
        answer.recv_timeout(patience).unwrap_or(Err(NvmlError::Timeout))
    }

    /// As `ask`, for a thread that must not wait.
    pub fn send<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
    ) -> Pending<T> {
        let (reply, answer) = oneshot::channel();
        self.put(question, move |outcome| _ = reply.send(outcome));
        Pending(answer)
    }
}

/// A question that has been sent.
pub struct Pending<T>(oneshot::Receiver<Result<T, NvmlError>>);

impl<T> Pending<T> {
    pub async fn answer_by(self, deadline: Instant) -> Result<T, NvmlError> {
        let answer = tokio::time::timeout_at(deadline.into(), self.0).await;
        answer.ok().and_then(Result::ok).unwrap_or(Err(NvmlError::Timeout))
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
        let (for_watch, watched, own) = (library.clone(), Arc::downgrade(&latest), address.clone());
        thread::Builder::new()
            .name(format!("health-{}", address.card))
            .spawn(move || watch_over_restarts(&for_watch, &own, &watched))?;
        let line = Line::start(library.clone(), address.clone())?;
        Ok(Self { library: library.clone(), address, line, latest })
    }

    /// For another thread, whose questions would otherwise collide with these.
    pub fn second_line(&self) -> io::Result<Line> {
        Line::start(self.library.clone(), self.address.clone())
    }

    /// For a card that comes back from MIG mode or a release. What was read of it meanwhile says nothing of its health.
    pub fn forget_reading(&self) {
        self.latest.lock().set(Reading { sign: Sign::Damaged, ..Reading::default() });
    }

    /// With its age.
    pub fn reading(&self) -> (Reading, Duration) {
        let latest = self.latest.lock();
        (latest.reading.clone(), latest.read_at.elapsed())
    }

    pub fn take_xids(&self) -> Vec<u64> {
        std::mem::take(&mut self.latest.lock().xids)
    }
}
