//! Deals with the limits, descriptors and signals that a process inherits from the one that started it.

use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use procfs::process::{LimitValue, Process};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// systemd gives a service this hard limit on descriptors.
const USUAL_DESCRIPTORS: u64 = 512 << 10;
const USUAL_STACK: u64 = 8 << 20;

/// Sets the first of the `choices` that this user may set.
/// Each is a soft and a hard limit, given the present hard limit.
/// If none is allowed, the daemon works with the limit that it has inherited.
fn set_limit<const N: usize>(kind: Resource, choices: impl FnOnce(u64) -> [(u64, u64); N]) {
    let Ok((_, present_hard)) = getrlimit(kind) else { return };
    for (soft, hard) in choices(present_hard) {
        let outcome = setrlimit(kind, soft, hard);
        if outcome.is_ok() {
            return;
        }
    }
}

/// Raises the soft limit on descriptors to the hard one.
pub fn raise_descriptor_limit() {
    set_limit(Resource::RLIMIT_NOFILE, |hard| [(hard, hard)]);
}

pub fn descriptor_limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft as usize)
}

/// Drops the priority, the CPUs and the limits of the job that started this process, as far as this user may.
fn shed_job_settings() {
    use Resource::*;
    let mut cpus = CpuSet::new();
    for cpu in 0..CpuSet::count() {
        // Setting fails only for a number beyond the count.
        let _ = cpus.set(cpu);
    }
    // If these two fail, the daemon works with the processors and the signal mask that it has inherited.
    let _ = sched_setaffinity(Pid::this(), &cpus);
    let _ = SigSet::empty().thread_set_mask();
    for kind in [RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NPROC] {
        set_limit(kind, |hard| [(RLIM_INFINITY, RLIM_INFINITY), (hard, hard)]);
    }
    set_limit(RLIMIT_NOFILE, |hard| {
        let wanted = USUAL_DESCRIPTORS.max(hard);
        [(wanted, wanted), (hard, hard)]
    });
    set_limit(RLIMIT_STACK, |hard| [(USUAL_STACK, RLIM_INFINITY), (hard.min(USUAL_STACK), hard)]);
    const IOPRIO_WHO_PROCESS: i32 = 1;
    // SAFETY: the calls take only numbers, and zero is a valid `sched_param`.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 0);
        libc::sched_setscheduler(0, libc::SCHED_OTHER, &std::mem::zeroed());
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, 0);
    }
    umask(Mode::from_bits_truncate(0o022));
    // A user other than root may not be allowed to lower the score.
    let _ = std::fs::write("/proc/self/oom_score_adj", "0");
}

/// The process's hard limits and its priority, which only root can win back. For each figure, more is better.
fn privileges(process: Process) -> Option<Vec<u64>> {
    let limits = process.limits().ok()?;
    let stat = process.stat().ok()?;
    let hard = [
        limits.max_address_space,
        limits.max_cpu_time,
        limits.max_data_size,
        limits.max_file_size,
        limits.max_processes,
        limits.max_open_files,
        limits.max_stack_size,
    ];
    let hard = hard.map(|limit| if let LimitValue::Value(most) = limit.hard_limit { most } else { u64::MAX });
    let priority =
        if stat.policy == Some(libc::SCHED_IDLE as u32) { 0 } else { 20 - stat.nice.max(0) as u64 };
    Some(hard.into_iter().chain([priority]).collect())
}

/// Tells whether a daemon started by the process `pid` would be better off than this one in something,
/// and worse in nothing.
pub fn is_better_placed(pid: i32) -> bool {
    let privileges_of = |process: procfs::ProcResult<Process>| privileges(process.ok()?);
    let Some(own) = privileges_of(Process::myself()) else { return false };
    let Some(other) = privileges_of(Process::new(pid)) else { return false };
    own != other && own.iter().zip(&other).all(|(own, other)| other >= own)
}

/// Forks a child in a session of its own, and returns true in the child. Call this only before any thread is started.
pub fn detach() -> nix::Result<bool> {
    // SAFETY: the process has one thread, so the child may do anything.
    if unsafe { nix::unistd::fork() }?.is_parent() {
        return Ok(false);
    }
    nix::unistd::setsid()?;
    shed_job_settings();
    // An inherited pipe or lock would stay open for as long as the daemon runs.
    let entries = Process::myself().and_then(|own| own.fd()).into_iter().flatten().flatten();
    let inherited: Vec<i32> = entries.map(|entry| entry.fd).collect();
    for descriptor in inherited.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    Ok(true)
}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main`, and so loses what the process inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed, and Rust is about to do the same.
        let inherited = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        SIGPIPE_WAS_IGNORED.store(inherited == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Has the command inherit SIGPIPE as this process did.
pub fn keep_ignoring_sigpipe(command: &mut Command) {
    if SIGPIPE_WAS_IGNORED.load(Relaxed) {
        // SAFETY: the closure makes one system call, which installs no handler.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
}
