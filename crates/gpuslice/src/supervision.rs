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

/// With these the shell stops the whole job and lets it go on, this process too.
const JOB_CONTROL: [Signal; 4] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];
/// In this time a signal for a whole group has reached all of it.
const DELIVERY: Duration = Duration::from_millis(20);
/// For how long the witness remembers a signal.
const MEMORY_MILLIS: u16 = 500;

/// A process in our group that takes no signal. One that is pending there was sent to the whole group.
struct Witness {
    process: Option<Child>,
    /// One bit for each signal.
    seen: u64,
}

impl Witness {
    /// It has the caller's signals blocked, and ends with its stdin.
    fn start_process() -> Option<Child> {
        Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()
    }

    fn pending(&self) -> u64 {
        let status =
            |child: &Child| Process::new(child.id() as i32).and_then(|process| process.status()).ok();
        self.process.as_ref().and_then(status).map_or(0, |status| status.shdpnd)
    }

    /// Only a new process has none pending.
    fn renew(&mut self) {
        if let Some(mut old) = std::mem::replace(&mut self.process, Self::start_process()) {
            let _ = old.kill();
            let _ = old.wait();
        }
    }

    /// For signals that reached it and not this process, as from `pkill -P`.
    fn forget(&mut self) {
        self.seen = 0;
        if self.pending() != 0 {
            self.renew();
        }
    }

    fn has_seen(&mut self, signal: i32) -> bool {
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
    JOB_CONTROL.into_iter().for_each(|signal| awaited.remove(signal));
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
        if poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], MEMORY_MILLIS) == Ok(0) {
            witness.forget();
            continue;
        }
        let Ok(Some(got)) = signals.read_signal() else { continue };
        let number = got.ssi_signo as i32;
        if number == libc::SIGCHLD {
            continue;
        }
        let has_reached_group = witness.has_seen(number) && getpgid(Some(pid)) == Ok(getpgrp());
        if !has_reached_group && daemons_pid() != Some(got.ssi_pid as i32) {
            // SAFETY: the call takes only numbers. Unlike `nix`, it takes real-time signals too.
            unsafe { libc::kill(pid.as_raw(), number) };
        }
    };
    // Those that are left were for the command. The next one is for this process.
    fcntl(&signals, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    while signals.read_signal()?.is_some() {}
    inherited_mask.thread_set_mask()?;
    Ok(status)
}

/// A shell stops a script only if the command has died of the signal, and not if it gives a code for that.
#[allow(unsafe_code)]
pub fn end_alike(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return (status.code().unwrap_or(0) as u8).into() };
    if let Ok(cause) = Signal::try_from(number) {
        // The command has left its own core, if any.
        let _ = resource::setrlimit(resource::Resource::RLIMIT_CORE, 0, 0);
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(cause, SigHandler::SigDfl) };
        let _ = SigSet::from(cause).thread_unblock();
        let _ = raise(cause);
    }
    (128 + number as u8).into()
}
