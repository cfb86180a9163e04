//! Metrics, logs, `top` and `doctor`.

use crate::support::*;
use gpuslice_sim::Quirks;
use serde_json::Value;
use std::io::{Read, Write};
use std::{fs, net::TcpStream};

/// A daemon that logs to a file, and where its metrics are.
fn watched(options: &str) -> (Node, String) {
    let mut node = Node::empty();
    let mut daemon = node.gpuslice(&format!("daemon --log-json --metrics 127.0.0.1:0 {options}"));
    node.daemon = Some(daemon.stderr(fs::File::create(node.path("log")).unwrap()).background());
    let address = || {
        log(&node)
            .iter()
            .find_map(|line| Some(line["message"].as_str()?.split_once("http://")?.1.replace("/metrics", "")))
    };
    eventually("it listens", || address().is_some());
    let address = address().unwrap();
    (node, address)
}

fn log(node: &Node) -> Vec<Value> {
    let text = fs::read_to_string(node.path("log")).unwrap();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn metric(address: &str, name: &str, label: &str) -> Option<f64> {
    let (mut stream, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    stream
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut page))
        .unwrap();
    let line = page.lines().find(|line| line.starts_with(&format!("{name}{{")) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[test]
fn a_slices_series_are_there_from_its_booking_to_its_end() {
    let (node, address) = watched("--simulate t4");
    let (of_job, of_card) =
        (|name| metric(&address, name, "\"job\""), |name| metric(&address, name, "gpu_index=\"0\""));
    assert_eq!(of_card("gpu_schedule_policy"), Some(2.0));
    let tenant = node.open_tenant("--memory 1Gi --core 20 --name job");
    let names =
        ["xgpu_memory_total", "xgpu_memory_used", "xgpu_core_percentage_total", "xgpu_core_percentage_used"];
    assert_eq!(names.map(of_job), [1024.0, 0.0, 20.0, 0.0].map(Some));
    assert_eq!((of_card("gpu_schedule_policy"), of_card("xgpu_device_health")), (Some(1.0), Some(0.0)));
    eventually("idle time counts", || of_job("gpuslice_slice_idle_seconds_total") > Some(0.0));
    assert_eq!(of_job("gpuslice_slice_throttled_seconds_total"), Some(0.0));

    tenant.command(GPUSLICE).args(["worker", "greedy", "2000"]).succeeds();
    assert_eq!(of_job("gpuslice_slice_refused_allocations_total"), Some(1.0));
    let is_told = |line: &Value| line["reason"] == "GPUMemoryRefused" && line["tenant"] == "job";
    eventually("it is logged", || log(&node).iter().any(is_told));
    let worker = tenant.own("worker load mid");
    eventually("it is held back", || of_job("gpuslice_slice_throttled_seconds_total") > Some(1.0));
    assert!(of_job("gpuslice_slice_busy_seconds_total") < of_job("gpuslice_slice_throttled_seconds_total"));

    assert!(of_card("gpuslice_card_temperature_celsius").is_some());
    node.board().set_quirks(Quirks::default().failing("nvmlDeviceGetTemperature", 999));
    eventually("one figure is missing", || of_card("gpuslice_card_temperature_celsius").is_none());
    assert!(of_card("gpuslice_card_power_watts").is_some() && of_card("xgpu_device_health") == Some(0.0));
    drop((worker, tenant));
    eventually("its series are gone", || of_job("xgpu_memory_total").is_none());
    let taken = Node::empty().gpuslice(&format!("daemon --simulate t4 --metrics {address}")).finish();
    assert!(text(&taken.stderr).contains("choose another address"));
}

#[test]
fn time_counts_for_slices_that_are_not_paced() {
    for (policy, options) in [("hybrid", "--core 100"), ("native", ""), ("hybrid", "--without-shim")] {
        let (node, address) = watched(&format!("--simulate t4,t4 --policy {policy}"));
        let seconds = |kind, tenant| {
            metric(&address, &format!("gpuslice_slice_{kind}_seconds_total"), tenant).unwrap_or(0.0)
        };
        let _tenants = [("busy", "worker load long"), ("idle", "probe hold 1")].map(|(name, words)| {
            node.own(&format!("--memory 1Gi --name {name} {options}"), words).background()
        });
        eventually("both count", || seconds("busy", "\"busy\"") > 2.0 && seconds("idle", "\"idle\"") > 2.0);
        assert!(seconds("busy", "\"idle\"") < 1.5, "{policy} {options}");
    }
}

#[test]
fn top_into_a_pipe_prints_one_frame() {
    let node = Node::with("t4");
    let _tenant = node.holder("--memory 2Gi --core 25 --name job", 918);
    let frame = node.gpuslice("top").succeeds();
    assert_eq!(
        Vec::from_iter(frame.lines().last().unwrap().split_whitespace().take(7)),
        [
            "0",
            "job",
            &*node.tenants()[0]["user"].as_str().unwrap().chars().take(8).collect::<String>(),
            "0%",
            "25%",
            "1.0",
            "2.0"
        ]
    );
}

#[test]
fn doctor_gives_a_fix_for_each_failure_and_its_bundle_has_no_secret() {
    let failures = |node: &Node| {
        let output = node.gpuslice("doctor").finish();
        let shown = text(&output.stdout);
        let parts: Vec<String> =
            shown.split("FAIL ").skip(1).map(|rest| rest.split("  ").next().unwrap().into()).collect();
        assert_eq!(
            (shown.matches("Fix: ").count(), output.status.success()),
            (parts.len(), parts.is_empty())
        );
        parts
    };
    assert!(failures(&Node::empty()).contains(&"daemon".into()));
    let node = Node::with("t4");
    let tenant = node.open_tenant("--memory 1Gi --name job");
    node.gpuslice("doctor --bundle").current_dir(node.home.path()).succeeds();
    let bundle = fs::read_to_string(node.path("gpuslice-bundle.json")).unwrap();
    assert!(
        bundle.contains("\"job\"")
            && !bundle.contains(tenant.folder().file_name().unwrap().to_str().unwrap())
    );
    drop(tenant);
    eventually("it has ended", || node.tenants().is_empty());
    fs::remove_dir_all(node.path("lib")).and_then(|()| fs::write(node.path("lib"), "")).unwrap();
    assert_eq!(failures(&node), ["run", "shim"]);
}

#[test]
fn a_tenant_without_the_shim_keeps_its_booking_and_its_audit() {
    let mut node = Node::empty();
    node.start("--simulate t4,t4 --on-violation end");
    let _first = node.idler("--memory 14Gi");
    let mut tenant = node.holder("--memory 2Gi --without-shim", 1000);
    assert!(
        !fs::read_to_string(format!("/proc/{}/maps", tenant.child.id())).unwrap().contains("libgpuslice")
    );
    eventually("it is charged", || node.tenants()[1]["slices"][0]["memory_used_bytes"] == 1100 * MIB);
    assert_eq!(node.status()["cards"][1]["memory_booked_bytes"], 2048 * MIB);
    let mut greedy = node.holder("--memory 1Gi --without-shim", 2000);
    eventually("one that stays over its quota is ended", || greedy.child.try_wait().unwrap().is_some());
    assert!(tenant.child.try_wait().unwrap().is_none());
}
