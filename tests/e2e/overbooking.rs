//! More suspendable tenants than a card has memory for. `WAKES` and `KILLS` make the two long tests longer.

use crate::support::*;
use gpuslice_sim::Quirks;
use nix::sys::signal::Signal;
use std::{process::Stdio, thread, time::Duration};

fn count(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |count| count.parse().unwrap())
}

fn random(seed: &mut u64, below: u64) -> u64 {
    *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    (*seed >> 33) % below
}

fn states(node: &Node) -> Vec<String> {
    node.tenants().iter().filter_map(|tenant| Some(tenant["suspension"]["state"].as_str()?.into())).collect()
}

fn moves_in(node: &Node) -> u64 {
    node.tenants().iter().filter_map(|tenant| tenant["suspension"]["moves_in"]["count"].as_u64()).sum()
}

#[test]
fn nobody_moves_while_there_is_room_and_then_the_one_idle_longest() {
    let node = Node::overbooked("t4", 20);
    let start = |name: &str| {
        let mut tenant = node
            .own(&format!("--suspendable --name {name} --memory 8Gi"), "worker notebook 3072")
            .background();
        assert_eq!(tenant.line(), "true");
        tenant
    };
    let mut notebooks = ["a", "b", "c", "d"].map(start);
    for number in [1, 2, 0] {
        assert!(notebooks[number].ask("work").0);
        thread::sleep(Duration::from_millis(600));
    }
    assert_eq!(states(&node), ["on the card"; 4]);
    assert!(notebooks[3].ask("take 2048").0);
    assert_eq!(states(&node), ["on the card", "suspended", "on the card", "on the card"]);
}

#[test]
fn a_new_resident_gets_its_whole_quota_and_keeps_it() {
    let node = Node::overbooked("t4", 20);
    let mut notebooks = ["a", "b", "c"].map(|name| node.notebook(name, 4));
    assert!(node.run("--memory 11Gi").arg("true").refuses().contains("no card has room"));
    let mut resident = node.own("--memory 10Gi", "worker notebook 5000").background();
    assert_eq!(resident.line(), "true");
    assert!(notebooks.iter_mut().all(|notebook| notebook.ask("work").0));
    // With no daemon nobody can be moved, so the room must be there already.
    node.daemon.as_ref().unwrap().stop();
    assert!(resident.ask("take 5000").0);
}

#[test]
fn nobody_moves_out_to_a_host_without_room() {
    let node = Node::overbooked("t4", 20);
    let mut first = node.notebook("a", 10);
    node.board().set_quirks(Quirks { host_memory: 8 << 30, ..node.board().quirks() });
    assert!(node.gpuslice("suspend a").refuses().contains("host has no room"));
    let mut second =
        node.own("--suspendable --memory 10Gi", "worker notebook 9000").stderr(Stdio::piped()).background();
    assert_eq!(second.line(), "false");
    second.child.stdin = None;
    assert!(
        std::io::read_to_string(second.child.stderr.take().unwrap()).unwrap().contains("nobody can move out")
    );
    assert!(first.ask("work").0);
}

#[test]
fn a_stopped_tenant_is_passed_over() {
    let node = Node::overbooked("t4", 20);
    let [stopped, _other] = ["a", "b"].map(|name| node.notebook(name, 7));
    stopped.stop();
    let _third = node.notebook("c", 7);
    assert_eq!(states(&node), ["on the card", "suspended", "on the card"]);
}

#[test]
fn no_room_is_kept_for_one_that_was_stopped_while_it_waited() {
    let node = Node::overbooked("t4", 20);
    let mut stopped = node.notebook("a", 10);
    let mut other = node.notebook("b", 10);
    other.stop();
    stopped.tell("work");
    node.await_state("a", "waiting");
    stopped.stop();
    other.signal(Signal::SIGCONT);
    // It may still follow an order to leave.
    thread::sleep(Duration::from_secs(3));
    assert!(other.ask("work").0);
    stopped.signal(Signal::SIGCONT);
    assert_eq!(stopped.json()[0], true);
}

#[test]
fn no_room_is_made_for_an_allocation_whose_process_is_stopped() {
    let node = Node::overbooked("t4", 20);
    let mut stopped = node.own("--suspendable --name a --memory 10Gi", "worker notebook 0").background();
    assert_eq!(stopped.line(), "true");
    let mut other = node.notebook("b", 10);
    other.stop();
    stopped.tell("take 9000");
    eventually("it waits", || node.suspension("a")["waited_seconds"].as_f64() > Some(1.0));
    stopped.stop();
    other.signal(Signal::SIGCONT);
    // Long enough for the other to be asked to leave again.
    thread::sleep(Duration::from_secs(8));
    assert!(other.ask("work").0);
    stopped.signal(Signal::SIGCONT);
    assert_eq!(stopped.json()[0], true);
}

#[test]
fn one_that_is_stopped_on_its_way_back_holds_up_no_other() {
    let node = Node::overbooked("h100", 20);
    let [mut large, mut small] = [("large", 60), ("small", 2)].map(|(name, gib)| node.notebook(name, gib));
    ["large", "small"].iter().for_each(|name| _ = node.gpuslice(&format!("suspend {name}")).succeeds());
    node.board().set_quirks(Quirks { checkpoint_speedup: 2, ..node.board().quirks() });
    large.tell("work");
    node.await_state("large", "moving in");
    large.stop();
    small.tell("work");
    node.await_state("small", "on the card");
    large.signal(Signal::SIGCONT);
    assert_eq!([&small.json()[0], &large.json()[0]], [true, true]);
}

