//! Cards on which MPS runs: the administrator's own, and that of the parallel policy.

use crate::support::*;
use gpuslice_sim::{MPS_CONTROL, MpsListing, Quirks};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

const PIPES: &str = "CUDA_MPS_PIPE_DIRECTORY";

/// It ends with the node's folder.
fn start_mps(node: &Node) {
    Command::new(node.simulator().join(MPS_CONTROL)).arg("-d").env(PIPES, node.path("pipes")).succeeds();
}

fn client(node: &Node, options: &str, words: &str) -> Background {
    node.own(options, words).env(PIPES, node.path("pipes")).background()
}

fn await_clients(node: &Node, are_all: bool) {
    eventually("MPS is noticed", || node.status()["cards"][0]["mps_runs_all"] == are_all);
}

#[test]
fn clients_are_audited_and_their_server_is_not_however_nvml_lists_them() {
    for mps_listing in [MpsListing::BothLists, MpsListing::MpsListAlone, MpsListing::CreditedToServer] {
        let node = Node::with("h100+exclusive");
        node.board().set_quirks(Quirks { mps_listing, ..Quirks::default() });
        start_mps(&node);
        let mut first = client(&node, "--name first --memory 8Gi", "probe hold 4096");
        assert_eq!(first.line(), "true");
        await_clients(&node, true);
        assert_eq!(client(&node, "--memory 2Gi", "probe hold 4096").line(), "false");
        eventually("that one has gone", || node.tenants().len() == 1);
        let _neighbour = client(&node, "--memory 60Gi", "probe hold 1");
        eventually("it has booked", || node.tenants().len() == 2);
        assert!(node.run("--memory 1Gi").arg("true").refuses().contains(PIPES));
        let mut past_shim = node.run("--memory 2Gi");
        past_shim.arg(node.compile_client("starter")).args(["kernel", "/usr/bin/env"]);
        past_shim.arg(format!("{PIPES}={}", node.path("pipes").display()));
        let mut over =
            past_shim.args([GPUSLICE, "probe", "hold", "16000"]).env(PIPES, node.path("pipes")).background();
        assert_eq!(over.line(), "true");
        assert_eq!(over.ended().signal(), Some(9), "{mps_listing:?}");
        assert!(first.is_running());
        let foreign = || node.status()["cards"][0]["memory_foreign_bytes"].as_u64().unwrap();
        eventually("no client's memory counts as foreign", || foreign() < 1024 * MIB);
    }
}

#[test]
fn clients_take_no_turns_unless_a_tenant_is_outside_mps() {
    let node = Node::with("h100");
    start_mps(&node);
    let mut worker = client(&node, "--memory 2Gi --core 10", "worker load mid");
    worker.json();
    await_clients(&node, true);
    eventually("it is not timed", || node.tenants()[0]["slices"][0]["core_used_percent"].is_null());
    let mut plain = node.own("--memory 2Gi --core 20", "worker load mid").background();
    plain.json();
    await_clients(&node, false);
    assert_held(&mut plain, 20.0, "a tenant outside MPS");
}

#[test]
fn a_client_that_is_stopped_in_the_midst_of_its_work_harms_no_other() {
    let node = Node::with("h100");
    start_mps(&node);
    let mut stays = client(&node, "--memory 2Gi", "probe puppet");
    assert!(stays.ask("launch").0);
    let mut goes = client(&node, "--name goes --memory 2Gi", "worker load long");
    goes.json();
    await_clients(&node, true);
    let is_audited = || node.gpuslice("status --processes").succeeds().contains(&goes.child.id().to_string());
    eventually("the audit has seen it", is_audited);
    std::thread::sleep(std::time::Duration::from_secs(2));
    node.gpuslice("stop goes").succeeds();
    goes.ended();
    assert!(stays.ask("launch").0);
}

#[test]
fn the_parallel_policy_runs_mps_and_gives_a_share_of_the_multiprocessors() {
    let mut node = Node::with("h100");
    let tenant = node.idler("--memory 1Gi");
    assert!(node.gpuslice("policy parallel").refuses().contains("tenants"));
    drop(tenant);
    eventually("it is chosen", || node.gpuslice("policy parallel").finish().status.success());
    let count = |options: &str| node.own(options, "probe multiprocessors").succeeds().parse::<u32>().unwrap();
    assert_eq!(count("--memory 2Gi"), 132);
    assert!((30..=33).contains(&count("--memory 2Gi --core 25")));
    assert_eq!(node.own("--memory 2Gi", "probe hold 4096").background().line(), "false");
    let mut puppet = node.own("--memory 2Gi --core 25", "probe puppet").background();
    assert!(puppet.ask("launch").0);
    node.start("--simulate h100");
    await_clients(&node, true);
    assert!(puppet.ask("launch").0);
    assert!(node.gpuslice("policy hybrid").refuses().contains("tenants"));
    drop(puppet);
    eventually("it is left", || node.gpuslice("policy hybrid").finish().status.success());
    eventually("MPS has ended", || node.status()["cards"][0]["mps_runs_all"].is_null());
}

#[test]
fn the_parallel_policy_is_never_a_default_and_needs_nvidias_programs() {
    assert!(
        text(&Node::empty().gpuslice("daemon --simulate t4 --policy parallel").finish().stderr)
            .contains("parallel")
    );
    let node = Node::with("h100");
    std::fs::remove_file(node.simulator().join(MPS_CONTROL)).unwrap();
    assert!(node.gpuslice("policy parallel").refuses().contains(MPS_CONTROL));
    assert_eq!(node.status()["cards"][0]["policy"], "hybrid");
    assert!(
        node.gpuslice("bench parallel --simulate h100 --out").arg(node.path("out")).finish().status.code()
            == Some(1)
    );
}
