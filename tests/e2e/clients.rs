//! Programs that know nothing of gpuslice.

use crate::support::*;
use serde_json::{Value, json};
use std::process::Stdio;

fn parsed(output: String) -> Value {
    serde_json::from_str(&output).unwrap()
}

#[test]
#[ignore = "needs tests/fetch"]
fn the_c_probes_run_bare_and_in_a_slice() {
    let node = Node::with("h100");
    let (load, costs) = (node.compile_cuda("tests/probes/load.c"), node.compile_cuda("tests/probes/costs.c"));
    for prefix in ["sim exec --", "run --memory 2Gi --core 50 --"] {
        for shape in ["long", "mid", "tiny", "graph", "mixed", "serve"] {
            let report = parsed(node.gpuslice(prefix).arg(&load).args([shape, "1"]).succeeds());
            assert!(report["windows"].as_array().unwrap().iter().any(|work| work != 0), "{prefix} {shape}");
        }
        assert!(parsed(node.gpuslice(prefix).arg(&costs).succeeds())["launch_ns"].as_u64() > Some(0));
    }
}

#[test]
#[ignore = "needs tests/fetch"]
fn no_route_of_the_hog_holds_more_than_the_quota() {
    let node = Node::with("h100");
    let (hog, board) = (node.compile_cuda("tests/probes/hog.c"), node.board());
    let held = || board.card(0, |card| card.used()) / MIB;
    let routes = node.gpuslice("sim exec --").arg(&hog).arg("list").succeeds();
    assert_eq!(routes.lines().count(), 20);
    for route in routes.lines().filter(|route| *route != "nothing") {
        // On the bare card each route does take its memory, or the quota would hold for the wrong reason.
        for (prefix, range) in [("sim exec --", 8192..=12_000), ("run --memory 4Gi --", 523..=4096)] {
            eventually("the card is empty", || held() == 0);
            let mut running =
                node.gpuslice(prefix).arg(&hog).args([route, "8192"]).stderr(Stdio::null()).background();
            let seen = running.json();
            assert!(range.contains(&held()), "{prefix} {route}: {} MiB, {seen}", held());
            // Pools are trimmed to make room, so that route never runs out.
            let is_refused = prefix.starts_with("run") && route != "pool_retained";
            assert_eq!(seen["error"], if is_refused { 2 } else { 0 }, "{prefix} {route}");
        }
    }
}

#[test]
#[ignore = "needs tests/fetch"]
fn monitors_show_the_slice() {
    let node = Node::with("t4,h100");
    let _neighbour = node.holder("--memory 20Gi", 5000);
    let script = project("tests/e2e/programs/monitors.py");
    let seen = parsed(
        node.run("--memory 16Gi --core 30")
            .arg("python3")
            .arg(script)
            .env("PYTHONPATH", fetched("python"))
            .succeeds(),
    );
    let view = json!({"cards": 1, "index": 0, "total": 16384, "used": 1524, "own_processes_only": true});
    let cuda = json!({"total": 16384, "used": 1524});
    assert_eq!(
        seen,
        json!({"cuda": cuda, "first_version": cuda, "pynvml": view, "nvitop": view, "gpustat": view, "other_card": "hidden"})
    );
}

#[test]
#[ignore = "needs tests/fetch"]
fn pythons_bindings_meet_the_quota_and_the_gate() {
    let node = Node::with("a100");
    let run = |prefix| {
        let script = project("tests/e2e/programs/bindings.py");
        parsed(
            node.gpuslice(prefix).arg("python3").arg(script).env("PYTHONPATH", fetched("python")).succeeds(),
        )
    };
    let name = "NVIDIA A100-SXM4-40GB (simulated)";
    assert_eq!(
        run("run --memory 2Gi --core 50 --"),
        json!({"name": name, "total_mib": 2048, "big": 2, "read": 7, "gated": 2, "listed": true})
    );
    assert_eq!(
        run("sim exec --"),
        json!({"name": name, "total_mib": 40440, "big": 0, "read": 7, "gated": null, "listed": true})
    );
}
