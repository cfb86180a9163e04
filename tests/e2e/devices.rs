//! Slices for containers, and xGPU's variables.

use crate::support::*;
use serde_json::Value;
use std::{fs, os::unix::process::CommandExt};

fn start(node: &mut Node) {
    node.start(&format!("--simulate t4,t4 --cdi-folder {}", node.path("cdi").display()));
}

/// Where the spec has the tenant's folder.
fn folder_of(node: &Node, name: &str) -> String {
    let spec: Value =
        serde_json::from_slice(&fs::read(node.path(&format!("cdi/gpuslice-{name}.json"))).unwrap()).unwrap();
    let mut mounts = spec["devices"][0]["containerEdits"]["mounts"].as_array().unwrap().iter();
    mounts.find(|mount| mount["containerPath"] == "/run/gpuslice/tenant").unwrap()["hostPath"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn a_created_slice_lasts_until_it_is_deleted_even_over_a_reboot() {
    let mut node = Node::empty();
    start(&mut node);
    assert_eq!(node.gpuslice("create nb --memory 10Gi --core 30").succeeds(), "gpuslice.io/slice=nb");
    let before = folder_of(&node, "nb");
    start(&mut node);
    assert_eq!(folder_of(&node, "nb"), before);

    node.daemon = None;
    let record = format!("{before}/tenant.json");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    fs::write(&record, fs::read_to_string(&record).unwrap().replace(boot.trim(), "earlier")).unwrap();
    fs::remove_dir_all(node.path("cdi")).unwrap();
    start(&mut node);
    assert!(fs::exists(&before).unwrap() && folder_of(&node, "nb") == before);
    assert_eq!(node.status()["cards"][0]["core_booked_percent"], 30);

    node.gpuslice("resize nb --memory 2Gi").succeeds();
    let mut user = node.run("--memory 1Gi --name plain");
    let mut user = user
        .args([
            "env",
            &format!("GPUSLICE_TENANT={}", folder_of(&node, "nb")),
            GPUSLICE,
            "probe",
            "hold",
            "1500",
        ])
        .background();
    assert_eq!(user.line(), "true");
    for (words, cause) in [
        ("delete nb", "end it first"),
        ("delete plain", "gpuslice stop"),
        ("create nb --memory 1Gi", "already"),
        ("create übung --memory 1Gi", "cannot name a device"),
        ("create big --memory 15Gi", "--memory 100%"),
    ] {
        assert!(node.gpuslice(words).refuses().contains(cause), "{words}");
    }
    drop(user);
    assert!(node.gpuslice("stop nb").refuses().contains("gpuslice delete"));
    node.gpuslice("delete nb").succeeds();
    assert!(node.tenants().is_empty() && fs::read_dir(node.path("cdi")).unwrap().count() == 0);
}

#[test]
#[ignore = "needs root, to act as other users"]
fn another_user_who_learns_a_slices_folder_cannot_write_its_ledger() {
    let mut node = Node::empty();
    start(&mut node);
    node.open_up();
    node.gpuslice("create nb --memory 1Gi --user 61040").succeeds();
    let may_write = |uid| {
        let ledger = format!("{}/usage", folder_of(&node, "nb"));
        let mut test = std::process::Command::new("test");
        test.args(["-w", &ledger]).uid(uid).gid(uid).current_dir("/").finish().status.success()
    };
    assert_eq!([61_040, 61_041].map(may_write), [true, false]);
}

#[test]
fn a_slice_whose_spec_cannot_be_written_is_not_booked() {
    let mut node = Node::empty();
    fs::write(node.path("cdi"), "no folder").unwrap();
    start(&mut node);
    assert!(node.gpuslice("create nb --memory 1Gi").refuses().contains("--cdi-folder"));
    assert!(node.tenants().is_empty());
}

#[test]
fn xgpus_variables_are_defaults() {
    let node = Node::with("t4,t4");
    let variables = [
        ("GPU_IDX", "1"),
        ("GPU_CONTAINER_MEM", " 5120\r"),
        ("GPU_CONTAINER_QUOTA_PERCENT", "25"),
        ("GPU_POLICY", "6"),
        ("GPU_CONTAINER_PRIORITY", "1"),
    ];
    let granted = |options: &str| {
        let status = node.own(options, "status --json").envs(variables).succeeds();
        let status: Value = serde_json::from_str(&status).unwrap();
        let (tenant, cards) = (&status["tenants"][0], &status["cards"]);
        let slice = &tenant["slices"][0];
        let mib = slice["memory_quota_bytes"].as_u64().unwrap() / MIB;
        format!(
            "{} {mib} {} {} {} {}",
            slice["card"], slice["core_percent"], tenant["priority"], cards[0]["policy"], cards[1]["policy"]
        )
    };
    assert_eq!(granted(""), r#"1 5120 25 "high" "hybrid" "elastic""#);
    assert_eq!(granted("--memory 1Gi --core 5 --priority normal"), r#"1 1024 5 "normal" "hybrid" "elastic""#);
    for (name, _) in variables {
        for value in ["5 GB", "-1", "4000000000"] {
            let line = node.run("").arg("true").envs(variables).env(name, value).refuses();
            assert!(line.contains(name), "{line}");
        }
    }
}
