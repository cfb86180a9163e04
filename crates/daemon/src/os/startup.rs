//! What a process inherits from the one that started it.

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

/// What systemd gives a service as its hard limit.
const USUAL_DESCRIPTORS: u64 = 512 << 10;
const USUAL_STACK: u64 = 8 << 20;

/// As far as this user may.
pub fn raise_descriptor_limit() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}

pub fn descriptor_limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft as usize)
}

/// Drops the priority, the CPUs and the limits of the job that started this process, as far as this user may.
fn shed_job_settings() {
    use Resource::*;
    let mut cpus = CpuSet::new();
    (0..CpuSet::count()).for_each(|cpu| _ = cpus.set(cpu));
    // The daemon also works with the processors and the signal mask that it has inherited.
    let _ = sched_setaffinity(Pid::this(), &cpus);
    let _ = SigSet::empty().thread_set_mask();
    let unlimited =
        [RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NPROC].map(|kind| (kind, RLIM_INFINITY));
    for (kind, wanted) in unlimited.into_iter().chain([(RLIMIT_NOFILE, USUAL_DESCRIPTORS)]) {
        let Ok((_, hard)) = getrlimit(kind) else { continue };
        let _ = setrlimit(kind, wanted.max(hard), wanted.max(hard)).or_else(|_| setrlimit(kind, hard, hard));
    }
    let _ = getrlimit(RLIMIT_STACK).and_then(|(_, hard)| {
        setrlimit(RLIMIT_STACK, USUAL_STACK, RLIM_INFINITY)
            .or_else(|_| setrlimit(RLIMIT_STACK, hard.min(USUAL_STACK), hard))
    });
    const IOPRIO_WHO_PROCESS: i32 = 1;
    // SAFETY: the calls take only numbers, and zero is a valid `sched_param`.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 0);
        libc::sched_setscheduler(0, libc::SCHED_OTHER, &std::mem::zeroed());
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, 0);
    }
    umask(Mode::from_bits_truncate(0o022));
    let _ = std::fs::write("/proc/self/oom_score_adj", "0");
}

/// What only root can win back, each with more being better.
fn privileges(process: Process) -> Option<Vec<u64>> {
    let (limits, stat) = (process.limits().ok()?, process.stat().ok()?);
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

/// Whether a daemon that this process started would be better off than we are, and worse off in nothing.
pub fn is_better_placed(pid: i32) -> bool {
    let [own, other] = [Process::myself(), Process::new(pid)].map(|process| privileges(process.ok()?));
    own.zip(other)
        .is_some_and(|(own, other)| own != other && own.iter().zip(&other).all(|(own, other)| other >= own))
}

/// Forks a child in a session of its own, and returns true in it. Only before any thread is started.
pub fn detach() -> nix::Result<bool> {
    // SAFETY: the process has one thread, so the child may do anything.
    if unsafe { nix::unistd::fork() }?.is_parent() {
        return Ok(false);
    }
    nix::unistd::setsid()?;
    shed_job_settings();
    // An inherited pipe or lock would stay open for as long as the daemon runs.
    let inherited: Vec<i32> = procfs::process::Process::myself()
        .and_then(|own| own.fd())
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.fd)
        .collect();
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
        SIGPIPE_WAS_IGNORED
            .store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) } == libc::SIG_IGN, Relaxed);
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
