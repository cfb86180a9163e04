//! One card's line to NVML. A call can hang for good, so each card has threads of its own for them.

use super::health::Sign;
use crate::os::nvml::{memory_by_first_query, running_processes};
use gpuslice_admin::api::remarks::IN_MIG_MODE;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::{device::SampleValue, event::XidError};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, EventSet, Nvml, error::NvmlError};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};
use tokio::sync::oneshot;

const READING_PERIOD: Duration = Duration::from_secs(1);
const UNKNOWN_XID: u64 = 999;

/// Fields of `nvml.h`. A card or driver that lacks one counts as well.
const UNCORRECTED_ERRORS: u32 = 4;
const RETIREMENT_PENDING: u32 = 31;
const REMAPPING_PENDING: u32 = 144;
const REMAPPING_FAILED: u32 = 145;
const RECOVERY_ACTION: u32 = 230;

/// Each figure is read by itself, so that one failure costs no other.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub sign: Sign,
    pub used_bytes: Option<u64>,
    pub busy_percent: Option<u32>,
    pub celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    /// What could not be read, and why.
    pub unwatched: Vec<String>,
}

struct Latest {
    reading: Reading,
    read_at: Instant,
    xids: Vec<u64>,
}

type Question = Box<dyn FnOnce(&Nvml) + Send>;

/// A thread that puts questions about one card to NVML.
pub struct Line {
    index: u32,
    questions: mpsc::Sender<Question>,
    is_busy: Arc<AtomicBool>,
}

pub struct Probe {
    nvml: Arc<Nvml>,
    pub line: Line,
    latest: Arc<Mutex<Latest>>,
}

pub struct Memory {
    pub total: u64,
    pub reserved: u64,
    pub used: u64,
}

/// Drivers before 510 have only the first query, and leave their reserve out of its total.
pub fn memory_of(device: &Device) -> Result<Memory, NvmlError> {
    match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_)) => {
            memory_by_first_query(device).map(|(total, used)| Memory { total, reserved: 0, used })
        }
        memory => {
            memory.map(|memory| Memory { total: memory.total, reserved: memory.reserved, used: memory.used })
        }
    }
}

pub fn is_in_mig_mode(device: &Device) -> Result<bool, NvmlError> {
    optional(device.mig_mode()).map(|mode| mode.is_some_and(|mode| mode.current != 0))
}

/// For what a card or its driver may simply not have.
pub fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

impl Reading {
    fn note<T>(&mut self, what: &str, answer: Result<T, NvmlError>) -> Option<T> {
        answer
            .inspect_err(|cause| {
                self.unwatched.push(format!("its {what} cannot be read; {}", in_words(cause)))
            })
            .ok()
    }
}

fn sign_of(device: &Device, reading: &mut Reading) -> Sign {
    let fields =
        [UNCORRECTED_ERRORS, RETIREMENT_PENDING, REMAPPING_PENDING, REMAPPING_FAILED, RECOVERY_ACTION];
    let samples =
        reading.note("error counts", device.field_values_for(&fields.map(FieldId))).unwrap_or_default();
    let is_set =
        |sample: &Result<SampleValue, _>| matches!(sample, Ok(SampleValue::U32(1..) | SampleValue::U64(1..)));
    let set: Vec<u32> = samples
        .iter()
        .flatten()
        .filter(|sample| is_set(&sample.value))
        .map(|sample| sample.field.0)
        .collect();
    match () {
        () if reading.note("MIG mode", is_in_mig_mode(device)) == Some(true) => {
            Sign::Unfit(IN_MIG_MODE.into())
        }
        () if set.contains(&REMAPPING_FAILED) => Sign::Unfit("it has failed to remap its memory".into()),
        () if set.contains(&RECOVERY_ACTION) => Sign::Unfit("the driver asks for a reset".into()),
        () if set.is_empty() => Sign::Well,
        () => Sign::Damaged,
    }
}

