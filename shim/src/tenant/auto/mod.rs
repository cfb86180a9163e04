//! Under `gpuslice auto` the shim is in every program of the machine. It then does nothing at all until
//! `cuInit`, where the daemon gives it its cards. It books them at its first call that does more than look.

mod daemon;
pub mod nvml_notes;

use super::standing::{self, Standing};
use super::{mps, path};
use crate::driver::cuda::{OPERATING_SYSTEM, Outcome};
use crate::sys;
use alloc::{ffi::CString, format};
use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*};
use daemon::{Answer, Failure};

/// A C string that is never freed.
struct Text(AtomicPtr<c_char>);

impl Text {
    const fn none() -> Self {
        Self(AtomicPtr::new(core::ptr::null_mut()))
    }

    fn set(&self, text: &[u8]) {
        self.0.store(CString::new(text).unwrap_or_default().into_raw(), Release);
    }

    fn get(&self) -> Option<&'static CStr> {
        // SAFETY: it is null or a C string that is never freed.
        unsafe { self.0.load(Acquire).as_ref().map(|text| CStr::from_ptr(text)) }
    }
}

/// The program's `CUDA_VISIBLE_DEVICES` at `cuInit`. Its numbers are the machine's, not the tenant's.
static NAMED: Text = Text::none();
/// The UUIDs of the cards that the program is shown.
static VISIBLE: Text = Text::none();
static SLICE_BYTES: AtomicU64 = AtomicU64::new(0);
static CARDS_ON_MACHINE: AtomicUsize = AtomicUsize::new(0);

pub fn visible_cards() -> Option<&'static CStr> {
    VISIBLE.get()
}

/// A program that has set `CUDA_VISIBLE_DEVICES` knows its cards by the machine's numbers, also in NVML.
pub fn has_named_its_cards() -> bool {
    NAMED.get().is_some()
}

/// Returns the memory that the process is going to book, for as long as it only looks at its cards.
pub fn planned_bytes() -> Option<u64> {
    standing::is(Standing::Looking).then(|| SLICE_BYTES.load(Relaxed))
}

fn ask(verb: &str) -> Outcome<Answer> {
    static TOLD: AtomicBool = AtomicBool::new(false);
    let failure = match daemon::ask(verb, NAMED.get().map(CStr::to_bytes)) {
        Ok(answer) => return Ok(answer),
        Err(failure) => failure,
    };
    if matches!(failure, Failure::Interrupted) {
        daemon::leave_queue();
    }
    let reason = match &failure {
        Failure::NoDaemon => {
            "the gpuslice daemon does not answer; root can start it, or run `gpuslice auto off`"
        }
        Failure::Interrupted => "its wait for a slice was interrupted",
        Failure::Refused(reason) => reason,
    };
    if !TOLD.swap(true, Relaxed) {
        sys::warn(format_args!("no GPU for this process: {reason}"));
    }
    Err(OPERATING_SYSTEM)
}

fn explain_hidden_cards() {
    let shown = VISIBLE.get().map_or(0, |list| list.to_bytes().split(|&byte| byte == b',').count());
    if !has_named_its_cards() {
        nvml_notes::explain_count(shown, CARDS_ON_MACHINE.load(Relaxed));
    }
}

/// Books a slice on the cards that the process was shown, or else on any.
#[cold]
pub fn book() -> Outcome {
    let shown = VISIBLE.get().and_then(|list| list.to_str().ok());
    let verb = shown.map_or("take".into(), |list| format!("take {list}"));
    let Answer::Slice { folder, uuids } = ask(&verb)? else {
        standing::set(Standing::Aside);
        return Ok(());
    };
    if shown.is_none() {
        VISIBLE.set(uuids.as_bytes());
    }
    path::adopt(folder.as_bytes());
    standing::set(Standing::InTenant);
    explain_hidden_cards();
    nvml_notes::explain_memory();
    Ok(())
}

/// Asks the daemon for the process's cards at `cuInit`. After a success, the process is no longer unenrolled.
pub fn enrol() -> Outcome {
    path::ensure_remembered();
    if !standing::is(Standing::Unenrolled) {
        return Ok(());
    }
    // Once another thread has the cards, the variable may be ours.
    if let Some(list) = sys::settled_variable(c"CUDA_VISIBLE_DEVICES")
        && VISIBLE.get().is_none()
    {
        NAMED.set(&list);
    }
    let Answer::Cards { uuids, slice_mib, on_machine } = ask("look")? else {
        standing::set(Standing::Aside);
        return Ok(());
    };
    CARDS_ON_MACHINE.store(on_machine, Relaxed);
    // MPS must be told the slice's share before `cuInit`.
    if uuids.is_empty() || mps::is_in_reach() {
        return book();
    }
    SLICE_BYTES.store(slice_mib << 20, Relaxed);
    VISIBLE.set(uuids.as_bytes());
    standing::begin_looking();
    explain_hidden_cards();
    Ok(())
}
