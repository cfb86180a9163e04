//! `suspend` and `resume`, which say what they are doing.

use crate::tables::plain;
use gpuslice_admin::Client;
use gpuslice_admin::Error;
use gpuslice_admin::api::Suspension;
use gpuslice_allocation::Bytes;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// A move that is over sooner needs only its last line.
const LONG: Duration = Duration::from_secs(1);

/// Returns the memory that a tenant holds, and where that is.
fn memory_of(client: &Client, name: &str) -> Result<(Bytes, Suspension), Error> {
    let tenant = client.status()?.tenants.into_iter().find(|tenant| tenant.name == name).unwrap_or_default();
    let memory = tenant.slices.iter().map(|slice| Bytes(slice.memory_used_bytes)).sum();
    Ok((memory, tenant.suspension.unwrap_or_default()))
}

/// Runs `action`, and returns the seconds that it took. Calls `if_long` meanwhile, once it has taken long.
fn timed(if_long: impl FnOnce() + Send, action: impl FnOnce() -> Result<(), Error>) -> Result<f64, Error> {
    let began = Instant::now();
    let (under_way, end) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            if end.recv_timeout(LONG) == Err(RecvTimeoutError::Timeout) {
                if_long();
            }
        });
        let outcome = action();
        drop(under_way);
        outcome.map(|()| began.elapsed().as_secs_f64())
    })
}

pub fn suspend(client: &Client, name: &str, say: fn(&str)) -> Result<(), Error> {
    let shown = plain(name);
    let (memory, before) = memory_of(client, name)?;
    let seconds = timed(|| say(&format!("moving {memory} of {shown} to the host")), || client.suspend(name))?;
    let (_, after) = memory_of(client, name)?;
    say(&match after.state.as_str() {
        _ if memory.0 == 0 => format!("{shown} holds nothing on its card"),
        "suspended" if before.state == "suspended" => format!("{shown} is suspended already"),
        "suspended" => format!(
            "{shown} has moved {memory} to the host in {seconds:.1} s, and comes back at its next use of the card"
        ),
        _ => format!(
            "{shown} has moved {memory} to the host in {seconds:.1} s, but is busy and comes back at once"
        ),
    });
    Ok(())
}

pub fn resume(client: &Client, name: &str, say: fn(&str)) -> Result<(), Error> {
    let shown = plain(name);
    let (_, before) = memory_of(client, name)?;
    let memory = Bytes(before.memory_on_host_bytes);
    let if_long = || say(&format!("moving {memory} of {shown} back, as soon as its card has room"));
    let seconds = timed(if_long, || client.resume(name))?;
    say(&match memory.0 {
        0 => format!("{shown} is on its card already"),
        _ => format!("{shown} has moved {memory} back to its card in {seconds:.1} s"),
    });
    Ok(())
}
