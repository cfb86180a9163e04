//! A card's signs of health and its figures, at one moment.

use super::health::Sign;
use super::library::{Address, Session};
use crate::os::nvml::{memory_by_first_query, mps_clients, running_processes};
use gpuslice_admin::api::remarks::IN_MIG_MODE;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, error::NvmlError};

/// These are field ids from `nvml.h`. A card whose driver lacks one counts as healthy.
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
    /// A sentence for each figure that could not be read, with the reason.
    pub unwatched: Vec<String>,
    /// The figures that the card does not have at all, as a GeForce may not.
    pub unsupported: Vec<&'static str>,
}

pub struct Memory {
    pub total: u64,
    pub reserved: u64,
    pub used: u64,
}

/// Drivers before 510 have only the first query, and leave their reserve out of its total.
pub fn memory_of(device: &Device) -> Result<Memory, NvmlError> {
    match device.memory_info() {
        Ok(memory) => Ok(Memory { total: memory.total, reserved: memory.reserved, used: memory.used }),
        Err(NvmlError::FailedToLoadSymbol(_)) => {
            let (total, used) = memory_by_first_query(device)?;
            Ok(Memory { total, reserved: 0, used })
        }
        Err(cause) => Err(cause),
    }
}

pub fn is_in_mig_mode(device: &Device) -> Result<bool, NvmlError> {
    optional(device.mig_mode()).map(|mode| mode.is_some_and(|mode| mode.current != 0))
}

/// Turns the errors by which a card or its driver says "I do not have that" into None.
pub fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

impl Reading {
    /// Returns the answer's value, or else lists `what` as unsupported or unwatched.
    pub fn note<T>(&mut self, what: &'static str, answer: Result<T, NvmlError>) -> Option<T> {
        match optional(answer) {
            Ok(Some(value)) => return Some(value),
            Ok(None) => self.unsupported.push(what),
            Err(cause) => self.unwatched.push(format!("its {what} cannot be read; {}", in_words(&cause))),
        }
        None
    }

    pub fn unfit(cause: &NvmlError) -> Self {
        Self { sign: Sign::Unfit(in_words(cause)), ..Self::default() }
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
    if set.contains(&REMAPPING_FAILED) {
        Sign::Unfit("it has failed to remap its memory".into())
    } else if set.contains(&RECOVERY_ACTION) {
        Sign::Unfit("the driver asks for a reset".into())
    } else if set.is_empty() {
        Sign::Well
    } else {
        Sign::Damaged
    }
}

/// A MIG instance has the health of its real card, and no figure for utilisation.
pub fn read(session: Session, address: &Address) -> Result<Reading, NvmlError> {
    let card = session.real_card(address.card)?;
    let own = session.device(address)?;
    // A card that cannot even tell its memory is unfit, so this error is passed on.
    let mut reading = Reading { used_bytes: Some(memory_of(&own)?.used), ..Reading::default() };
    reading.sign = sign_of(&card, &mut reading);
    if address.instance.is_none() {
        let mig_mode = reading.note("MIG mode", is_in_mig_mode(&card));
        if mig_mode == Some(true) {
            reading.sign = Sign::Unfit(IN_MIG_MODE.into());
        }
        reading.busy_percent = reading.note("utilisation", card.utilization_rates()).map(|rates| rates.gpu);
        // An instance would count its card's power once more.
        reading.milliwatts = reading.note("power", optional(card.power_usage())).flatten();
    }
    reading.celsius =
        reading.note("temperature", optional(card.temperature(TemperatureSensor::Gpu))).flatten();
    // Surveys read these three for themselves. Here they are read only so that a failure is reported.
    reading.note("processes", running_processes(&own));
    reading.note("clients of MPS", optional(mps_clients(&own)));
    reading.note("compute mode", optional(card.compute_mode()));
    Ok(reading)
}

pub fn in_words(cause: &NvmlError) -> String {
    match cause {
        NvmlError::GpuLost => "it has fallen off the bus".into(),
        cause => format!("NVML says: {cause}"),
    }
}
