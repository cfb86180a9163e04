//! Runs an MPS control daemon for each card that has the `parallel` policy. Those outlast this daemon, as tenants do.

use super::control;
use gpuslice_admin::Home;
use nix::unistd::geteuid;
use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{fs, io, thread};
use tokio::sync::oneshot;

const FOLDER: &str = "mps";

type Outcome = Result<(), String>;
/// The UUIDs of the cards, and who waits for them.
type Order = (BTreeSet<String>, oneshot::Sender<Outcome>);

pub struct Keeper {
    runtime: Home,
    orders: mpsc::Sender<Order>,
}

fn start(program: &Path, folder: &Path, card_uuid: &str) -> Outcome {
    let made = fs::create_dir_all(folder)
        .and_then(|()| fs::set_permissions(folder, PermissionsExt::from_mode(0o755)));
    made.map_err(|cause| format!("cannot create {folder:?}: {cause}"))?;
    let mut command = control::command(program, folder);
    command.arg("-d").env("CUDA_VISIBLE_DEVICES", card_uuid).env("CUDA_MPS_LOG_DIRECTORY", folder);
    // Without this option, each user's jobs would wait until another user's have all ended.
    if geteuid().is_root() {
        command.arg("--multiuser-server");
    }
    control::run(&mut command, "").map(drop)
}

fn stop_all_but(program: &Path, parent: &Path, wanted: &BTreeSet<String>) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if !wanted.contains(&*entry.file_name().to_string_lossy()) {
            // The command fails where the control daemon has ended already.
            let _ = control::run(&mut control::command(program, &entry.path()), "quit\n");
            if let Err(cause) = fs::remove_dir_all(entry.path()) {
                tracing::warn!("cannot remove {:?}: {cause}", entry.path());
            }
        }
    }
}

fn follow(program: &Path, runtime: &Home, wanted: &BTreeSet<String>) -> Outcome {
    stop_all_but(program, &runtime.path().join(FOLDER), wanted);
    let mut outcome = Ok(());
    for card_uuid in wanted {
        let folder = runtime.subfolder(FOLDER).map_err(|cause| cause.to_string())?.join(card_uuid);
        let is_running = control::run(&mut control::command(program, &folder), "get_server_list\n").is_ok();
        if !is_running {
            let started = start(program, &folder, card_uuid);
            // Every card is tried, and the first failure is reported.
            outcome = outcome.and(started);
        }
    }
    outcome
}

impl Keeper {
    pub fn start(control_program: PathBuf, runtime: Home) -> io::Result<Self> {
        let (orders, inbox) = mpsc::channel::<Order>();
        let own = Self { runtime: runtime.clone(), orders };
        thread::Builder::new().name("mps".into()).spawn(move || {
            let mut logged = Ok(());
            for (wanted, reply) in inbox {
                let outcome = follow(&control_program, &runtime, &wanted);
                if let Err(cause) = &outcome
                    && outcome != logged
                {
                    tracing::warn!("MPS does not run, so tenants take turns: {cause}");
                }
                logged = outcome.clone();
                // Most orders have nobody who waits.
                let _ = reply.send(outcome);
            }
        })?;
        Ok(own)
    }

    /// The folder in which the card's clients find their control daemon.
    pub fn folder(&self, card_uuid: &str) -> PathBuf {
        self.runtime.path().join(FOLDER).join(card_uuid)
    }

    /// Starts a control daemon for each of these cards that has none, and ends those of all other cards.
    pub fn follow(&self, card_uuids: BTreeSet<String>) -> oneshot::Receiver<Outcome> {
        let (reply, outcome) = oneshot::channel();
        // The thread lasts as long as the keeper does.
        let _ = self.orders.send((card_uuids, reply));
        outcome
    }
}
