use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::{fs, process::Command, thread, time::Duration};

#[test]
fn three_busy_tenants_outlast_ten_seconds_without_a_daemon() {
    let mut node = Node::with("h100");
    let shares = [20.0, 30.0, 40.0];
    let tenants = shares.map(|share| node.open_tenant(&format!("--memory 2Gi --core {share}")));
    let mut workers = tenants.each_ref().map(|tenant| tenant.own("worker load mid"));
    workers.iter_mut().for_each(|worker| _ = worker.json());
    node.daemon = None;
    let began = gpuslice_daemon::now() as f64;
    let refusal = tenants[0].command(GPUSLICE).args(["worker", "greedy", "9999"]).succeeds();
    assert!(refusal.contains(r#""held_mib":960"#), "{refusal}");
    thread::sleep(Duration::from_secs(10));
    let ended = gpuslice_daemon::now() as f64;
    node.start("--simulate h100");
    for (worker, share) in workers.iter_mut().zip(shares) {
        let reports = std::iter::repeat_with(|| worker.json())
            .map(|report| ["at", "work"].map(|key| report[key].as_f64().unwrap()));
        let mut reports: Vec<_> =
            reports.take_while(|[at, _]| *at < ended).filter(|[at, _]| *at > began).collect();
        reports.dedup_by_key(|[_, work]| *work);
        let (first, last) = (reports[0], reports[reports.len() - 1]);
        let got = (last[1] - first[1]) / 15.0 * 1e3 / (last[0] - first[0]) * 100.0;
        let stall = reports.windows(2).map(|pair| pair[1][0] - pair[0][0]).fold(0.0, f64::max) / 1e9;
        println!("asked {share}, got {got:.1}, longest gap between reports {stall:.2} s");
        assert!((got - share).abs() <= 10.0, "{got} for {share}");
    }
    assert_eq!(node.status()["cards"][0]["core_booked_percent"], 90);
}

/// The record of the tenant, with the node's daemon ended.
fn stored(node: &mut Node, tenant: &OpenTenant) -> Value {
    node.daemon = None;
    serde_json::from_slice(&fs::read(tenant.folder().join("tenant.json")).unwrap()).unwrap()
}

#[test]
fn the_first_releases_record_opens_whole() {
    let mut node = Node::with("t4");
    let tenant = node.open_tenant("--memory 1Gi");
    let now = stored(&mut node, &tenant);
    let released = json!({
        "version": 1, "boot_id": now["boot_id"], "name": "old", "uid": now["uid"], "first_process": now["first_process"],
        "core": 25, "priority": "high", "slices": [{"card_uuid": now["slices"][0]["card_uuid"], "memory": 2048 * MIB}],
    });
    fs::write(tenant.folder().join("tenant.json"), released.to_string()).unwrap();
    node.start("--simulate t4");
    let old = &node.tenants()[0];
    let slice = &old["slices"][0];
    assert_eq!(
        json!([old["name"], old["priority"], slice["core_percent"], slice["memory_quota_bytes"]]),
        json!(["old", "high", 25, 2048 * MIB])
    );
}

#[test]
fn a_newer_versions_file_is_refused_and_left_as_it_is() {
    let mut node = Node::with("t4");
    let tenant = node.open_tenant("--memory 1Gi");
    let (record, newer) = (stored(&mut node, &tenant), r#"{"version": 2, "shape": "unknown"}"#);
    for path in [node.path("policies.json"), tenant.folder().join("tenant.json")] {
        fs::write(&path, newer).unwrap();
        assert!(node.gpuslice("daemon --simulate t4").refuses().contains("is from a newer gpuslice"));
        assert_eq!(fs::read_to_string(&path).unwrap(), newer);
        fs::remove_file(path).unwrap();
    }
    fs::write(tenant.folder().join("tenant.json"), record.to_string()).unwrap();
    let mut limits = fs::read(tenant.folder().join("limits")).unwrap();
    limits[0] = 2;
    fs::write(tenant.folder().join("limits"), limits).unwrap();
    assert!(node.gpuslice("daemon --simulate t4").refuses().contains("is from a newer gpuslice"));
}

#[test]
fn what_is_left_from_before_a_reboot_books_nothing() {
    let mut node = Node::with("t4");
    let tenant = node.open_tenant("--memory 14Gi");
    let mut record = stored(&mut node, &tenant);
    record["boot_id"] = "another".into();
    fs::write(tenant.folder().join("tenant.json"), record.to_string()).unwrap();
    node.start("--simulate t4");
    node.run("--memory 14Gi").arg("true").succeeds();
    assert!(!tenant.folder().exists());
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_full_disk_stops_only_new_tenants() {
    // The mount is this thread's and its children's alone.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    Command::new("mount").args(["--make-rprivate", "/"]).succeeds();
    let mut node = Node::empty();
    Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "small"]).arg(node.home.path()).succeeds();
    node.start("--simulate t4");
    let tenant = node.open_tenant("--memory 1Gi --core 20");
    node.daemon.as_ref().unwrap().signal(Signal::SIGKILL);
    fs::write(node.path("ballast"), vec![1; 16 << 20]).unwrap_err();
    node.start("--simulate t4");
    assert!(node.run("--memory 1Gi").arg("true").refuses().contains("No space left"));
    assert!(text(&node.gpuslice("doctor").finish().stdout).contains("is full"));
    assert!(
        tenant.command(GPUSLICE).args(["worker", "greedy", "9999"]).succeeds().contains(r#""held_mib":896"#)
    );
    assert_held(&mut tenant.own("worker load mid"), 20.0, "a slice on a full disk");
    fs::remove_file(node.path("ballast")).unwrap();
    node.run("--memory 1Gi").arg("true").succeeds();
    Command::new("umount").arg("--lazy").arg(node.home.path()).succeeds();
}
