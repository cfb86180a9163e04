//! The machine goes wrong around the daemon: its clock, its user directory, its disk, and the daemon's own answers.

use crate::support::*;
use gpuslice_sim::{CheckpointFault, Quirks};
use nix::sys::signal::Signal;
use serde_json::Value;
use std::{fs, thread, time::Duration};
use std::{os::unix::process::ExitStatusExt, process::Command, process::Stdio};

const DAEMON_USER: u32 = 1;
const BIN_USER: u32 = 2;

/// The daemon has `programs/surroundings.c` preloaded.
fn surrounded(settings: &str) -> Node {
    let mut node = Node::empty();
    let settings = format!("simulate = 'h100'\n{settings}");
    fs::write(node.path("config.toml"), settings).unwrap();
    node.compile_library("surroundings", &[]);
    start(&mut node);
    node
}

/// Its tenants' files are in `runtime`.
fn surrounded_on(runtime: &tempfile::TempDir) -> Node {
    surrounded(&format!(
        "runtime_folder = {:?}\ncdi_folder = {:?}",
        runtime.path(),
        runtime.path().join("cdi")
    ))
}

fn start(node: &mut Node) {
    node.daemon = None;
    let prefix = format!("env LD_PRELOAD={}", node.path("libsurroundings.so").display());
    node.start_behind(&prefix, &format!("--config {}", node.path("config.toml").display()), Stdio::null());
}

fn set(node: &Node, setting: &str, value: i64) {
    fs::write(node.path("next"), value.to_string()).unwrap();
    fs::rename(node.path("next"), node.path(setting)).unwrap();
}

#[test]
fn a_jump_of_the_clock_ends_no_job_bills_no_hour_and_deletes_no_history() {
    let mut node = surrounded("");
    node.run("--name ended").arg("true").succeeds();
    let mut job = node.idler("--name running --time 2h");
    set(&node, "shift-clock", 2 * 365 * 86_400);
    thread::sleep(Duration::from_secs(2));
    node.gpuslice("usage").succeeds();
    start(&mut node);
    thread::sleep(Duration::from_secs(1));
    set(&node, "shift-clock", 0);
    assert!(job.is_running());
    let lines: Vec<Value> =
        serde_json::from_str(&node.gpuslice("usage --by tenant --json").succeeds()).unwrap();
    assert_eq!(lines.len(), 2, "{lines:?}");
    assert!(lines.iter().all(|line| line["card_hours_booked"].as_f64().unwrap() < 0.5), "{lines:?}");
}

#[test]
fn a_clock_that_is_set_back_lengthens_no_time_limit() {
    let node = surrounded("");
    let mut job =
        node.run("--time 3s").args(["sh", "-c", "echo in; exec cat"]).stderr(Stdio::null()).background();
    assert_eq!(job.line(), "in");
    set(&node, "shift-clock", -3600);
    job.ended();
}

