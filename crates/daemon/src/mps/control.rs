//! Calls `nvidia-cuda-mps-control`.

use gpuslice_abi::MPS_VARIABLE;
use gpuslice_admin::environment::leave_slice;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs::File, thread};

pub const CONTROL_PROGRAM: &str = "nvidia-cuda-mps-control";
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

pub fn variable() -> &'static str {
    MPS_VARIABLE.to_str().expect("it is ASCII")
}

/// Prepares a command for the control daemon whose sockets are in `folder`.
pub fn command(program: &Path, folder: &Path) -> Command {
    let mut command = Command::new(program);
    leave_slice(&mut command);
    command.env(variable(), folder);
    command
}

fn run_with(command: &mut Command, line: &str, output: &File) -> io::Result<bool> {
    command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A program that reads nothing may have ended already.
        let _ = stdin.write_all(line.as_bytes());
    }
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(status) = child.try_wait()? {
            return Ok(status.success());
        }
        thread::sleep(POLL);
    }
    child.kill()?;
    child.wait()?;
    Err(io::ErrorKind::TimedOut.into())
}

/// Runs the command with `line` on its stdin, and returns what it prints.
pub fn run(command: &mut Command, line: &str) -> Result<String, String> {
    let mut said = String::new();
    // The output goes to a file, since a daemon that the command starts would keep a pipe open.
    let outcome = tempfile::tempfile().and_then(|mut output| {
        let has_succeeded = run_with(command, line, &output)?;
        output.rewind()?;
        output.read_to_string(&mut said)?;
        Ok(has_succeeded)
    });
    match outcome {
        Ok(true) => Ok(said.trim().into()),
        Ok(false) => Err(format!("{CONTROL_PROGRAM} failed: {:?}", said.lines().next().unwrap_or_default())),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            Err(format!("{CONTROL_PROGRAM} is not on the daemon's PATH; it comes with NVIDIA's driver"))
        }
        Err(cause) => Err(format!("{CONTROL_PROGRAM} failed: {cause}")),
    }
}
