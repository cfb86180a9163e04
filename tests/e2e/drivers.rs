//! The drivers that people have.

use crate::support::*;
use gpuslice_sim::DRIVERS;
use std::fs;

#[test]
fn the_driver_checks_pass_on_every_other_driver() {
    let on = |branch: u32| {
        let node = Node::empty();
        // The facts take long, and the oldest driver lacks the most.
        let parts = if branch == 470 { "checks,facts" } else { "checks" };
        let options = format!("selftest --simulate t4@{branch} --only {parts} --report");
        node.gpuslice(&options).arg(node.path("report")).succeeds();
        fs::read_to_string(node.path("report"))
            .unwrap()
            .matches("| skipped, as this driver is too old")
            .count()
    };
    let skipped: Vec<_> = std::thread::scope(|scope| {
        let runs = Vec::from_iter(DRIVERS[1..].iter().map(|driver| scope.spawn(|| on(driver.branch))));
        runs.into_iter().map(|run| run.join().unwrap()).collect()
    });
    // Green contexts' streams go first, then arguments' sizes, then libraries and waits for a value.
    assert_eq!(skipped, [0, 0, 0, 1, 2, 4]);
}

#[test]
fn twenty_processes_are_listed_and_audited_on_every_driver() {
    for driver in &DRIVERS {
        let node = Node::with(&format!("t4@{}", driver.branch));
        node.board().set_quirks(gpuslice_sim::Quirks { instant_contexts: true, ..Default::default() });
        assert_eq!(node.status()["driver_version"], driver.version);
        let (program, tenant) = (node.compile_client("escapes"), node.open_tenant("--memory 8Gi"));
        let _all = [(); 20].map(|()| {
            let mut process = tenant.command(&program).arg("thread").background();
            assert_eq!(process.line(), "true");
            process
        });
        std::thread::sleep(std::time::Duration::from_secs(1));
        let status = node.status();
        // By estimate, a context would be 384 MiB.
        assert_eq!(status["tenants"][0]["slices"][0]["memory_used_bytes"], 20 * 106 * MIB, "{driver:?}");
        assert!(status["tenants"][0]["slices"][0]["unchecked"].is_null(), "{status}");
        assert_eq!(status["cards"][0]["memory_foreign_bytes"], 0);
    }
}

#[test]
#[ignore = "needs root, for pid namespaces"]
fn status_says_when_a_container_runs_on_estimates() {
    for (branch, is_estimated) in [(550, true), (570, false)] {
        let node = Node::with(&format!("t4@{branch}"));
        let mut command = node.run("--memory 2Gi");
        command.args(["unshare", "--pid", "--fork", "--kill-child", GPUSLICE, "probe", "hold", "100"]);
        let mut tenant = command.background();
        assert_eq!(tenant.line(), "true");
        assert_eq!(
            node.gpuslice("status").succeeds().contains("is charged estimates on card 0"),
            is_estimated
        );
    }
}

#[test]
fn a_machine_has_one_driver_of_those_that_are_known() {
    let refusal = |cards| Node::empty().gpuslice(&format!("daemon --simulate {cards}")).refuses();
    assert!(refusal("t4@999").contains("choose from 580, 615, 595, 570, 550, 535, 470"));
    assert!(refusal("t4@535,t4@550").contains("one driver"));
}

#[test]
fn the_simulators_thread_takes_no_signal() {
    let node = Node::with("t4");
    assert_eq!(
        node.gpuslice("sim exec --").arg(node.compile_client("escapes")).arg("signals").succeeds(),
        "1"
    );
}

#[test]
fn selftest_fails_on_a_driver_that_it_cannot_use_and_keeps_to_the_cards_that_it_is_given() {
    let node = Node::with("a100,h100");
    let selftest = |visible: Option<&str>| {
        let mut command = node.gpuslice("selftest --only frameworks --python no-such-program --report");
        command.arg(node.path("report")).env("LD_LIBRARY_PATH", node.simulator());
        command.envs(visible.map(|cards| ("CUDA_VISIBLE_DEVICES", cards)));
        command
    };
    assert!(selftest(None).succeeds().contains("H100") && selftest(Some("0")).succeeds().contains("A100"));
    assert!(selftest(Some("")).refuses().contains("CUDA_VISIBLE_DEVICES"));
    let board = node.board();
    (0..2).for_each(|index| board.card(index, |card| card.condition.is_in_mig_mode = true));
    assert!(selftest(None).refuses().contains("MIG mode"));
    const VERSION_MISMATCH: u32 = 18;
    board.set_quirks(gpuslice_sim::Quirks::default().failing("nvmlInit_v2", VERSION_MISMATCH));
    assert!(selftest(None).refuses().contains("mismatch"));
}
