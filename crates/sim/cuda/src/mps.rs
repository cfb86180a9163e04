//! A process as a client of MPS.

use crate::ffi::{Error, Outcome};
use gpuslice_sim::{Client, SimulatedCard, mps_socket};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

pub struct Connection {
    pub server: Client,
    /// The server's cards, by their places on the board. A client finds no others.
    pub cards: Vec<usize>,
    thread_percent: u32,
}

/// Documented: a process that finds no control daemon silently runs without MPS.
pub fn connect() -> Outcome<Option<Connection>> {
    let Ok(mut control) = UnixStream::connect(mps_socket()) else { return Ok(None) };
    // SAFETY: the call takes nothing and cannot fail.
    let uid = unsafe { libc::geteuid() };
    writeln!(control, "connect {uid}").map_err(|_| Error::MpsConnectionFailed)?;
    let mut answer = String::new();
    BufReader::new(control).read_line(&mut answer).map_err(|_| Error::MpsConnectionFailed)?;
    let mut numbers = answer.split_whitespace().map_while(|word| word.parse().ok());
    let server = numbers.next().ok_or(Error::MpsConnectionFailed)?;
    let percent =
        std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok().and_then(|text| text.parse::<f64>().ok());
    Ok(Some(Connection { server, cards: numbers.collect(), thread_percent: percent.unwrap_or(100.0) as u32 }))
}

impl Connection {
    /// Documented: the limit is rounded down, and shows in the device's count of multiprocessors.
    pub fn multiprocessors(&self, all: u32) -> u32 {
        let allowed = all * self.thread_percent.min(100) / 100;
        allowed.max(2) / 2 * 2
    }
}

pub fn check_client(card: &SimulatedCard, client: Client) -> Outcome {
    let own = &card.memory[client];
    if own.mps.is_terminated {
        return Err(Error::MpsClientTerminated);
    }
    if card.has_mps_fault && own.contexts > 0 { Err(Error::MpsRpcFailure) } else { Ok(()) }
}
