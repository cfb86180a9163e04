//! The C side of every export.

use gpuslice_sim::Board;
use std::cell::Cell;
use std::ffi::{CStr, c_char};

pub type Handle = usize;
pub type Address = u64;
pub type Outcome<T = ()> = Result<T, Error>;

macro_rules! errors {
    ($($variant:ident = $code:literal $name:literal $text:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Error { $($variant = $code,)* }
        pub const ERROR_TEXTS: &[(i32, &CStr, &CStr)] = &[(0, c"CUDA_SUCCESS", c"no error"), $(($code, $name, $text),)*];
    };
}

errors! {
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE" c"invalid argument",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY" c"out of memory",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED" c"initialization error",
    DeviceUnavailable = 46 c"CUDA_ERROR_DEVICE_UNAVAILABLE" c"CUDA-capable device(s) is/are busy or unavailable",
    NoDevice = 100 c"CUDA_ERROR_NO_DEVICE" c"no CUDA-capable device is detected",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE" c"invalid device ordinal",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT" c"invalid device context",
    FileNotFound = 301 c"CUDA_ERROR_FILE_NOT_FOUND" c"file not found",
    OperatingSystem = 304 c"CUDA_ERROR_OPERATING_SYSTEM" c"OS call failed or operation not supported on this OS",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE" c"invalid resource handle",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE" c"the operation cannot be performed in the present state",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND" c"named symbol not found",
    NotReady = 600 c"CUDA_ERROR_NOT_READY" c"device not ready",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED" c"operation not supported",
    MpsConnectionFailed = 805 c"CUDA_ERROR_MPS_CONNECTION_FAILED" c"MPS client failed to connect to the MPS control daemon or the MPS server",
    MpsRpcFailure = 806 c"CUDA_ERROR_MPS_RPC_FAILURE" c"the remote procedural call between the MPS server and the MPS client failed",
    MpsServerNotReady = 807 c"CUDA_ERROR_MPS_SERVER_NOT_READY" c"MPS server is not ready to accept new MPS client requests",
    MpsClientTerminated = 810 c"CUDA_ERROR_MPS_CLIENT_TERMINATED" c"the MPS client has been terminated by the server",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED" c"operation not permitted when stream is capturing",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED" c"operation failed due to a previous error during capture",
    CaptureImplicit = 906 c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" c"operation would make the legacy stream depend on a capturing blocking stream",
    CapturedEvent = 907 c"CUDA_ERROR_CAPTURED_EVENT" c"operation not permitted on an event last recorded in a capturing stream",
}

pub fn require(condition: bool) -> Outcome {
    condition.then_some(()).ok_or(Error::InvalidValue)
}

/// A pointer argument. Only the C caller makes one, and promises that it is null or valid.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T: Copy> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Element `index` of an array that the call's other arguments say is long enough.
    pub fn at(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    pub fn get(self) -> Outcome<T> {
        require(!self.is_null())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { self.0.read_unaligned() })
    }

    /// Writes a result, unless the caller has passed null to decline it.
    pub fn offer(self, value: T) -> Outcome {
        if self.is_null() { Ok(()) } else { self.set(value) }
    }

    pub fn set(self, value: T) -> Outcome {
        require(!self.is_null())?;
        // SAFETY: the caller's promise.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

impl Ptr<c_char> {
    pub fn text(self) -> Outcome<String> {
        require(!self.is_null())?;
        // SAFETY: the caller's promise, for an argument that is a C string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }

    pub fn set_text(self, room: i32, text: &str) -> Outcome {
        require(room > 0)?;
        let bytes = text.bytes().take(room as usize - 1).chain([0]);
        for (index, byte) in bytes.enumerate() {
            self.at(index).set(byte as c_char)?;
        }
        Ok(())
    }
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    pub const DEVICE: u32 = 1;
    pub const HOST: u32 = 2;
}

/// The first fields of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemoryProperties {
    pub kind: u32,
    pub handle_kinds: u32,
    pub location: Location,
}

pub struct Export {
    pub name: &'static str,
    pub address: fn() -> usize,
}

pub const fn is_per_thread(name: &str) -> bool {
    matches!(name.as_bytes(), [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'])
}

/// Says whether a call works while the process is locked for a checkpoint.
pub const fn is_checkpoint_call(name: &str) -> bool {
    matches!(name.as_bytes(), [b'c', b'u', b'C', b'h', b'e', b'c', b'k', ..])
}

/// Returns the code that an export answers with, and counts a failure on the board.
pub fn code_of(outcome: Outcome) -> i32 {
    let Err(error) = outcome else { return 0 };
    if error != Error::NotReady
        && let Some(board) = Board::beside_library()
    {
        board.note_failed_call();
    }
    error as i32
}

thread_local! {
    /// The call in progress came in by its form for per-thread default streams.
    pub static PER_THREAD_FORM: Cell<bool> = const { Cell::new(false) };
}
