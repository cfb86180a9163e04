//! Compute modes, and cards that lack some signs of health.

use crate::support::*;

fn await_mode(node: &Node, mode: &str) {
    node.gpuslice(&format!("sim mode 0 {mode}")).succeeds();
    eventually("the mode is noticed", || node.status()["cards"][0]["compute_mode"] == mode);
}

#[test]
fn an_exclusive_card_takes_one_tenant_and_a_prohibited_one_none() {
    let node = Node::with("t4+exclusive,t4+prohibited");
    let first = node.holder("--memory 1Gi", 100);
    let refusal = node.run("--memory 1Gi").arg("true").refuses();
    assert!(refusal.contains("exclusive compute mode") && refusal.contains("prohibited"), "{refusal}");
    let shown = node.gpuslice("status").succeeds();
    assert!(shown.contains("card 0 takes one tenant") && shown.contains("card 1 takes no tenant"), "{shown}");
    drop(first);
    eventually("the next one runs", || node.own("--memory 1Gi", "probe start").finish().status.success());
    assert!(node.gpuslice("doctor").succeeds().contains("card 1 takes no tenant"));
}

#[test]
fn a_change_of_mode_is_noticed_and_costs_no_running_tenant_its_slice() {
    let mut node = Node::with("t4");
    let _running = ["a", "b"].map(|name| node.holder(&format!("--name {name} --memory 1Gi"), 100));
    await_mode(&node, "prohibited");
    assert!(node.run("--memory 1Gi").arg("true").refuses().contains("nvidia-smi --compute-mode"));
    node.start("--simulate t4");
    assert_eq!(node.tenants().len(), 2);
    await_mode(&node, "default");
    node.holder("--memory 1Gi", 100);
}

#[test]
fn what_a_geforce_does_not_report_is_a_note_for_the_doctor() {
    let node = Node::with("rtx4090");
    node.holder("--memory 1Gi", 100);
    eventually("the note is there", || node.gpuslice("status").succeeds().contains("card 0 reports no "));
    assert!(node.gpuslice("doctor").succeeds().contains("card 0 reports no "));
}

#[test]
fn selftest_tries_each_mode_that_the_machine_has() {
    let node = Node::empty();
    let mut selftest =
        node.gpuslice("selftest --simulate h100,t4+exclusive,a100+3g.20gb --only modes --report");
    let report = selftest.arg(node.path("report")).succeeds();
    for row in
        ["card 1: exclusive", "| MPS | ok: a share of 25 has", "| MIG | ok: a slice of", "limit | skipped"]
    {
        assert!(report.contains(row), "{row}: {report}");
    }
}
