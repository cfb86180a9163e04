//! Runs a command as a child, so that to the caller this process behaves as the command would.

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::{prctl, resource};
use nix::unistd::{Pid, getpgid, getpgrp};
use procfs::process::Process;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::{io, thread, time::Duration};

/// With these signals a shell stops and continues the whole job, so they must act on this process too.
const JOB_CONTROL: [Signal; 4] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];
/// In this time a signal for a whole group has reached all of it.
const DELIVERY: Duration = Duration::from_millis(20);
/// The witness forgets its signals when this process has had none for so long.
const MEMORY_MILLIS: u16 = 500;

/// A process in our group that blocks signals. A signal that is pending there was sent to the whole group.
struct Witness {
    process: Option<Child>,
    /// One bit for each signal.
    seen: u64,
}

impl Witness {
    /// The process inherits our blocked signals, and ends with its stdin. If it cannot start, no signal counts as seen.
    fn start_process() -> Option<Child> {
        Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()
    }

    fn pending(&self) -> u64 {
        let Some(child) = &self.process else { return 0 };
        let status = Process::new(child.id() as i32).and_then(|process| process.status());
        status.map_or(0, |status| status.shdpnd)
    }

    /// Replaces the process, since that is the only way to clear its pending signals.
    fn renew(&mut self) {
        let new = Self::start_process();
        if let Some(mut old) = std::mem::replace(&mut self.process, new) {
            // Both calls fail only if the process is gone already.
            let _ = old.kill();
            let _ = old.wait();
        }
    }

    /// Drops the signals that reached the witness and not this process, as from `pkill -P`.
    fn forget(&mut self) {
        self.seen = 0;
        if self.pending() != 0 {
            self.renew();
        }
    }

    /// Returns whether the signal has reached the witness too, and then forgets it.
    fn take_signal(&mut self, signal: i32) -> bool {
        thread::sleep(DELIVERY);
        self.seen |= self.pending();
        self.renew();
        let bit = 1 << (signal - 1);
        let has_seen = self.seen & bit != 0;
        self.seen &= !bit;
        has_seen
    }
}

/// Passes on each signal that has not reached the command by itself, as the terminal's and the daemon's do.
#[allow(unsafe_code)]
pub fn run(command: &mut Command, daemons_pid: impl Fn() -> Option<i32>) -> io::Result<ExitStatus> {
    let mut awaited = SigSet::all();
    for signal in JOB_CONTROL {
        awaited.remove(signal);
    }
    let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: no handler is installed, and the closure makes only system calls.
    unsafe {
        // If that signal were ignored, the kernel would throw the command's status away.
        let inherited_action = signal(Signal::SIGCHLD, SigHandler::SigDfl)?;
        command.pre_exec(move || {
            signal(Signal::SIGCHLD, inherited_action)?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(inherited_mask.thread_set_mask()?)
        });
    }
    let mut witness = Witness { process: Witness::start_process(), seen: 0 };
    let mut child = command.spawn()?;
    let pid = Pid::from_raw(child.id() as i32);
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        let ready = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], MEMORY_MILLIS);
        if ready == Ok(0) {
            witness.forget();
            continue;
        }
        let Ok(Some(got)) = signals.read_signal() else { continue };
        let number = got.ssi_signo as i32;
        if number == libc::SIGCHLD {
            continue;
        }
        let was_for_group = witness.take_signal(number);
        let has_reached_command = was_for_group && getpgid(Some(pid)) == Ok(getpgrp());
        if !has_reached_command && daemons_pid() != Some(got.ssi_pid as i32) {
            // SAFETY: the call takes only numbers. Unlike `nix`, it takes real-time signals too.
            unsafe { libc::kill(pid.as_raw(), number) };
        }
    };
    // The signals that are still pending were for the command. The next one is for this process.
    fcntl(&signals, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    while signals.read_signal()?.is_some() {}
    inherited_mask.thread_set_mask()?;
    Ok(status)
}

/// Ends this process as the command has ended.
///
/// A shell stops a script only if the command has died of the signal, and not if it gives a code for that.
#[allow(unsafe_code)]
pub fn end_alike(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return (status.code().unwrap_or(0) as u8).into() };
    if let Ok(cause) = Signal::try_from(number) {
        // If one of these steps fails, the exit code below still names the signal.
        // This process dumps no core, since the command has left its own.
        let _ = resource::setrlimit(resource::Resource::RLIMIT_CORE, 0, 0);
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(cause, SigHandler::SigDfl) };
        let _ = SigSet::from(cause).thread_unblock();
        let _ = raise(cause);
    }
    (128 + number as u8).into()
}