#[test]
fn whoever_waits_on_a_lost_card_is_told_so() {
    let node = Node::overbooked("t4", 20);
    let mut notebook = node.own("--suspendable --name a --memory 2Gi", "worker notebook 1000");
    let mut notebook = notebook.stderr(std::fs::File::create(node.path("errors")).unwrap()).background();
    assert_eq!(notebook.line(), "true");
    node.gpuslice("suspend a").succeeds();
    node.gpuslice("sim fault 0 79").succeeds();
    notebook.tell("work");
    let reason = "card 0 is out of service";
    eventually("it is told", || std::fs::read_to_string(node.path("errors")).unwrap().contains(reason));
    let resume = node.gpuslice("resume a").finish();
    assert!(!resume.status.success() && text(&resume.stderr).contains(reason), "{resume:?}");
}

#[test]
fn a_program_without_the_shim_starts_once_its_room_is_clear() {
    let node = Node::overbooked("t4", 2);
    let _notebooks = ["a", "b", "c"].map(|name| node.notebook(name, 4));
    node.holder("--without-shim --memory 9Gi", 8000);
}

#[test]
fn a_card_that_lasting_slices_overbook_is_tried_again_after_a_reboot() {
    let mut node = Node::empty();
    let options = format!("--simulate t4 --overbook 5 --cdi-folder {}", node.path("cdi").display());
    node.start(&options);
    for name in ["a", "b", "c"] {
        node.gpuslice(&format!("create {name} --suspendable --memory 10Gi")).succeeds();
    }
    std::fs::remove_file(node.path("proofs.json")).unwrap();
    node.start(&options);
    node.gpuslice("create d --suspendable --memory 10Gi").succeeds();
}

#[test]
fn busy_tenants_that_do_not_fit_together_take_turns() {
    let node = Node::overbooked("t4", 50);
    let mut notebooks = ["a", "b", "c"].map(|name| node.notebook(name, 10));
    let has_had_turns =
        || node.tenants().iter().all(|tenant| tenant["suspension"]["moves_in"]["count"].as_u64() >= Some(2));
    let is_over = std::sync::atomic::AtomicBool::new(false);
    thread::scope(|scope| {
        for notebook in &mut notebooks {
            scope.spawn(|| {
                while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                    assert!(notebook.ask("work").0);
                }
            });
        }
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("each has had turns", has_had_turns)
        }));
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        waited.unwrap();
    });
}

#[test]
fn twenty_tenants_of_20_gib_share_one_card() {
    let node = Node::overbooked("h100", 400);
    let mut notebooks = Vec::from_iter((0..20).map(|number| node.notebook(&format!("n{number}"), 20)));
    assert!(node.run("--suspendable --memory 1Gi").arg("true").refuses().contains("all 20 slices"));
    let (board, mut seed) = (node.board(), 1);
    while moves_in(&node) < count("WAKES", 60) {
        let (first, together) = (random(&mut seed, 20), 2 + random(&mut seed, 2));
        let active = Vec::from_iter((0..together).map(|step| ((first + 7 * step) % 20) as usize));
        active.iter().for_each(|&number| notebooks[number].tell("work"));
        for _ in 0..20 {
            thread::sleep(Duration::from_millis(2));
            assert!(
                board.card(0, |card| card.memory.iter().filter(|process| process.is_restoring).count()) <= 1
            );
        }
        active.iter().for_each(|&number| assert_eq!(notebooks[number].json()[0], true));
    }
    assert!(notebooks.iter_mut().all(|notebook| notebook.ask("work").0));
}

#[test]
fn kills_during_moves_lose_nobody_else_and_leave_nothing_booked() {
    let (mut node, mut seed) = (Node::overbooked("t4", 30), count("CHAOS_SEED", 1));
    let mut notebooks = Vec::from_iter((0..6).map(|number| node.notebook(&format!("n{number}"), 6)));
    for round in 0..count("KILLS", 20) {
        let called = [0, 1, 2].map(|step| (2 * step + round as usize) % 6);
        called.iter().for_each(|&number| notebooks[number].tell("work"));
        thread::sleep(Duration::from_millis(random(&mut seed, 150)));
        let victim = random(&mut seed, 9) as usize;
        match notebooks.get(victim) {
            Some(notebook) => notebook.signal(Signal::SIGKILL),
            None => node.start("--simulate t4 --overbook 5"),
        }
        for number in called.into_iter().filter(|number| *number != victim) {
            assert_eq!(notebooks[number].json()[0], true, "round {round}");
        }
        if victim < notebooks.len() {
            notebooks[victim] = node.notebook(&format!("r{round}"), 6);
        }
    }
    assert!(notebooks.iter_mut().all(|notebook| notebook.ask("work").0));
    drop(notebooks);
    eventually("nothing is booked", || node.status()["cards"][0]["memory_booked_bytes"] == 0);
    node.holder("--memory 100%", 14000);
}
