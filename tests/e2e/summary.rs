//! What users are told of their jobs: `run --summary`, and the processes in `status`.

use crate::support::*;
use nix::sys::signal::Signal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;

#[test]
fn a_summary_gives_the_peak_the_times_and_a_size() {
    let node = Node::with("h100 --policy fixed");
    let program = node.compile_client("queues");
    let said = text(&node.run("--summary --memory 8Gi --core 10").arg(program).arg("copies").finish().stderr);
    // A context, and a block of a billion bytes.
    assert!(said.starts_with("gpuslice: peak memory 1480 MiB of 8 GiB, card time 0."), "{said}");
    assert!(
        said.contains("next time ask for --memory 1792Mi --core ") && said.lines().count() == 1,
        "{said}"
    );
    assert!(!said.contains("held back 0.0 s") && !said.contains("card time 0.0 s"), "{said}");
}

#[test]
fn with_a_summary_a_job_gets_its_signals_and_gives_its_own_end() {
    let node = Node::with("t4");
    let job = |script: &str| {
        let mut job = node.run("--summary --name job --memory 1Gi");
        eventually("the last job's slice ends", || node.tenants().is_empty());
        let mut job = job.args(["sh", "-c", script]).stderr(Stdio::null()).background();
        assert_eq!(job.line(), "in");
        job
    };
    assert_eq!(job("echo in; exit 7").ended().code(), Some(7));
    let mut killed = job("echo in; exec cat");
    killed.signal(Signal::SIGTERM);
    assert_eq!(killed.ended().signal(), Some(Signal::SIGTERM as i32));

    let mut counting =
        job("n=0; trap 'n=$((n+1))' TERM; echo in; while [ $n = 0 ]; do :; done; sleep 0.5; exit $n");
    node.gpuslice("stop job").succeeds();
    assert_eq!(counting.ended().code(), Some(1));
    assert_eq!(node.run("--summary --memory 1Gi").arg("no-such-program").finish().status.code(), Some(127));
}

#[test]
fn with_a_summary_each_signal_reaches_the_job_once_however_it_is_sent() {
    let node = Node::with("t4");
    let program = node.compile_client("counter");
    // Real-time signals are queued, so none hides behind another.
    let number = nix::libc::SIGRTMIN().to_string();
    for (prefix, target) in [("env", ""), ("env", "-"), ("setsid", "-")] {
        let mut job = node.run("--summary --memory 1Gi");
        let mut job = job.arg(prefix).arg(&program).process_group(0).stderr(Stdio::null()).background();
        assert_eq!(job.line(), "in");
        for _ in 0..2 {
            let line = format!("kill -{number} {target}{}", job.child.id());
            std::process::Command::new("sh").args(["-c", &line]).succeeds();
            assert_eq!(job.line(), "1", "{prefix} {line}");
        }
    }
}

#[test]
fn a_wait_for_the_summary_can_be_interrupted() {
    let node = Node::with("t4");
    let mut job = node.idler("--summary --memory 1Gi");
    node.daemon.as_ref().unwrap().stop();
    job.child.stdin = None;
    std::thread::sleep(std::time::Duration::from_secs(1));
    job.signal(Signal::SIGTERM);
    assert_eq!(job.child.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
}

#[test]
fn status_lists_each_process_with_its_memory() {
    let node = Node::with("t4");
    let tenant = node.open_tenant("--memory 4Gi --name lab");
    let holders = [100, 700].map(|mib| {
        let mut holder = tenant.own(&format!("probe hold {mib}"));
        assert_eq!(holder.line(), "true");
        holder
    });
    for (holder, memory) in holders.iter().zip([206, 806]) {
        let row = format!("{} lab 0 {memory} MiB gpuslice", holder.child.id());
        let is_row = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ") == row;
        eventually(&row, || node.gpuslice("status --processes").succeeds().lines().any(is_row));
    }
    assert!(!node.gpuslice("status").succeeds().contains("PROCESS"));
}
