//! `run --detach` and `wait`. A keeper process outlasts the terminal, and notes how its job has ended.
//!
//! Each job has a note in its user's state folder. The keeper holds a lock on it for as long as it runs.

use anyhow::{Context, Result, bail};
use gpuslice_allocation::TenantName;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setpgid, setsid};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub log: PathBuf,
    /// The code is as a shell gives it: 128 and the signal's number for a job that was killed.
    pub exit_code: Option<u8>,
}

pub struct Job {
    pub name: String,
    pub note: Note,
    /// The job's keeper is still running.
    pub is_kept: bool,
}

/// The folder of the notes. Its path has the host's name, since machines may share a home folder.
fn folder() -> Result<PathBuf> {
    let home = std::env::home_dir().context("there is no home folder in which to note the job; set HOME")?;
    let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
    Ok(home.join(".local/state/gpuslice").join(host.trim()).join("jobs"))
}

fn path_of(name: &TenantName) -> Result<PathBuf> {
    Ok(folder()?.join(format!("{name}.json")))
}

impl Note {
    /// Overwrites the note in place. The spaces cover the old text's end, as an exit code is shorter than `null`.
    fn write(&self, file: &File) -> io::Result<()> {
        file.write_all_at(&[serde_json::to_vec(self)?, b"    ".into()].concat(), 0)
    }
}

/// A job's tie to the command that started it. Until the tie is cut, the job writes to that command's terminal.
pub struct Tether {
    log: File,
    to_caller: Cell<Option<PipeWriter>>,
}

impl Tether {
    /// Sends the job's output to its log, and lets the caller end. Call this once the job has its slice or its
    /// place in the queue.
    pub fn cut(&self) {
        let Some(mut to_caller) = self.to_caller.take() else { return };
        // Both fail only for a closed descriptor, and the log is open.
        let _ = dup2_stdout(&self.log);
        let _ = dup2_stderr(&self.log);
        // The job goes on even if the caller has been killed.
        let _ = to_caller.write_all(b"!");
    }
}

/// The part that a process plays after `detach`.
pub enum Role {
    /// This process goes on to book a slice and run the command.
    Job(Tether),
    /// This process is the user's command, and the job is under way.
    Caller { log: PathBuf },
    /// This process is to end with this code. It is the keeper, or the caller of a job that was refused.
    Done(u8),
}

fn exit_code_of(child: Pid) -> Result<u8> {
    Ok(match waitpid(child, None)? {
        WaitStatus::Exited(_, code) => code as u8,
        WaitStatus::Signaled(_, signal, _) => 128 + signal as u8,
        other => bail!("the job has changed to {other:?}"),
    })
}

/// Returns the child's pid in the parent, and None in the child.
#[allow(unsafe_code)]
fn fork_child() -> Result<Option<Pid>> {
    // SAFETY: the process has one thread, so the child may do anything. No handler is installed.
    let forked = unsafe {
        // If that signal were ignored, the kernel would throw the child's status away.
        nix::sys::signal::signal(nix::sys::signal::SIGCHLD, nix::sys::signal::SigHandler::SigDfl)?;
        fork()?
    };
    Ok(if let ForkResult::Parent { child } = forked { Some(child) } else { None })
}

/// Opens the job's note and locks it, so that no second job can have the name.
fn take_note(name: &TenantName) -> Result<File> {
    let path = path_of(name)?;
    let opened = fs::create_dir_all(folder()?)
        .and_then(|()| File::options().write(true).create(true).truncate(false).open(&path));
    let file = opened.with_context(|| format!("cannot write {path:?}"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("a job named {name} runs already; choose another name"),
        locked => locked.with_context(|| format!("cannot lock {path:?}"))?,
    }
    Ok(file)
}

/// Returns in three processes: the caller, the keeper and the job.
pub fn detach(name: &TenantName, log: Option<PathBuf>) -> Result<Role> {
    let path = std::path::absolute(log.unwrap_or(format!("{name}.log").into()))?;
    let file = take_note(name)?;
    let is_new_log = !path.exists();
    let earlier_note = fs::read(path_of(name)?)?;
    // A job that is refused leaves no note, and does not take away that of an earlier job of its name.
    let restore_note = || -> Result<()> {
        let note = path_of(name)?;
        if earlier_note.is_empty() {
            fs::remove_file(note)?;
        } else {
            fs::write(note, &earlier_note)?;
        }
        Ok(())
    };
    let log = match File::options().append(true).create(true).open(&path) {
        Ok(log) => log,
        Err(cause) => {
            // The log's error is the one that the user needs to see.
            let _ = restore_note();
            return Err(cause).context(format!("cannot write {path:?}; name another file with --log"));
        }
    };
    let mut note = Note { log: path, exit_code: None };
    file.set_len(0)?;
    note.write(&file)?;
    let (mut from_job, to_caller) = io::pipe()?;
    if let Some(keeper) = fork_child()? {
        drop(to_caller);
        if from_job.read(&mut [0])? > 0 {
            return Ok(Role::Caller { log: note.log });
        }
        // The job was refused, and has said why.
        let code = exit_code_of(keeper)?;
        if is_new_log {
            fs::remove_file(&note.log)?;
        }
        restore_note()?;
        return Ok(Role::Done(code));
    }
    setsid()?;
    dup2_stdin(File::open("/dev/null")?)?;
    let Some(job) = fork_child()? else {
        // A script that ends with `kill 0` must not take its keeper along.
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        return Ok(Role::Job(Tether { log, to_caller: Cell::new(Some(to_caller)) }));
    };
    drop(to_caller);
    dup2_stdout(&log)?;
    dup2_stderr(&log)?;
    let code = exit_code_of(job)?;
    note.exit_code = Some(code);
    note.write(&file).context("cannot note the job's exit code")?;
    Ok(Role::Done(code))
}

fn read(path: &Path) -> Option<Job> {
    let file = File::open(path).ok()?;
    let is_kept = file.try_lock_shared().is_err();
    let name = path.file_stem()?.to_str()?.into();
    Some(Job { name, note: serde_json::from_reader(file).ok()?, is_kept })
}

/// Returns the user's last `count` jobs, the latest first. Notes that cannot be read are left out.
pub fn latest(count: usize) -> Vec<Job> {
    let Ok(folder) = folder() else { return Vec::new() };
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let with_time = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
    let mut notes = Vec::from_iter(entries.flatten().filter_map(with_time));
    notes.sort();
    notes.iter().rev().filter_map(|(_, path)| read(path)).take(count).collect()
}

/// Waits until the job has ended, and returns its exit code.
pub fn wait(name: &TenantName) -> Result<u8> {
    let path = path_of(name)?;
    let file = File::open(&path)
        .ok()
        .with_context(|| format!("you have detached no job named {name}; see `gpuslice me`"))?;
    file.lock_shared()?;
    let code = read(&path).and_then(|job| job.note.exit_code);
    code.with_context(|| {
        format!("job {name} has left no exit code: its keeper was killed, or the machine was restarted")
    })
}
