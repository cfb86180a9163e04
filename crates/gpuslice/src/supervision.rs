//! Runs a command as a child, so that to the caller this process behaves as the command would.

use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, raise, signal};
use nix::sys::{prctl, resource, signalfd::SignalFd};
use nix::unistd::Pid;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

/// Signals are passed on, but for the terminal's and the daemon's, which reach the command by themselves.
#[allow(unsafe_code)]
pub fn run(command: &mut Command, daemons_pid: impl Fn() -> Option<i32>) -> io::Result<ExitStatus> {
    let awaited = SigSet::from_iter(PASSED_ON) | Signal::SIGCHLD;
    let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&awaited, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)?;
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
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Ok(Some(got)) = signals.read_signal() else { continue };
        let signal = Signal::try_from(got.ssi_signo as i32)?;
        let has_reached_it = || got.ssi_code == libc::SI_KERNEL || daemons_pid() == Some(got.ssi_pid as i32);
        if signal != Signal::SIGCHLD && !has_reached_it() {
            let _ = kill(Pid::from_raw(child.id() as i32), signal);
        }
    }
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
