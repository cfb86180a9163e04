//! `stop` ends all of a tenant, and gives it the time to save its work.

use crate::support::*;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

fn with_lasting_slices() -> Node {
    let mut node = Node::empty();
    node.start(&format!("--simulate t4 --cdi-folder {}", node.path("cdi").display()));
    node
}

#[test]
fn a_stop_is_carried_through_without_its_caller_and_by_the_next_daemon() {
    let mut node = Node::with("t4");
    let script = "trap '' TERM; echo in; exec cat 2>&1";
    let mut job = node.run("--name job").args(["sh", "-c", script]).background();
    assert_eq!(job.line(), "in");
    eventually("cat runs", || std::fs::read(format!("/proc/{}/comm", job.child.id())).unwrap() == b"cat\n");
    let stop = node.gpuslice("stop job").background();
    assert!(job.line().contains("is stopped"));
    drop(stop);
    node.start("--simulate t4");
    assert_eq!(job.ended().signal(), Some(9));
}

#[test]
fn a_shell_that_enters_a_slice_late_in_its_life_is_stopped_with_it() {
    let node = with_lasting_slices();
    node.gpuslice("create chat --memory 2Gi").succeeds();
    let script = format!("read go; exec {GPUSLICE} run --in chat -- sh -c 'echo in; exec cat'");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &script]).env("GPUSLICE_HOME", node.home.path()).stderr(Stdio::null());
    let mut shell = shell.background();
    // Each has the daemon look at all processes, and find the shell in no tenant.
    for _ in 0..4 {
        std::thread::sleep(std::time::Duration::from_secs(2));
        node.run("--memory 1Gi").arg("true").succeeds();
    }
    shell.tell("go");
    assert_eq!(shell.line(), "in");
    node.gpuslice("stop chat").succeeds();
    assert!(!shell.ended().success());
}

#[test]
fn a_slice_that_was_stopped_can_be_used_again() {
    let node = with_lasting_slices();
    node.gpuslice("create chat --memory 2Gi").succeeds();
    let _first = node.idler("--in chat");
    node.gpuslice("stop chat").succeeds();
    node.run("--in chat").args(["sleep", "7"]).succeeds();
}

#[test]
fn a_suspended_job_gets_its_memory_back_before_its_grace_begins() {
    let node = Node::overbooked("h100", 20);
    let script = format!("trap '' TERM; exec {GPUSLICE} worker notebook 30000");
    let mut job = node.run("--suspendable --name job --memory 32Gi");
    let mut job = job.args(["sh", "-c", &script]).stderr(Stdio::null()).background();
    assert_eq!(job.line(), "true");
    node.gpuslice("suspend job").succeeds();
    // At a card's pace, the way back takes longer than the grace.
    node.board().set_quirks(gpuslice_sim::Quirks { checkpoint_speedup: 1, ..node.board().quirks() });
    let mut stop = node.gpuslice("stop job").background();
    assert!(job.ask("work").0);
    assert_eq!(job.ended().signal(), Some(9));
    assert!(stop.ended().success());
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_process_that_has_become_root_is_ended_like_any_other() {
    let mut node = Node::empty();
    node.start("--simulate t4 --on-violation end");
    node.open_up();
    let mut job = node.as_user(61_020, "run --memory 1Gi -- sh -c");
    let mut job = job.arg("echo $GPUSLICE_TENANT; exec cat").background();
    // As under `sudo -E`, where the loader drops the shim.
    let mut elevated = std::process::Command::new(GPUSLICE);
    elevated.env("GPUSLICE_TENANT", job.line()).env("LD_LIBRARY_PATH", node.simulator());
    let mut elevated = elevated.args(["probe", "hold", "4000"]).stderr(Stdio::null()).background();
    assert_eq!(elevated.ended().signal(), Some(9));
}

#[test]
#[ignore = "needs root, to act as other users"]
fn stop_ends_descendants_that_bear_no_mark_but_no_nested_job_and_no_impostor() {
    let node = Node::with("t4");
    node.open_up();
    let starter = node.compile_client("starter").display().to_string();
    let unmarked = format!("{starter} kernel /bin/sh -c 'trap \"\" TERM; echo $$; exec sleep 100' sh");
    let nested = format!("{GPUSLICE} run --name nested --memory 1Gi -- sleep 100 2>/dev/null");
    let script = format!("{nested} & {unmarked} & wait");
    let mut job =
        node.run("--name job --memory 1Gi").args(["sh", "-c", &script]).stderr(Stdio::null()).background();
    let stray = job.line();
    eventually("the nested job runs", || node.tenants().len() == 2);
    node.gpuslice("stop job").succeeds();
    let state = std::fs::read_to_string(format!("/proc/{stray}/stat")).unwrap_or_default();
    assert!(state.is_empty() || state.contains(") Z "), "{state}");
    node.gpuslice("stop nested").succeeds();

    let mut job = node.as_user(61_022, "run --name victim --memory 1Gi -- sh -c");
    let mut job = job.arg("echo $GPUSLICE_TENANT; exec cat").stderr(Stdio::null()).background();
    let mut impostor = std::process::Command::new("cat").env("GPUSLICE_TENANT", job.line()).background();
    node.gpuslice("stop victim").succeeds();
    job.ended();
    assert!(impostor.is_running());
}

#[test]
fn a_stop_that_the_last_daemon_began_ends_its_orphans_and_spares_newcomers() {
    let mut node = with_lasting_slices();
    node.gpuslice("create chat --memory 2Gi").succeeds();
    let starter = node.compile_client("starter").display().to_string();
    let script = format!("{starter} kernel /bin/sh -c 'trap \"\" TERM; echo $$; exec sleep 100' sh & wait");
    let mut job = node.run("--in chat").args(["sh", "-c", &script]).stderr(Stdio::null()).background();
    let orphan = job.line();
    let stop = node.gpuslice("stop chat").stderr(Stdio::null()).background();
    job.ended();
    node.daemon = None;
    drop(stop);
    std::thread::sleep(std::time::Duration::from_secs(5));
    node.start(&format!("--simulate t4 --cdi-folder {}", node.path("cdi").display()));
    node.run("--in chat").args(["sleep", "2"]).succeeds();
    let state = std::fs::read_to_string(format!("/proc/{orphan}/stat")).unwrap_or_default();
    assert!(state.is_empty() || state.contains(") Z "), "{state}");
}
