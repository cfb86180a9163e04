//! Under `gpuslice auto` the shim is in every program of the machine. It then does nothing at all until
//! `cuInit`, where it asks the daemon for a slice.

use super::path;
use super::standing::{self, Standing};
use crate::driver::cuda::{OPERATING_SYSTEM, Outcome};
use crate::sys::{self, File};
use alloc::{ffi::CString, string::String};
use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use gpuslice_abi::{AUTO_SHIM, AUTO_SOCKET, MILLIS, Nanos, SYSTEM_HOME};

/// The daemon may be restarting.
const DAEMON_PATIENCE: Nanos = 10_000 * MILLIS;
const ANSWER_PATIENCE: Nanos = 30_000 * MILLIS;
const RETRY: Nanos = 100 * MILLIS;
/// In the queue: how often to look whether the FIFO is still there.
const QUEUE_CHECK: Nanos = 5_000 * MILLIS;

/// The UUIDs that the program's `CUDA_VISIBLE_DEVICES` meant. Its numbers are the machine's, not the tenant's.
static VISIBLE: AtomicPtr<c_char> = AtomicPtr::new(core::ptr::null_mut());

pub(super) fn visible_cards() -> Option<&'static CStr> {
    // SAFETY: it is null or a C string that is never freed.
    unsafe { VISIBLE.load(Acquire).as_ref().map(|list| CStr::from_ptr(list)) }
}

enum Failure {
    NoDaemon,
    Interrupted,
    Refused(String),
}

/// None where no answer came.
fn ask(verb: &str) -> Result<Option<String>, Failure> {
    let visible =
        sys::variable(c"CUDA_VISIBLE_DEVICES").map(|list| [b"\n", list].concat()).unwrap_or_default();
    let path = [SYSTEM_HOME, "/", AUTO_SOCKET].concat();
    let Some(socket) = File::ask(path.as_bytes(), &[verb.as_bytes(), &visible].concat()) else {
        return Ok(None);
    };
    let has_answer = socket.becomes_readable(ANSWER_PATIENCE).ok_or(Failure::Interrupted)?;
    Ok(has_answer
        .then(|| String::from_utf8_lossy(&socket.beginning()).into_owned())
        .filter(|answer| !answer.is_empty()))
}

fn sleep_in_queue(wake: &CStr) -> Result<(), Failure> {
    let Ok(fifo) = File::open(wake, libc::O_RDWR) else {
        sys::sleep(MILLIS);
        return Ok(());
    };
    while !fifo.becomes_readable(QUEUE_CHECK).ok_or(Failure::Interrupted)?
        && sys::exists(wake)
        && sys::exists(AUTO_SHIM)
    {}
    Ok(())
}

/// Threads may do this side by side: the daemon gives a process the same answer each time.
fn take_slice() -> Result<Standing, Failure> {
    let (mut deadline, mut has_waited) = (sys::now() + DAEMON_PATIENCE, false);
    // The file goes when `gpuslice auto` is switched off.
    while sys::exists(AUTO_SHIM) {
        let answer = ask("take")?.unwrap_or_default();
        let mut lines = answer.splitn(3, '\n');
        match [(); 3].map(|()| lines.next().unwrap_or_default()) {
            ["slice", folder, cards] => {
                VISIBLE.store(CString::new(cards).unwrap_or_default().into_raw(), Release);
                path::adopt(folder.as_bytes());
                return Ok(Standing::InTenant);
            }
            ["wait", wake, reason] => {
                if !core::mem::replace(&mut has_waited, true) {
                    sys::warn(format_args!("waiting in the queue: {reason}"));
                }
                sleep_in_queue(&CString::new(wake).unwrap_or_default())?;
                deadline = sys::now() + DAEMON_PATIENCE;
            }
            ["aside", ..] => return Ok(Standing::Aside),
            ["refused", reason, _] => return Err(Failure::Refused(reason.into())),
            _ if sys::now() > deadline => return Err(Failure::NoDaemon),
            _ => sys::sleep(RETRY),
        }
    }
    let _ = has_waited.then(|| ask("leave"));
    Ok(Standing::Aside)
}

/// Returns whether the process is to join a tenant.
pub fn enrol() -> Outcome<bool> {
    static TOLD: AtomicBool = AtomicBool::new(false);
    path::ensure_remembered();
    if standing::is(Standing::Unenrolled) {
        let state = take_slice().map_err(|failure| {
            let reason = match &failure {
                Failure::NoDaemon => {
                    "the gpuslice daemon does not answer; root can start it, or run `gpuslice auto off`"
                }
                Failure::Interrupted => ask("leave").map_or("", |_| "its wait for a slice was interrupted"),
                Failure::Refused(reason) => reason,
            };
            if !TOLD.swap(true, Relaxed) {
                sys::warn(format_args!("no GPU for this process: {reason}"));
            }
            OPERATING_SYSTEM
        })?;
        standing::set(state);
    }
    Ok(standing::is(Standing::InTenant))
}
