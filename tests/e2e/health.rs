use crate::support::*;
use serde_json::Value;

fn fault(node: &Node, card: usize) -> Value {
    node.status()["cards"][card]["fault"].clone()
}

fn on_card(node: &Node, card: &str, options: &str, words: &str) -> std::process::Command {
    let mut command = node.own(options, words);
    command.env("CUDA_VISIBLE_DEVICES", card);
    command
}

#[test]
fn only_a_devices_xid_takes_a_card_out_and_it_returns_by_itself() {
    let node = Node::with("t4,t4");
    let _tenant = node.holder("--memory 1Gi --name stays", 10);
    node.gpuslice("sim fault 0 31").succeeds();
    eventually("it is counted", || node.status()["cards"][0]["xids"]["31"] == 1);
    assert!(fault(&node, 0).is_null());

    node.gpuslice("sim fault 0 79").succeeds();
    eventually("it is out", || fault(&node, 0) == "Xid 79, and it has fallen off the bus");
    assert!(on_card(&node, "0", "--memory 1Gi", "--version").refuses().contains("out of service"));
    let _other = node.holder("--memory 1Gi", 10);
    assert_eq!(node.tenants()[1]["slices"][0]["card"], 1);
    let doctor = node.gpuslice("doctor").finish();
    assert!(!doctor.status.success() && text(&doctor.stdout).contains("Fix: see `dmesg"));

    node.gpuslice("sim fault 0 none").succeeds();
    eventually("it is back", || fault(&node, 0).is_null());
    on_card(&node, "0", "--memory 1Gi", "--version").succeeds();
    node.gpuslice("sim fault 0 48").succeeds();
    eventually("it is still watched", || fault(&node, 0) == "Xid 48, and the driver asks for a reset");
}

#[test]
fn a_restart_does_not_put_a_card_back_in_service() {
    let mut node = Node::with("t4");
    node.gpuslice("sim fault 0 48").succeeds();
    eventually("it is out", || fault(&node, 0).is_string());
    node.daemon = None;
    node.start("--simulate t4");
    assert!(fault(&node, 0).as_str().is_some_and(|fault| fault.starts_with("Xid 48")), "{}", fault(&node, 0));
    node.gpuslice("sim fault 0 none").succeeds();
    eventually("it is back", || fault(&node, 0).is_null());
}

#[test]
fn a_hung_call_stops_neither_the_arbiter_nor_the_other_cards() {
    let node = Node::with("h100,h100");
    let mut worker = on_card(&node, "0", "--memory 1Gi --core 20", "worker load mid").background();
    worker.json();
    node.gpuslice("sim fault 0 hang").succeeds();
    let refusal = on_card(&node, "1", "--memory 1Gi", "worker greedy 2000").succeeds();
    assert!(refusal.contains(r#""held_mib":448"#), "{refusal}");
    eventually("it is out", || fault(&node, 0) == "NVML does not answer for it");
    assert_held(&mut worker, 20.0, "a slice of a card that hangs");
    assert!(
        fault(&node, 1).is_null() && node.tenants()[0]["slices"][0]["core_used_percent"].as_f64() > Some(0.0)
    );
    node.gpuslice("sim fault 0 none").succeeds();
    eventually("it is back", || fault(&node, 0).is_null());
}

#[test]
fn cards_that_are_lost_or_in_mig_mode_at_the_start_are_named_and_taken_in_later() {
    let mut node = Node::with("h100,h100,h100");
    let mut worker = on_card(&node, "1", "--memory 70Gi --core 20", "worker load mid").background();
    worker.json();
    ["0 mig", "1 79"].iter().for_each(|fault| _ = node.gpuslice(&format!("sim fault {fault}")).succeeds());
    node.start("--simulate h100,h100,h100");
    let shown = node.gpuslice("status").succeeds();
    assert!(
        shown.contains("card 0 is left alone: it is in MIG mode")
            && shown.contains("card 1 is left alone: it has fallen"),
        "{shown}"
    );
    assert_eq!(node.tenants()[0]["slices"][0]["card"], 1);
    node.gpuslice("sim fault 1 none").succeeds();
    eventually("it is taken in", || node.status()["cards"][0]["index"] == 1);
    on_card(&node, "1", "--memory 70Gi", "--version").refuses();
    assert_held(&mut worker, 20.0, "a slice whose card is back");
    assert!(node.gpuslice("sim fault 3 79").refuses().contains("no card 3"));
}

#[test]
fn a_driver_without_nvmls_later_queries_is_served() {
    let (machine, mut node) = (Node::with("t4"), Node::empty());
    let mut library = std::fs::read(machine.simulator().join("libnvidia-ml.so.1")).unwrap();
    for name in [&b"nvmlDeviceGetMemoryInfo_v2\0"[..], b"nvmlDeviceGetComputeRunningProcesses_v3\0"] {
        let at = library.windows(name.len()).position(|bytes| bytes == name).unwrap();
        library[at] = b'x';
    }
    std::fs::write(node.path("libnvidia-ml.so.1"), library).unwrap();
    std::os::unix::fs::symlink(
        machine.simulator().join(gpuslice_sim::BOARD_FILE),
        node.path(gpuslice_sim::BOARD_FILE),
    )
    .unwrap();
    node.daemon = Some(node.gpuslice("daemon").env("LD_LIBRARY_PATH", node.home.path()).background());
    let mut outsider = machine.gpuslice("sim exec --").args([GPUSLICE, "probe", "hold", "1000"]).background();
    assert_eq!(outsider.line(), "true");
    assert!(node.status()["cards"][0]["memory_foreign_bytes"].as_u64() > Some(1000 * MIB));
}
