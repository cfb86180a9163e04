//! Sends tenants' processes their signals. A client of MPS that dies with work on the card can hang the others, so MPS
//! ends its work first.

use super::control;
use crate::gpu::sharing::Mps;
use crate::os::processes::{ProcessId, dies_of};
use gpuslice_abi::USUAL_MPS_FOLDER;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use parking_lot::Mutex;
use procfs::process::Process;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Default)]
struct Clients {
    /// For each client's pid, the pids of the servers on its cards.
    servers: BTreeMap<i32, Vec<i32>>,
    /// The pids of the clients whose work MPS is being asked to end.
    ending: BTreeSet<i32>,
}

#[derive(Clone)]
pub struct Signals {
    control_program: PathBuf,
    clients: Arc<Mutex<Clients>>,
}

fn terminate_client(program: &Path, server: i32, client: i32) -> Result<(), String> {
    let process = Process::new(server).map_err(|cause| cause.to_string())?;
    let named = process.environ().ok().and_then(|mut all| all.remove(OsStr::new(control::variable())));
    let mut command = control::command(program, named.unwrap_or(USUAL_MPS_FOLDER.into()).as_ref());
    // The command runs as the server's user: a control daemon obeys its own user, who has also chosen that folder.
    if geteuid().is_root() {
        let status = process.status().map_err(|cause| cause.to_string())?;
        command.uid(status.ruid).gid(status.rgid);
    }
    match &*control::run(&mut command, &format!("terminate_client {server} {client}\n"))? {
        "0" => Ok(()),
        answer => Err(format!("its answer was {answer:?}")),
    }
}

impl Signals {
    pub fn new(control_program: PathBuf) -> Self {
        Self { control_program, clients: Arc::default() }
    }

    /// Notes which processes are clients of which servers. Call this after each survey.
    pub fn follow<'a>(&self, cards: impl Iterator<Item = &'a Mps>) {
        let mut servers = BTreeMap::<_, Vec<_>>::new();
        for mps in cards {
            for &client in &mps.clients {
                servers.entry(client).or_default().extend(mps.servers.iter().map(|server| server.pid));
            }
        }
        self.clients.lock().servers = servers;
    }

    /// Sends the signal without waiting. MPS ends a client's work only if the signal is fatal to it,
    /// so that a program with a handler can still save its work.
    pub fn send(&self, process: ProcessId, signal: Signal) {
        let mut clients = self.clients.lock();
        let servers = clients.servers.get(&process.pid).cloned().unwrap_or_default();
        if servers.is_empty() || !dies_of(process.pid, signal) {
            return process.signal(signal);
        }
        let is_first_request = clients.ending.insert(process.pid);
        if !is_first_request {
            return;
        }
        let own = self.clone();
        let end = move || {
            own.end_work(process.pid, &servers);
            process.signal(signal);
            own.clients.lock().ending.remove(&process.pid);
        };
        let started = std::thread::Builder::new().name("mps-client".into()).spawn(end);
        if started.is_err() {
            process.signal(signal);
            clients.ending.remove(&process.pid);
        }
    }

    fn end_work(&self, client: i32, servers: &[i32]) {
        let mut failure = String::new();
        for &server in servers {
            match terminate_client(&self.control_program, server, client) {
                Ok(()) => return,
                Err(cause) => failure = cause,
            }
        }
        tracing::warn!("MPS has not ended the work of process {client}, which is ended anyway: {failure}");
    }
}
