//! The checks that `gpuslice doctor` makes on any machine.

use crate::gpu::cards::{Cards, least_context};
use crate::gpu::driver::DriverSite;
use crate::state::shim;
use gpuslice_admin::api::StatusResponse;
use gpuslice_admin::{Check, Client, Home};
use gpuslice_allocation::Bytes;
use std::{fs, path::Path, process::Command};

/// This is enough for two tenants and a shim.
const LEAST_SPACE: Bytes = Bytes::mib(2);

pub fn check_cards(status: &StatusResponse) -> Vec<Check> {
    let simulated = if status.simulated { ", simulated" } else { "" };
    let driver = Check::passed(
        "driver",
        format!("{} with {} card(s){simulated}", status.driver_version, status.cards.len()),
    );
    [driver].into_iter().chain(status.remarks()).collect()
}

/// `folder` is the host's `/dev`. With `opens`, the caller must also be able to open each node.
pub fn check_device_nodes(folder: &Path, minors: impl Iterator<Item = u32>, opens: bool) -> Check {
    let names = ["nvidiactl".into(), "nvidia-uvm".into()]
        .into_iter()
        .chain(minors.map(|minor| format!("nvidia{minor}")));
    let problem = |name: String| {
        let path = folder.join(&name);
        let opened = if opens {
            fs::File::options().read(true).write(true).open(path).map(drop)
        } else {
            fs::metadata(path).map(drop)
        };
        opened.err().map(|cause| format!("/dev/{name}: {cause}"))
    };
    match names.into_iter().find_map(problem) {
        None => Check::passed("device nodes", "all are there"),
        Some(problem) => Check::failed(
            "device nodes",
            problem,
            "run `nvidia-modprobe -u -c 0` and `nvidia-smi` on the host, as root",
        ),
    }
}

/// The loader only warns of a library that it cannot load, so any word from it is a failure.
pub(crate) fn load_failure(shim: &Path) -> Option<String> {
    match Command::new("/proc/self/exe").arg("--version").env("LD_PRELOAD", shim).output() {
        Ok(output) if output.status.success() && output.stderr.is_empty() => None,
        Ok(output) => Some(String::from_utf8_lossy(&output.stderr).trim().into()),
        Err(cause) => Some(cause.to_string()),
    }
}

pub fn check_shim(home: &Home) -> Check {
    let path = shim::shim_path(home);
    let fix = "the daemon writes it before each new tenant; restart the daemon if it is of another version";
    if !shim::is_shim(&path) {
        return Check::failed("shim", format!("{} is missing or damaged", path.display()), fix);
    }
    let failed = |failure| Check::failed("shim", failure, "choose a state folder that allows execution");
    load_failure(&path).map_or(Check::passed("shim", "it loads"), failed)
}

pub fn check_space(home: &Home) -> Check {
    let free = nix::sys::statvfs::statvfs(home.path())
        .map(|system| Bytes(system.blocks_available() * system.fragment_size()));
    match free.map(Bytes::whole_mib) {
        Ok(free) if free >= LEAST_SPACE => {
            Check::passed("state folder", format!("{} has {free} free", home.path().display()))
        }
        Ok(_) => Check::failed(
            "state folder",
            format!("{} is full", home.path().display()),
            "free some space; until then no new tenant starts",
        ),
        Err(cause) => Check::failed(
            "state folder",
            format!("{}: {cause}", home.path().display()),
            "set GPUSLICE_HOME to a folder that exists",
        ),
    }
}

/// Runs the smallest possible tenant, from its admission to the driver's start.
fn check_run(home: &Home, status: &StatusResponse) -> Check {
    let least = status.cards.iter().map(|card| least_context(&card.name)).min().unwrap_or_default();
    let run = |program: std::path::PathBuf| {
        let mut command = Command::new(&program);
        command.env(Home::VARIABLE, home.path());
        command.args(["run", &format!("--memory={}Mi", (least.0 >> 20) + 1), "--"]);
        command.arg(&program).args(["probe", "start"]).output()
    };
    let fix = "no new tenant starts until that is mended";
    match std::env::current_exe().and_then(run) {
        Ok(output) if output.status.success() => {
            Check::passed("run", "a new tenant starts, and finds its card")
        }
        Ok(output) => Check::failed(
            "run",
            String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("gpuslice: "),
            fix,
        ),
        Err(cause) => Check::failed("run", cause, fix),
    }
}

/// Checks a machine without Kubernetes. Also returns the daemon's status, if one runs.
pub fn check_machine(home: &Home) -> (Vec<Check>, Option<StatusResponse>) {
    let status = Client::connect(home).and_then(|client| {
        Client::flush_history(home);
        client.status()
    });
    let mut checks = status.as_ref().map(check_cards).unwrap_or_default();
    if !status.as_ref().is_ok_and(|status| status.simulated) {
        // A card that the daemon has released must stay closed.
        let left_out = status.iter().flat_map(|status| &status.left_out).map(|card| card.index);
        match Cards::discover(&DriverSite::of_machine(None), left_out.collect()) {
            Ok(cards) => {
                // A daemon's status has reported the driver already.
                if status.is_err() {
                    checks.push(Check::passed("driver", cards.driver_version()));
                }
                let minors = cards.list().iter().map(|card| card.minor);
                checks.push(check_device_nodes("/dev".as_ref(), minors, true));
            }
            Err(cause) => checks.push(Check::failed("driver", cause, "`nvidia-smi` must work for this user")),
        }
    }
    match &status {
        Ok(status) => checks.extend([
            Check::passed("daemon", format!("version {}", status.version)),
            check_space(home),
            check_run(home, status),
            check_shim(home),
        ]),
        Err(cause) => checks.push(Check::failed(
            "daemon",
            cause,
            "`systemctl start gpuslice`, or let `gpuslice run` start one",
        )),
    }
    (checks, status.ok())
}