#[test]
#[ignore = "needs root, to act as other users"]
fn while_the_directory_fails_known_limits_hold_and_unknown_users_are_refused() {
    let mut node = surrounded("[user.daemon]\nmax_memory = '2Gi'\n[user.bin]\nmax_memory = '2Gi'");
    node.open_up();
    let refusal = |node: &Node, uid| node.as_user(uid, "run --memory 8Gi -- true").refuses();
    assert!(refusal(&node, DAEMON_USER).contains("2 GiB"));
    eventually("it is stored", || {
        fs::read_to_string(node.path("accounts.json")).is_ok_and(|text| text.contains("daemon"))
    });
    set(&node, "fail-directory", nix::libc::EIO.into());
    start(&mut node);
    assert!(refusal(&node, DAEMON_USER).contains("2 GiB"));
    let unknown = refusal(&node, BIN_USER);
    assert!(unknown.contains("the user directory fails"), "{unknown}");
    assert!(text(&node.gpuslice("doctor").finish().stdout).contains("FAIL users"));
    set(&node, "fail-directory", 0);
    eventually("the limit is known", || refusal(&node, BIN_USER).contains("2 GiB"));
    eventually("all is well again", || node.gpuslice("doctor").finish().status.success());
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_directory_that_is_down_and_reports_no_error_lifts_no_limit() {
    let mut node = surrounded("[group.remote]\nmax_memory = '2Gi'");
    node.open_up();
    let refusal = |node: &Node, uid| node.as_user(uid, "run --memory 8Gi -- true").refuses();
    set(&node, "in-group", 61_030);
    assert!(refusal(&node, DAEMON_USER).contains("2 GiB"));
    eventually("it is stored", || {
        fs::read_to_string(node.path("accounts.json")).is_ok_and(|text| text.contains("remote"))
    });
    set(&node, "in-group", 0);
    start(&mut node);
    assert!(refusal(&node, DAEMON_USER).contains("2 GiB"));
    set(&node, "fail-directory", -1);
    assert!(refusal(&node, BIN_USER).contains("does not have user 2"));
}

#[test]
fn a_daemon_starts_while_the_directory_hangs() {
    let mut node = surrounded("");
    let _job = node.idler("");
    node.daemon = None;
    let _ = fs::remove_file(node.path("accounts.json"));
    set(&node, "slow-directory", 3600);
    start(&mut node);
    assert_eq!(node.tenants().len(), 1);
}

#[test]
fn a_directory_that_hangs_holds_up_neither_time_limits_nor_status() {
    let node = surrounded("");
    let mut job =
        node.run("--time 3s").args(["sh", "-c", "echo in; exec cat"]).stderr(Stdio::null()).background();
    assert_eq!(job.line(), "in");
    set(&node, "slow-directory", 3600);
    node.daemon.as_ref().unwrap().signal(Signal::SIGHUP);
    job.ended();
    node.run("").arg("true").succeeds();
    node.gpuslice("status").succeeds();
}

#[test]
fn a_job_that_may_wait_outlasts_a_daemon_that_does_not_answer() {
    let node = Node::with("t4");
    let daemon = node.daemon.as_ref().unwrap();
    daemon.stop();
    let mut patient = node.run("--wait").args(["echo", "in"]).stderr(Stdio::null()).background();
    thread::sleep(Duration::from_secs(1));
    assert!(node.run("").arg("true").refuses().contains("does not answer"));
    daemon.signal(Signal::SIGCONT);
    assert_eq!(patient.line(), "in");
}

#[test]
fn a_disk_that_hangs_holds_up_only_what_must_outlast_a_power_cut() {
    let runtime = tempfile::tempdir().unwrap();
    let node = surrounded_on(&runtime);
    node.gpuslice("create old --memory 1Gi").succeeds();
    set(&node, "hang-disk", 1);
    let changes = ["create chat --memory 1Gi", "delete old", "policy elastic"];
    let mut changes = changes.map(|words| node.gpuslice(words).background());
    // Long enough for a thorough round.
    let mut job = node.run("--time 6s").args(["sleep", "100"]).stderr(Stdio::null()).background();
    assert_eq!(job.ended().signal(), Some(Signal::SIGTERM as i32));
    let status = node.gpuslice("status").succeeds();
    assert!(["chat", "old", "elastic"].iter().all(|word| status.contains(word)), "{status}");
    assert!(changes.iter_mut().all(Background::is_running));
    set(&node, "hang-disk", 0);
    assert!(changes.iter_mut().all(|change| change.ended().success()));
}

#[test]
fn a_change_that_never_reached_the_disk_leaves_the_version_before_it() {
    let runtime = tempfile::tempdir().unwrap();
    let mut node = surrounded_on(&runtime);
    node.gpuslice("policy fixed").succeeds();
    set(&node, "hang-disk", 1);
    let change = node.gpuslice("policy elastic").stderr(Stdio::null()).background();
    eventually("it holds", || node.status()["cards"][0]["policy"] == "elastic");
    drop(change);
    node.daemon = None;
    set(&node, "hang-disk", 0);
    start(&mut node);
    assert_eq!(node.status()["cards"][0]["policy"], "fixed");
}

#[test]
fn a_job_whose_stderr_hangs_is_ended_all_the_same() {
    let node = surrounded("");
    set(&node, "hang-stderr", 1);
    let log = fs::File::create(node.path("log")).unwrap();
    let mut job = node.run("--time 1s").args(["sleep", "100"]).stderr(log).background();
    assert_eq!(job.ended().signal(), Some(Signal::SIGTERM as i32));
}

#[test]
#[ignore = "needs root, to mount"]
fn a_process_that_cannot_be_read_holds_up_nobody() {
    let mut node = Node::empty();
    node.start_behind("unshare --mount", "--simulate t4", Stdio::null());
    let mut job = node.idler("--memory 10Gi --time 3s");
    // Opening a FIFO hangs, as reading the memory of a process does that waits for a lost file server.
    let stuck = Command::new("cat").background();
    nix::unistd::mkfifo(&node.path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut mount = Command::new("nsenter");
    mount.args([
        "--mount",
        "--target",
        &node.daemon.as_ref().unwrap().child.id().to_string(),
        "mount",
        "--bind",
    ]);
    mount.arg(node.path("fifo")).arg(format!("/proc/{}/maps", stuck.child.id())).succeeds();
    job.ended();
    node.run("--wait --memory 10Gi").arg("true").succeeds();
}

#[test]
fn a_trial_move_that_hangs_holds_up_new_slices_and_nothing_else() {
    let node = Node::with("t4");
    let mut job = node
        .run("--time 2s --memory 1Gi")
        .args(["sh", "-c", "echo in; exec cat"])
        .stderr(Stdio::null())
        .background();
    assert_eq!(job.line(), "in");
    node.board().set_quirks(Quirks { checkpoint_fault: CheckpointFault::Hangs, ..node.board().quirks() });
    let mut newcomer = node.run("--suspendable --memory 1Gi").arg("true").stderr(Stdio::null()).background();
    job.ended();
    assert!(node.status()["cards"][0]["cannot_suspend"].is_null() && newcomer.is_running());
    assert!(newcomer.ended().success());
}
