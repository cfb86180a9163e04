//! The C types of `nvml.h`.

use std::ffi::{CStr, c_char};

pub type Code = u32;
pub type Outcome<T = ()> = Result<T, Code>;
pub type Device = usize;

pub const UNINITIALIZED: Code = 1;
pub const INVALID_ARGUMENT: Code = 2;
pub const NOT_SUPPORTED: Code = 3;
pub const NO_PERMISSION: Code = 4;
pub const NOT_FOUND: Code = 6;
pub const INSUFFICIENT_SIZE: Code = 7;
pub const DRIVER_NOT_LOADED: Code = 9;
pub const TIMEOUT: Code = 10;
pub const GPU_IS_LOST: Code = 15;
pub const OPERATING_SYSTEM: Code = 17;
pub const UNKNOWN: Code = 999;

/// A pointer argument. Only the C caller makes one, and promises that it is null or valid.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    /// Makes an argument for a call that NVML makes to itself. `value` must outlast that call.
    pub fn to(value: &mut T) -> Self {
        Self(value)
    }

    pub fn get(self) -> Outcome<T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }.copied().ok_or(INVALID_ARGUMENT)
    }

    /// Points to an element of an array that the caller promises to be long enough.
    pub fn at(self, position: usize) -> Self {
        Self(self.0.wrapping_add(position))
    }

    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }

    pub fn set(self, value: T) -> Outcome {
        self.fill(1, &[value])
    }

    fn fill(self, room: u32, values: &[T]) -> Outcome {
        match values.len() {
            0 => Ok(()),
            needed if needed > room as usize => Err(INSUFFICIENT_SIZE),
            _ if self.0.is_null() => Err(INVALID_ARGUMENT),
            needed => {
                // SAFETY: the caller promises room for `room` values.
                unsafe { self.0.copy_from(values.as_ptr(), needed) };
                Ok(())
            }
        }
    }

    /// Reads the list's room from `count`, and writes its length there.
    pub fn set_list(self, count: Out<u32>, values: &[T]) -> Outcome {
        let room = count.get()?;
        count.set(values.len() as u32)?;
        self.fill(room, values)
    }
}

impl Out<c_char> {
    pub fn text(self) -> Outcome<String> {
        self.get()?;
        // SAFETY: the caller's promise, for an argument that is a C string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }

    pub fn set_text(self, room: u32, text: &str) -> Outcome {
        self.fill(room, &text.bytes().chain([0]).map(|byte| byte as c_char).collect::<Vec<_>>())
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemoryV2 {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProcessInfo {
    pub pid: u32,
    pub used: u64,
    pub instances: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ShortProcessInfo {
    pub pid: u32,
    pub used: u64,
}

/// The second field is the process's protected memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WideProcessInfo(pub ProcessInfo, pub u64);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sample {
    pub pid: u32,
    pub micros: u64,
    pub percents: [u32; 4],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ShortPciInfo {
    id: [u8; 16],
    /// Domain, bus, device, and the device's and subsystem's ids.
    numbers: [u32; 5],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PciInfo {
    pub short: ShortPciInfo,
    id: [u8; 32],
}

impl PciInfo {
    pub fn new(bus: u32, id: &str) -> Self {
        fn padded<const LENGTH: usize>(text: &str) -> [u8; LENGTH] {
            std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
        }
        Self { short: ShortPciInfo { id: padded(&id[4..]), numbers: [0, bus, 0, 0x10de, 0] }, id: padded(id) }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Event {
    pub device: Device,
    pub kind: u64,
    pub data: u64,
    pub instances: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct FieldValue {
    pub id: u32,
    scope: u32,
    times: [i64; 2],
    kind: u32,
    code: Code,
    value: u64,
}

impl FieldValue {
    const UNSIGNED: u32 = 1;

    pub fn with(self, value: Option<u64>) -> Self {
        Self {
            kind: Self::UNSIGNED,
            code: value.map_or(NOT_SUPPORTED, |_| 0),
            value: value.unwrap_or(0),
            ..self
        }
    }
}
