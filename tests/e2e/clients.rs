//! Programs that know nothing of gpuslice.

use crate::support::*;
use serde_json::{Value, json};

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
fn a_program_that_links_the_driver_meets_the_quota() {
    let node = Node::with("h100");
    let hog = node.compile_cuda("tests/probes/hog.c");
    let seen = parsed(node.run("--memory 4Gi").arg(hog).args(["alloc", "8192"]).succeeds());
    assert_eq!(seen, json!({"error": 2, "sees_free_mib": 244, "sees_total_mib": 4096}));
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