fn read(nvml: &Nvml, index: u32) -> Result<Reading, NvmlError> {
    let device = nvml.device_by_index(index)?;
    // A card that cannot tell even this is not well.
    let mut reading = Reading { used_bytes: Some(memory_of(&device)?.used), ..Reading::default() };
    reading.sign = sign_of(&device, &mut reading);
    reading.busy_percent = reading.note("utilisation", device.utilization_rates()).map(|rates| rates.gpu);
    reading.celsius =
        reading.note("temperature", optional(device.temperature(TemperatureSensor::Gpu))).flatten();
    reading.milliwatts = reading.note("power", optional(device.power_usage())).flatten();
    reading.note("processes", running_processes(&device));
    Ok(reading)
}

pub fn in_words(cause: &NvmlError) -> String {
    match cause {
        NvmlError::GpuLost => "it has fallen off the bus".into(),
        cause => format!("NVML says: {cause}"),
    }
}

fn subscribe(nvml: &Nvml, index: u32) -> Result<EventSet<'_>, NvmlError> {
    let device = nvml.device_by_index(index)?;
    device
        .register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?)
        .map_err(|failed| failed.error)
}

fn watch(nvml: &Nvml, index: u32, latest: &Weak<Mutex<Latest>>) {
    let (mut events, mut waited) = (None, Ok(()));
    while let Some(latest) = latest.upgrade() {
        let unfit = |cause| Reading { sign: Sign::Unfit(in_words(&cause)), ..Reading::default() };
        let subscription = events.take().map_or_else(|| subscribe(nvml, index), Ok);
        let (mut reading, read_at) = (read(nvml, index).unwrap_or_else(unfit), Instant::now());
        events = reading.note("Xids", subscription);
        reading.note("Xids", std::mem::replace(&mut waited, Ok(())));
        let mut shared = latest.lock();
        (shared.reading, shared.read_at) = (reading, read_at);
        drop(shared);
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
    }
}

impl Line {
    fn start(nvml: Arc<Nvml>, index: u32) -> io::Result<Self> {
        let (questions, inbox) = mpsc::channel::<Question>();
        thread::Builder::new()
            .name(format!("nvml-{index}"))
            .spawn(move || inbox.iter().for_each(|question| question(&nvml)))?;
        Ok(Self { index, questions, is_busy: Arc::default() })
    }

    /// `reply` is called on the line's thread. It is dropped at once while an earlier question still hangs.
    fn put<T>(
        &self,
        question: impl FnOnce(&Device) -> Result<T, NvmlError> + Send + 'static,
        reply: impl FnOnce(Result<T, NvmlError>) + Send + 'static,
    ) {
        let (index, is_busy) = (self.index, self.is_busy.clone());
        if is_busy.swap(true, SeqCst) {
            return;
        }
        let _ = self.questions.send(Box::new(move |nvml| {
            let outcome = nvml.device_by_index(index).and_then(|device| question(&device));
            is_busy.store(false, SeqCst);
            reply(outcome);
        }));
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
    pub fn start(nvml: &Arc<Nvml>, index: u32) -> io::Result<Self> {
        // Until the first reading, a card that was out of service before a restart stays out.
        let latest = Latest {
            reading: Reading { sign: Sign::Damaged, ..Reading::default() },
            read_at: Instant::now(),
            xids: Vec::new(),
        };
        let latest = Arc::new(Mutex::new(latest));
        let (for_watch, watched) = (nvml.clone(), Arc::downgrade(&latest));
        thread::Builder::new()
            .name(format!("health-{index}"))
            .spawn(move || watch(&for_watch, index, &watched))?;
        Ok(Self { nvml: nvml.clone(), line: Line::start(nvml.clone(), index)?, latest })
    }

    /// For another thread, whose questions would otherwise collide with these.
    pub fn second_line(&self) -> io::Result<Line> {
        Line::start(self.nvml.clone(), self.line.index)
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
