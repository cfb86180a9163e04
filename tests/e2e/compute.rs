//! The gate holds. A slow machine only does less work, so these bounds do not depend on speed;
//! how near a share comes to its target is a benchmark.

use crate::support::*;
use nix::sys::signal::Signal;

/// The percentage of the card that a `load` worker gets over its next two seconds of reports.
fn share(worker: &mut Background) -> f64 {
    let mut report = || {
        let report = worker.json();
        ["at", "work"].map(|key| report[key].as_f64().unwrap())
    };
    let began = gpuslice_node::now() as f64;
    let first = std::iter::repeat_with(&mut report).find(|[at, _]| *at >= began).unwrap();
    let last = std::iter::repeat_with(&mut report)
        .find(|[at, work]| *at >= first[0] + 2e9 && *work > first[1] || *at > began + 20e9)
        .unwrap();
    // The simulated card does 15 rounds in a microsecond.
    (last[1] - first[1]) / 15.0 * 1e3 / (last[0] - first[0]) * 100.0
}

#[track_caller]
fn assert_held(worker: &mut Background, most: f64, what: &str) {
    let got = share(worker);
    assert!(got > 0.0 && got <= most, "{what} got {got}");
}

#[test]
fn no_shape_of_work_gets_past_its_share() {
    let node = Node::with("h100");
    let shapes = ["long", "mid", "tiny", "graph", "mixed"];
    let mut workers =
        shapes.map(|shape| node.own("--memory 1Gi --core 10", &format!("worker load {shape}")).background());
    std::thread::scope(|scope| {
        for (worker, shape) in workers.iter_mut().zip(shapes) {
            // One burst of `mixed` is 4% of the span.
            scope.spawn(move || assert_held(worker, 18.0, shape));
        }
    });
}

#[test]
fn more_processes_gain_a_tenant_nothing() {
    let node = Node::with("h100");
    let script = format!(
        "for n in 1 2; do {GPUSLICE} worker load mid >/dev/null & done; exec {GPUSLICE} worker load mid"
    );
    let mut tenant = node.run("--memory 3Gi --core 15 --name many").args(["sh", "-c", &script]).background();
    eventually("all three run", || {
        node.status()["tenants"][0]["slices"][0]["memory_used_bytes"].as_u64() > Some(1500 * MIB)
    });
    let got = share(&mut tenant);
    node.gpuslice("stop many").succeeds();
    assert!(got > 0.0 && got < 11.0, "one of three got {got}");
}

#[test]
fn without_a_daemon_a_slice_neither_stalls_nor_runs_free() {
    let mut node = Node::with("h100");
    let mut worker = node.own("--memory 1Gi --core 20", "worker load mid").background();
    worker.json();
    node.daemon = None;
    share(&mut worker);
    assert_held(&mut worker, 30.0, "a slice with no daemon");
    node.start("--simulate h100");
    assert_held(&mut worker, 30.0, "a slice with a new daemon");
}

#[test]
fn a_stopped_or_killed_holder_does_not_keep_the_card() {
    let node = Node::with("h100");
    let mut neighbour = node.own("--memory 1Gi --core 10", "worker load mid").background();
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let mut holder = node.own("--memory 1Gi --core 90", "worker load long").background();
        while holder.json()["work"] == 0 {}
        holder.signal(signal);
        assert_held(&mut neighbour, 20.0, "the neighbour");
    }
}

#[test]
fn pacing_is_off_only_while_a_slice_has_the_card_to_itself() {
    let node = Node::with("h100");
    let is_timed = || !node.tenants()[0]["slices"][0]["core_used_percent"].is_null();
    let mut worker = node.own("--memory 1Gi", "worker load mid").background();
    worker.json();
    eventually("pacing is off", || !is_timed());
    let owner = node.idler("--memory 1Gi --core 80");
    share(&mut worker);
    assert_held(&mut worker, 30.0, "a slice with the rest");
    drop(owner);
    eventually("pacing is off again", || !is_timed());
}

#[test]
fn no_use_of_streams_gets_a_deep_queue_past_the_gate() {
    let node = Node::with("h100");
    let program = node.compile_client("queues");
    for mode in ["callbacks", "parked", "streams", "churn", "warm"] {
        let launched: u32 =
            node.run("--memory 1Gi --core 10").arg(&program).arg(mode).succeeds().parse().unwrap();
        // A tenth of half a second is three kernels.
        assert!(launched <= 16, "{mode}: {launched}");
    }
}

#[test]
fn a_dependency_between_kernels_stalls_only_the_first_step() {
    let node = Node::with("h100");
    let steps: u32 = node
        .run("--memory 1Gi --core 90")
        .arg(node.compile_client("queues"))
        .arg("pair")
        .succeeds()
        .parse()
        .unwrap();
    // With the full patience each time there would be two or three; the bare card makes hundreds.
    assert!(steps >= 10, "{steps}");
}

#[test]
fn without_a_daemon_long_kernels_are_still_paid_for() {
    let mut node = Node::with("h100");
    let mut tenant =
        node.run("--memory 1Gi --core 10").arg(node.compile_client("queues")).arg("huge").background();
    tenant.line();
    node.daemon = None;
    tenant.tell("go");
    // One in every window would make ten.
    let launched: u32 = tenant.line().parse().unwrap();
    assert!((1..=5).contains(&launched), "{launched}");
}
