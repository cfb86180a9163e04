//! The trial move. A child of the daemon is a tenant of its own under the real shim, and gives itself the orders.

use crate::error::{Error, OnPath};
use crate::gpu::cards::DriverCard;
use crate::gpu::driver::NVML_FILE;
use crate::gpu::trials::{Trial, room_for};
use crate::os::{sync::now, trial_program};
use crate::state::shim::install_shim;
use crate::state::storage::Storage;
use crate::tenants::folder::Folder;
use crate::tenants::record::{Kind, Record};
use gpuslice_abi::{LEFT_VARIABLE, Obstacle, Place, Whereabouts};
use gpuslice_admin::environment::{folder_variable, leave_slice};
use gpuslice_allocation::Slices;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, thread};

const ORDER: u32 = 1;

pub struct Files {
    pub driver: PathBuf,
    pub shim: PathBuf,
    pub folder: PathBuf,
}

pub fn start(storage: &Storage, driver: &Path, card: &DriverCard) -> Result<Trial, Error> {
    let parent = storage.runtime.subfolder("trials")?;
    let path = tempfile::tempdir_in(&parent).on("create a folder in", &parent)?;
    let slices = Slices { memory: vec![(card.uuid.clone(), room_for(card))], core: None, suspendable: true };
    let blank = Record::new("trial".parse().expect("a valid name"), Kind::Command);
    let folder = Folder::open(path.path())?;
    folder.publish(&blank.with(slices))?;
    folder.limits.set_paced(0, false);
    folder.limits.slices[0].set_ceiling(Some(room_for(card).0));
    folder.limits.slices[0].context_estimate.store(card.context_estimate.0, SeqCst);

    // The daemon's file may have been replaced, and this link still leads to the running program.
    let program = Path::new("/proc/self/exe");
    let mut command = Command::new(program);
    leave_slice(&mut command);
    command.arg("try-checkpoint").arg(driver).arg(install_shim(&storage.state)?).arg(path.path());
    command.env("CUDA_VISIBLE_DEVICES", &card.uuid);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    Ok(Trial { child: command.spawn().on("start", program)?, _belongings: Box::new(path) })
}

/// Runs in the child: starts again under the shim, and then moves off the card and back.
pub fn try_checkpoint(files: &Files) -> Result<(), String> {
    let driver = trial_program::load(&files.driver)?;
    if env::var_os(folder_variable()).is_none() {
        // A machine's first `cuInit` may need privileges, to make the driver's device nodes.
        trial_program::initialize(driver)?;
        return Err(start_again_with_shim(files).to_string());
    }
    trial_program::drop_capabilities();
    trial_program::load(&files.driver.with_file_name(NVML_FILE))?;
    trial_program::initialize(driver)?;
    let folder = Folder::open(&files.folder).map_err(|cause| cause.to_string())?;
    trial_program::keep_data(driver, || move_out(&folder).and_then(|()| move_in(&folder)))
}

fn start_again_with_shim(files: &Files) -> std::io::Error {
    let mut command = Command::new("/proc/self/exe");
    command.args(env::args_os().skip(1)).env_remove(LEFT_VARIABLE);
    command.env("LD_PRELOAD", &files.shim).env(folder_variable(), &files.folder).exec()
}

/// Wakes the shim, and waits until it has news. There is no timeout, since the daemon ends a trial that takes too long.
fn await_news(folder: &Folder, has_news: impl Fn(&Whereabouts) -> bool) -> Result<Whereabouts, String> {
    folder.signal();
    loop {
        let mut processes = folder.usage(|usage| folder.whereabouts(usage));
        let own = processes.pop().ok_or("the shim could not be loaded")?;
        if has_news(&own) {
            return Ok(own);
        }
        folder.limits.beat(0, now());
        thread::sleep(Duration::from_millis(5));
    }
}

fn move_out(folder: &Folder) -> Result<(), String> {
    folder.limits.orders.leave.store(ORDER, SeqCst);
    let has_answered = |own: &Whereabouts| {
        matches!(own.place.get(), Place::Host | Place::Lost) || own.declined.load(SeqCst) == ORDER
    };
    let own = await_news(folder, has_answered)?;
    match (own.place.get(), own.declined_for.get()) {
        (Place::Host, _) => Ok(()),
        (Place::Lost, _) | (_, Obstacle::DriverRefused) => {
            Err(format!("the checkpoint gave CUDA error {}", own.driver_error.load(SeqCst)))
        }
        (_, obstacle) => Err(format!("it {}", obstacle.in_words())),
    }
}

fn move_in(folder: &Folder) -> Result<(), String> {
    folder.limits.orders.restorer.store(1, SeqCst);
    let own = await_news(folder, |own| matches!(own.place.get(), Place::Card | Place::Lost))?;
    match own.place.get() {
        Place::Card => Ok(()),
        _ => Err(format!("the restore gave CUDA error {}", own.driver_error.load(SeqCst))),
    }
}
