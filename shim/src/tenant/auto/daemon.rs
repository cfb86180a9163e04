//! The shim's side of `AUTO_SOCKET`.

use crate::sys::{self, File};
use alloc::{ffi::CString, format, string::String};
use core::ffi::CStr;
use gpuslice_abi::{AUTO_SHIM, AUTO_SOCKET, MILLIS, Nanos, SYSTEM_HOME};

/// The daemon may be restarting.
const DAEMON_PATIENCE: Nanos = 10_000 * MILLIS;
const ANSWER_PATIENCE: Nanos = 30_000 * MILLIS;
const RETRY: Nanos = 100 * MILLIS;
/// How often a process in the queue checks that its FIFO is still there.
const QUEUE_CHECK: Nanos = 5_000 * MILLIS;

pub enum Failure {
    NoDaemon,
    Interrupted,
    Refused(String),
}

pub enum Answer {
    Cards { uuids: String, slice_mib: u64, on_machine: usize },
    Slice { folder: String, uuids: String },
    Aside,
}

/// Returns the daemon's answer, which is empty if none came.
fn send(verb: &str, visible: Option<&[u8]>) -> Result<String, Failure> {
    let visible = visible.map(|list| [b"\n", list].concat()).unwrap_or_default();
    let path = format!("{SYSTEM_HOME}/{AUTO_SOCKET}");
    let Some(socket) = File::ask(path.as_bytes(), &[verb.as_bytes(), &visible].concat()) else {
        return Ok(String::new());
    };
    let has_answer = socket.becomes_readable(ANSWER_PATIENCE).ok_or(Failure::Interrupted)?;
    Ok(if has_answer { String::from_utf8_lossy(&socket.beginning()).into_owned() } else { String::new() })
}

pub fn leave_queue() {
    // The process has stopped waiting, and has nothing more to try if the daemon does not hear this.
    let _ = send("leave", None);
}

fn sleep_in_queue(wake: &CStr) -> Result<(), Failure> {
    let Ok(fifo) = File::open(wake, libc::O_RDWR) else {
        sys::sleep(MILLIS);
        return Ok(());
    };
    loop {
        let is_woken = fifo.becomes_readable(QUEUE_CHECK).ok_or(Failure::Interrupted)?;
        if is_woken || !sys::exists(wake) || !sys::exists(AUTO_SHIM) {
            return Ok(());
        }
    }
}

/// Threads may do this side by side: the daemon gives a process the same answer each time.
pub fn ask(verb: &str, visible: Option<&[u8]>) -> Result<Answer, Failure> {
    let mut deadline = sys::now() + DAEMON_PATIENCE;
    let mut has_waited = false;
    // The file goes when `gpuslice auto` is switched off.
    while sys::exists(AUTO_SHIM) {
        let answer = send(verb, visible)?;
        let mut lines = answer.split('\n');
        match [(); 4].map(|()| lines.next().unwrap_or_default()) {
            ["cards", uuids, mib, count] => {
                let slice_mib = mib.parse().unwrap_or(0);
                let on_machine = count.parse().unwrap_or(0);
                return Ok(Answer::Cards { uuids: uuids.into(), slice_mib, on_machine });
            }
            ["slice", folder, uuids, _] => {
                return Ok(Answer::Slice { folder: folder.into(), uuids: uuids.into() });
            }
            ["wait", wake, reason, _] => {
                if !has_waited {
                    has_waited = true;
                    sys::warn(format_args!("waiting in the queue: {reason}"));
                }
                sleep_in_queue(&CString::new(wake).unwrap_or_default())?;
                deadline = sys::now() + DAEMON_PATIENCE;
            }
            ["aside", ..] => return Ok(Answer::Aside),
            ["refused", reason, ..] => return Err(Failure::Refused(reason.into())),
            _ if sys::now() > deadline => return Err(Failure::NoDaemon),
            _ => sys::sleep(RETRY),
        }
    }
    if has_waited {
        leave_queue();
    }
    Ok(Answer::Aside)
}
