//! Daemons that `run` starts, and several daemons on one machine.

use crate::support::*;
use gpuslice_admin::Home;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::{fs, process::Command};

/// A user with a state folder of their own, on a machine whose driver is the simulator.
struct User<'a> {
    uid: u32,
    machine: &'a Node,
    home: PathBuf,
}

impl<'a> User<'a> {
    fn on(machine: &'a Node, uid: u32) -> Self {
        let home = machine.path(&format!("home-{uid}"));
        fs::create_dir(&home).and_then(|()| std::os::unix::fs::chown(&home, Some(uid), None)).unwrap();
        Self { uid, machine, home }
    }

    /// `gpuslice run`, behind a command such as `nice`.
    fn run(&self, prefix: &str, options: &str) -> Command {
        let mut command = Command::new("sh");
        let line = format!(
            "exec {prefix} {} run {options} -- sh -c 'echo in; exec cat'",
            self.machine.path("gpuslice").display()
        );
        command
            .args(["-c", &line])
            .uid(self.uid)
            .gid(self.uid)
            .current_dir("/")
            .env_remove("CUDA_VISIBLE_DEVICES");
        command.env("GPUSLICE_HOME", &self.home).env("LD_LIBRARY_PATH", self.machine.simulator());
        command
    }

    fn idler(&self, prefix: &str, options: &str) -> Background {
        let mut tenant = self.run(prefix, options).background();
        assert_eq!(tenant.line(), "in", "{prefix} {options}");
        tenant
    }

    fn daemon(&self) -> Option<Pid> {
        Some(Pid::from_raw(fs::read_to_string(self.home.join("daemon.lock")).ok()?.trim().parse().ok()?))
    }
}

impl Drop for User<'_> {
    fn drop(&mut self) {
        let _ = self.daemon().map(|daemon| kill(daemon, Signal::SIGKILL));
    }
}

/// A process's nice value, its CPUs, and its soft limits on CPU time and file size.
fn settings_of(pid: impl std::fmt::Display) -> Vec<String> {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let lines = read("status") + &read("limits");
    let field = |(name, at): (&str, usize)| {
        lines.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().nth(at).unwrap().into()
    };
    let nice = read("stat").rsplit(") ").next().unwrap().split(' ').nth(16).unwrap().into();
    [("Cpus_allowed_list", 1), ("Max cpu time", 3), ("Max file size", 3)]
        .map(field)
        .into_iter()
        .chain([nice])
        .collect()
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_daemon_does_not_keep_the_settings_of_the_job_that_started_it() {
    let machine = Node::with("t4");
    machine.open_up();
    let (user, usual) = (User::on(&machine, 61_003), settings_of("self"));
    let first_cpu = usual[0].split(['-', ',']).next().unwrap();
    let _first = user.idler(
        &format!("nice -n 15 taskset -c {first_cpu} prlimit --cpu=1000: --fsize=100000000"),
        "--memory 10Gi",
    );
    assert_eq!(settings_of(user.daemon().unwrap())[..2], usual[..2]);
    // The rest is not the user's to win back, so the next job starts a new daemon.
    let _second = user.idler("", "--memory 1Gi");
    assert_eq!(settings_of(user.daemon().unwrap())[..3], usual[..3]);
    assert!(
        settings_of(user.daemon().unwrap())[3].parse::<i32>().unwrap()
            <= usual[3].parse::<i32>().unwrap().max(0)
    );
    assert!(user.run("", "--memory 10Gi").refuses().contains("no card has room"));
}

#[test]
#[ignore = "needs root, to act as other users"]
fn two_users_daemons_never_have_tenants_on_one_card() {
    let machine = Node::with("t4,t4");
    machine.open_up();
    let [first, second] = [61_004, 61_005].map(|uid| User::on(&machine, uid));
    let (holder, _other) = (first.idler("", "--memory 10Gi"), second.idler("", "--memory 10Gi"));
    let refusal = second.run("", "--memory 10Gi").refuses();
    assert!(
        refusal.contains("the other daemon is of user 61004") && refusal.contains("have root start"),
        "{refusal}"
    );
    drop(holder);
    eventually("the card is given up", || second.run("", "--memory 10Gi").finish().status.success());
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_card_stays_with_the_tenants_of_a_daemon_that_was_killed() {
    let machine = Node::with("t4");
    machine.open_up();
    let [first, second] = [61_006, 61_007].map(|uid| User::on(&machine, uid));
    let holder = first.idler("", "--memory 10Gi");
    let names_it = |file: &fs::DirEntry| {
        let path = file.path();
        path.extension().is_some()
            && fs::read_to_string(path).is_ok_and(|text| text.contains(&format!(": {},", holder.child.id())))
    };
    let note = || fs::read_dir("/tmp/gpuslice-cards").into_iter().flatten().flatten().find(names_it);
    eventually("it has noted its card", || note().is_some_and(|note| fs::remove_file(note.path()).is_ok()));
    eventually("the note is back", || note().is_some());
    let daemon = first.daemon().unwrap();
    kill(daemon, Signal::SIGKILL).unwrap();
    eventually("it has gone", || !Home::at(&first.home).unwrap().has_daemon());
    let refusal = second.run("", "--memory 10Gi").refuses();
    assert!(refusal.contains("the other daemon is of user 61006"), "{refusal}");
    drop(holder);
    second.run("", "--memory 10Gi").succeeds();
}

#[test]
fn a_driver_that_hangs_at_its_start_gives_an_error() {
    let node = Node::empty();
    fs::rename(node.compile_library("wedged_nvml", &[]), node.path("libnvidia-ml.so.1")).unwrap();
    assert!(
        node.gpuslice("daemon")
            .env("LD_LIBRARY_PATH", node.home.path())
            .refuses()
            .contains("NVML has not started within")
    );
}

#[test]
fn a_container_with_two_devices_gets_no_gpu_and_is_told_why() {
    let mut node = Node::empty();
    node.start(&format!("--simulate t4 --cdi-folder {}", node.path("cdi").display()));
    let variables = ["one", "two"].map(|name| {
        node.gpuslice(&format!("create {name} --memory 1Gi")).succeeds();
        let spec: serde_json::Value =
            serde_json::from_slice(&fs::read(node.path(&format!("cdi/gpuslice-{name}.json"))).unwrap())
                .unwrap();
        Vec::from_iter(
            spec["devices"][0]["containerEdits"]["env"]
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| entry.as_str().unwrap().to_string()),
        )
    });
    let errors = |devices: usize| {
        text(
            &node
                .run("--memory 1Gi")
                .arg("env")
                .args(variables[..devices].concat())
                .args([GPUSLICE, "probe", "hold", "1"])
                .finish()
                .stderr,
        )
    };
    assert!(errors(1).is_empty() && errors(2).contains("given several slices"), "{}", errors(2));
}
