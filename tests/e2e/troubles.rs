//! Cards, NVML and other programs go wrong, and somebody is told.

use crate::support::*;
use gpuslice_sim::Quirks;
use std::fs;

fn doctor(node: &Node) -> Result<(), String> {
    let output = node.gpuslice("doctor").finish();
    if output.status.success() { Ok(()) } else { Err(text(&output.stdout)) }
}

#[test]
fn an_outsider_that_takes_booked_memory_is_named_everywhere() {
    let node = Node::with("t4");
    let mut command = node.run("--memory 8Gi");
    command.arg(node.compile_client("cards")).stderr(fs::File::create(node.path("errors")).unwrap());
    let mut tenant = command.background();
    tenant.tell("");
    assert!(tenant.line().ends_with(": 8086 8086") && doctor(&node).is_ok());
    let mut outsider = node.gpuslice("sim exec --").args([GPUSLICE, "probe", "hold", "12000"]).background();
    assert_eq!(outsider.line(), "true");
    tenant.tell("4000");
    assert!(tenant.line().ends_with(": 2720 2720"));
    let user = std::process::Command::new("id").arg("-un").succeeds();
    let named = format!("process {} (gpuslice, of user {user}) holds", outsider.child.id());
    let refusal = fs::read_to_string(node.path("errors")).unwrap();
    for said in [refusal, node.gpuslice("status").succeeds(), doctor(&node).unwrap_err()] {
        assert!(said.contains(&named), "{said}");
    }
    drop(outsider);
    eventually("all is well again", || doctor(&node).is_ok());
}

#[test]
fn cards_keep_the_users_order_and_one_that_is_lost_leaves_the_other_alone() {
    let node = Node::with("t4,a100");
    let mut command = node.run("--memory 2Gi --cards 2");
    let mut tenant =
        command.arg(node.compile_client("cards")).env("CUDA_VISIBLE_DEVICES", "1,0").background();
    let mut look = || (tenant.tell(""), [tenant.line(), tenant.line()]).1;
    assert_eq!(look(), ["NVIDIA A100-SXM4-40GB (simulated): 1626 1626", "Tesla T4 (simulated): 2048 1626"]);
    node.gpuslice("sim fault 1 79").succeeds();
    let [lost, well] = look();
    assert!(lost.contains(": -15 ") && well.contains(": 2048 "), "{lost}, {well}");
}

#[test]
fn a_card_without_memory_of_its_own_is_named_while_the_others_work() {
    let mut node = Node::with("h100,t4");
    let board = node.board();
    board.card(0, |card| card.condition.shares_host_memory = true);
    node.start("--simulate h100,t4");
    let _tenant = node.holder("--memory 1Gi", 100);
    assert!(
        node.gpuslice("status")
            .succeeds()
            .contains("! card 0 is left alone: NVML gives no size for its memory")
    );
    node.daemon = None;
    board.card(1, |card| card.condition.shares_host_memory = true);
    let refusal = node.gpuslice("daemon --simulate h100,t4").refuses();
    assert!(refusal.contains("does not support") && !refusal.contains("nvidia-smi"), "{refusal}");
}

#[test]
fn no_call_of_nvml_fails_in_silence() {
    const UNKNOWN: u32 = 999;
    let source = fs::read_to_string(project("crates/sim/nvml/src/lib.rs")).unwrap();
    // Of a function with several names, the daemon calls the newest.
    let names = source.split("\n    fn ").skip(1).map(|rest| rest.split_once('(').unwrap().0);
    let calls = names.filter_map(|names| names.rsplit(" | ").next());
    let is_noticed = |call: &str| {
        let is_for_instances = call.contains("MigDevice") || call.contains("InstanceId");
        let cards = if is_for_instances { "a100,a100+3g.20gb" } else { "a100" };
        let mut node = Node::with(cards);
        node.daemon = None;
        let folder = fs::read_dir(node.path("sim")).unwrap().next().unwrap().unwrap().path();
        let board = gpuslice_sim::Board::open(&folder.join(gpuslice_sim::BOARD_FILE)).unwrap();
        board.set_quirks(Quirks::default().failing(call, UNKNOWN));
        let mut daemon = node
            .gpuslice(&format!("daemon --simulate {cards}"))
            .stderr(std::process::Stdio::null())
            .background();
        // A failed wait shows in the reading after it.
        std::thread::sleep(std::time::Duration::from_secs(3));
        if let Some(status) = daemon.child.try_wait().unwrap() {
            return !status.success();
        }
        let has_trouble = node.gpuslice("status").succeeds().contains("\n ! ");
        assert_eq!(doctor(&node).is_err(), has_trouble, "{call}");
        has_trouble
    };
    // The daemon makes none of these calls for an idle card, or has no need of their answer.
    let unused = "InitWithFlags Shutdown NVMLVersion CudaDriverVersion ByUUID ByPciBusId GetIndex PciInfo Processes_v2 \
        Graphics ProcessUtilization ManagementLimit Threshold Clock EventSetFree P2PStatus CommonAncestor MemoryAffinity \
        IsMig FromMig MemoryLimits";
    let is_used = |call: &&str| {
        !["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetCount", "nvmlDeviceGetComputeRunningProcesses"]
            .contains(call)
            && !unused.split(' ').any(|part| call.contains(part))
    };
    let used: Vec<_> = calls.filter(is_used).collect();
    assert!(used.len() >= 18, "{used:?}");
    for some in used.chunks(6) {
        std::thread::scope(|scope| {
            some.iter().for_each(|call| _ = scope.spawn(|| assert!(is_noticed(call), "{}", *call)))
        });
    }
}

#[test]
fn doctor_fails_when_a_run_would() {
    let node = Node::with("t4");
    node.gpuslice("doctor").succeeds();
    let _all = node.idler("--memory 100%");
    assert!(doctor(&node).unwrap_err().contains("FAIL run"));
}
