//! Work that can hang on somebody else's file system: reading a process's memory, or writing to its stderr.

use nix::unistd::gettid;
use procfs::process::Process;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::{io, thread, time::Duration};

const LOOK: Duration = Duration::from_millis(20);

/// An errand has a thread of its own, which is left behind if it hangs.
pub struct Errand<T> {
    outcome: mpsc::Receiver<T>,
    /// The thread's id, which is zero until the thread has started.
    thread: Arc<AtomicI32>,
}

impl<T: Send + 'static> Errand<T> {
    pub fn start(work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let (reply, outcome) = mpsc::channel();
        let own = Self { outcome, thread: Arc::default() };
        let thread = own.thread.clone();
        thread::Builder::new().name("errand".into()).spawn(move || {
            thread.store(gettid().as_raw(), Relaxed);
            // The send fails only if the caller has dropped the errand.
            let _ = reply.send(work());
        })?;
        Ok(own)
    }

    fn is_asleep(&self) -> bool {
        let thread = self.thread.load(Relaxed);
        thread != 0 && !Process::new(thread).and_then(|own| own.stat()).is_ok_and(|stat| stat.state == 'R')
    }

    /// Gives up once the thread is found asleep twice. A thread that only lacks a CPU is waited for.
    pub fn wait(&self) -> Option<T> {
        let mut times_asleep = 0;
        while times_asleep < 2 {
            if let Ok(outcome) = self.outcome.recv_timeout(LOOK) {
                return Some(outcome);
            }
            if self.is_asleep() {
                times_asleep += 1;
            }
        }
        self.outcome()
    }

    /// Takes the outcome if the work is done, without waiting.
    pub fn outcome(&self) -> Option<T> {
        self.outcome.try_recv().ok()
    }
}
