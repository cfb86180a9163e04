//! Writes out the simulated driver that the binary carries.

use super::files::{remove_leftover, remove_leftover_folder, set_mode, write_atomically};
use super::shim::hash;
use crate::error::{Error, OnPath};
use crate::gpu::driver::{CUDA_FILE, DriverSite, NVML_FILE};
use gpuslice_admin::Home;
use gpuslice_admin::files::leads_to;
use gpuslice_payload::{SIMULATED_CUDA, SIMULATED_MPS, SIMULATED_NVML};
use gpuslice_sim::{
    BOARD_FILE, Board, DRIVERS, Driver, MAX_CARDS, MIG_MINORS_FILE, MPS_CONTROL, MPS_SERVER, Simulated,
    mig_minors,
};
use procfs::process::{MMapPath, Process};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub struct Simulator {
    folder: PathBuf,
    driver: &'static Driver,
    board: File,
}

fn write_driver(folder: &Path, driver: &Driver) -> Result<(), Error> {
    for (name, bytes) in [(CUDA_FILE, SIMULATED_CUDA), (NVML_FILE, SIMULATED_NVML)] {
        // Linkers and some clients ask for the name without its version.
        let plain = folder.join(name.trim_end_matches(".1"));
        if !plain.exists() {
            write_atomically(&folder.join(name), &driver.fit(bytes), 0o555)?;
            remove_leftover(&plain);
            symlink(name, plain).on("create a link in", folder)?;
            set_mode(folder, 0o755)?;
        }
    }
    for program in [MPS_CONTROL, MPS_SERVER].map(|name| folder.join(name)) {
        if !program.exists() {
            write_atomically(&program, SIMULATED_MPS, 0o555)?;
        }
    }
    let minors = folder.join(MIG_MINORS_FILE);
    if !minors.exists() {
        write_atomically(&minors, mig_minors(MAX_CARDS).as_bytes(), 0o444)?;
    }
    Ok(())
}

/// Gives a file that has been removed a name again, for as long as this process has it open.
fn link_to_open_file(path: &Path, file: &File) -> Result<(), Error> {
    remove_leftover(path);
    let target = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    symlink(target, path).on("create", path)
}

/// This suffix marks a folder whose cards have their node's name in their UUIDs.
const OWN_UUIDS: &str = "-own";

/// Stored pods and tenants name their cards by UUID, so cards keep those that they were made with.
fn has_cards_with_common_uuids(parent: &Path) -> bool {
    let mut names = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.any(|name| name.to_str().is_some_and(|name| !name.starts_with('.') && !name.ends_with(OWN_UUIDS)))
}

/// Returns the folder of the simulator's board, or an empty string for real cards.
/// Simulated cards have the same UUIDs on every board of a machine, so that folder tells them apart.
///
/// Call this only once NVML has started, since a daemon may have been given the simulator as its driver.
pub fn scope_of_uuids() -> String {
    let maps = Process::myself().and_then(|own| own.maps()).into_iter().flatten();
    let mut folders = maps.filter_map(|map| match map.pathname {
        MMapPath::Path(path) if path.ends_with(BOARD_FILE) => Some(path.parent()?.display().to_string()),
        _ => None,
    });
    folders.next().unwrap_or_default()
}

impl Simulator {
    /// A restarted daemon finds the same cards, with their programs.
    pub fn install(
        home: &Home,
        cards: &[Simulated],
        boot_id: &str,
        node_name: Option<&str>,
    ) -> Result<Self, Error> {
        if cards.len() > MAX_CARDS {
            return Err(Error::TooManyCards);
        }
        let mut drivers = cards.iter().filter_map(|card| card.driver);
        let driver = drivers.next().unwrap_or(&DRIVERS[0]);
        if drivers.any(|other| other != driver) {
            return Err(Error::TwoDrivers);
        }
        let keys = format!("{cards:?}");
        let parent = home.subfolder("sim")?;
        // The path outlasts a reboot, since pods' mounts name it. The board does not.
        let name = hash(&[
            SIMULATED_CUDA,
            SIMULATED_NVML,
            SIMULATED_MPS,
            keys.as_bytes(),
            driver.version.as_bytes(),
        ]);
        let node_name = node_name.filter(|_| !has_cards_with_common_uuids(&parent));
        let folder = parent.join(if node_name.is_some() { name + OWN_UUIDS } else { name });
        let board = folder.join(BOARD_FILE);
        if !folder.join(boot_id).exists() || !board.exists() {
            remove_leftover_folder(&folder);
            let draft = tempfile::tempdir_in(&parent).on("create a folder in", &parent)?;
            fs::write(draft.path().join(boot_id), "").on("write in", &parent)?;
            write_driver(draft.path(), driver)?;
            let made = Board::create(&draft.path().join(BOARD_FILE), cards, driver).on("create", &board)?;
            if let Some(name) = node_name {
                made.name_machine(name);
            }
            set_mode(&draft.path().join(BOARD_FILE), 0o666)?;
            fs::rename(draft.keep(), &folder).on("create", &folder)?;
        }
        Ok(Self { board: File::open(&board).on("open", &board)?, folder, driver })
    }

    pub fn site(&self) -> Result<DriverSite, Error> {
        let board = Board::open(&self.folder.join(BOARD_FILE)).on("open the board in", &self.folder)?;
        Ok(DriverSite {
            nvml: self.folder.join(NVML_FILE),
            own_folder: Some(self.folder.clone()),
            free_host_memory: Arc::new(move || board.host_free()),
        })
    }

    pub fn put_back(&self, home: &Home) -> Result<(), Error> {
        let board = self.folder.join(BOARD_FILE);
        if !leads_to(&board, &self.board) {
            home.subfolder("sim")?;
            fs::create_dir_all(&self.folder).on("create", &self.folder)?;
            link_to_open_file(&board, &self.board)?;
        }
        write_driver(&self.folder, self.driver)
    }
}
