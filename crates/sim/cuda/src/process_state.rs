//! How far the process is in a checkpoint, and the lock that holds up its calls meanwhile.

use crate::process::devices;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};

/// The numbers are those of `CUprocessState`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Locked,
    Checkpointed,
    Failed,
}

static STATE: Mutex<State> = Mutex::new(State::Running);
static UNLOCKED: Condvar = Condvar::new();
static IS_LOCKED: AtomicBool = AtomicBool::new(false);

pub fn state() -> State {
    *STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn enter(state: State) {
    *STATE.lock().unwrap_or_else(PoisonError::into_inner) = state;
    IS_LOCKED.store(state != State::Running, SeqCst);
    if let Ok([first, ..]) = devices() {
        first.board.set_locked(first.client, state != State::Running);
    }
    UNLOCKED.notify_all();
}

/// Documented: while a process is locked its calls block. Assumed: all of them do.
#[inline]
pub fn wait_while_locked() {
    if IS_LOCKED.load(SeqCst) && devices().is_ok() {
        let state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
        // Only the wait matters, so the guard goes, poisoned or not.
        drop(UNLOCKED.wait_while(state, |state| *state != State::Running));
    }
}
