//! Jobs that wait for room, and jobs that are ended.

use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::Value;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

const NO_ROOM_NOW: Option<i32> = Some(75);

fn waiting(node: &Node) -> Vec<Value> {
    node.status()["waiting"].as_array().unwrap().clone()
}

/// Returns once it is in the queue.
fn waiter(node: &Node, name: &str, options: &str) -> Background {
    let mut job = node.run(&format!("--wait --name {name} {options}"));
    let job = job.args(["sh", "-c", "echo in; exec cat"]).stderr(Stdio::null()).background();
    eventually("it waits", || waiting(node).iter().any(|waiter| waiter["name"] == name));
    job
}

#[test]
fn no_room_now_and_never_have_their_own_exit_codes() {
    let node = Node::with("t4");
    let _holder = node.idler("--memory 10Gi --name holder");
    let code = |options: &str| node.run(options).arg("true").finish().status.code();
    assert_eq!([code("--memory 10Gi"), code("--memory 10Gi --wait=200ms")], [NO_ROOM_NOW; 2]);
    assert_eq!(
        [code("--memory 20Gi --wait"), code("--memory 32Mi --wait"), code("--cards 2 --wait")],
        [Some(125); 3]
    );
    let refusal = node.run("--memory 10Gi").arg("true").refuses();
    assert!(
        refusal.contains("holder of user") && refusal.contains("fits now is --memory 4626Mi"),
        "{refusal}"
    );
    node.run("--memory 4626Mi").arg("true").succeeds();
    assert!(waiting(&node).is_empty());
}

#[test]
fn jobs_keep_their_order_over_a_restart_and_killed_ones_leave() {
    let mut node = Node::with("t4");
    let holder = node.idler("--memory 10Gi");
    let [interrupted, killed, mut first, mut second] =
        ["a", "b", "first", "second"].map(|name| waiter(&node, name, "--memory 10Gi"));
    assert!(node.gpuslice("status").succeeds().contains("no card has room"));
    // SIGINT would be ignored where a script has started the tests in the background.
    interrupted.end_unreaped(Signal::SIGTERM);
    killed.end_unreaped(Signal::SIGKILL);
    node.start("--simulate t4");
    assert_eq!(
        Vec::from_iter(waiting(&node).iter().map(|waiter| waiter["name"].clone())),
        ["first", "second"]
    );
    drop(holder);
    assert_eq!((first.line(), waiting(&node).len()), ("in".into(), 1));
    drop(first);
    assert_eq!(second.line(), "in");
}

#[test]
fn small_jobs_fill_gaps_but_do_not_starve_a_large_one() {
    let node = Node::with("t4");
    let older = node.idler("--memory 10Gi");
    let mut large = waiter(&node, "large", "--memory 12Gi");
    let [filler, _other_filler] = [(); 2].map(|()| node.idler("--memory 2Gi"));
    drop(older);
    eventually("the older has ended", || node.tenants().len() == 2);
    let mut small = waiter(&node, "small", "--memory 2Gi");
    assert!(waiting(&node)[1]["reason"].as_str().unwrap().contains("kept for a larger job"));
    drop(filler);
    assert_eq!(large.line(), "in");
    drop(large);
    assert_eq!(small.line(), "in");
}

#[test]
fn two_jobs_of_one_name_that_start_together_get_their_own_folders() {
    let node = Node::with("t4");
    let _holder = node.idler("--memory 10Gi --name holder");
    let script = format!("read go; exec {GPUSLICE} run --memory 1Gi -- printenv GPUSLICE_TENANT");
    let mut newcomer = std::process::Command::new("sh");
    let mut newcomer = newcomer.args(["-c", &script]).env("GPUSLICE_HOME", node.home.path()).background();
    let mut older = node.run(&format!("--wait --memory 10Gi --name printenv-{}", newcomer.child.id()));
    let mut older =
        older.args(["sh", "-c", "echo $GPUSLICE_TENANT; exec cat"]).stderr(Stdio::null()).background();
    eventually("it waits", || waiting(&node).len() == 1);
    // The room is given out at the daemon's next round, or with the next request.
    node.gpuslice("resize holder --memory 1Gi").succeeds();
    newcomer.tell("go");
    assert_ne!(newcomer.line(), older.line());
    assert!(newcomer.ended().success());
}

#[test]
fn a_sweep_runs_each_job_once_though_the_daemon_is_killed() {
    let mut node = Node::with("t4,t4");
    let log = node.path("log");
    let script = |number| format!("echo +{number} >>{0}; sleep 0.05; echo - >>{0}", log.display());
    let start = |number| {
        node.run("--wait --memory 7Gi").args(["sh", "-c", &script(number)]).stderr(Stdio::null()).background()
    };
    let mut jobs: Vec<_> = (0..40).map(start).collect();
    eventually("some have run", || std::fs::read_to_string(&log).is_ok_and(|text| text.lines().count() > 10));
    node.start("--simulate t4,t4");
    assert!(jobs.iter_mut().all(|job| job.ended().success()));
    let text = std::fs::read_to_string(log).unwrap();
    let mut started: Vec<u32> =
        text.lines().filter_map(|line| line.strip_prefix('+')?.parse().ok()).collect();
    started.sort();
    let at_once = text.lines().scan(0, |running, line| {
        *running += if line == "-" { -1 } else { 1 };
        Some(*running)
    });
    assert!(started.into_iter().eq(0..40) && at_once.max() <= Some(4), "{text}");
}

#[test]
fn a_job_that_outlasts_its_time_is_told_and_ended() {
    let node = Node::with("t4");
    let ended = node.run("--time 1s").args(["sh", "-c", "trap '' TERM; exec sleep 100"]).finish();
    assert!(
        ended.status.signal() == Some(9) && text(&ended.stderr).contains("time limit of 1s"),
        "{ended:?}"
    );
}

#[test]
fn stopping_a_user_ends_their_running_and_waiting_jobs_and_says_why() {
    let node = Node::with("t4");
    let mut running = node.run("--memory 10Gi").args(["sh", "-c", "echo in; exec cat 2>&1"]).background();
    assert_eq!(running.line(), "in");
    let mut queued = waiter(&node, "queued", "--memory 10Gi");
    node.gpuslice(&format!("stop --user {} --reason maintenance", nix::unistd::geteuid())).succeeds();
    assert!(running.line().contains("maintenance"));
    assert!(!running.ended().success() && !queued.ended().success() && queued.line().is_empty());
}

#[test]
#[ignore = "needs root, to borrow another process's stderr"]
fn the_reason_reaches_a_socket_and_is_not_written_over_in_a_file() {
    let node = Node::with("t4");
    let (mut ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let script = "trap 'seq 100 >&2; exit' TERM; while :; do sleep 0.1; done";
    for stderr in [
        Stdio::from(std::os::fd::OwnedFd::from(theirs)),
        std::fs::File::create(node.path("log")).unwrap().into(),
    ] {
        node.run("--time 1s").args(["sh", "-c", script]).stderr(stderr).finish();
    }
    let told = [std::io::read_to_string(&mut ours), std::fs::read_to_string(node.path("log"))];
    assert!(told.iter().flatten().filter(|text| text.contains("time limit")).count() == 2, "{told:?}");
}
