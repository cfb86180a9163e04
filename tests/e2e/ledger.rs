//! The ledger against the simulated card, with many processes.

use crate::support::*;
use gpuslice_sim::{Board, Quirks};
use nix::sys::signal::Signal;
use proptest::{prelude::*, test_runner::RngSeed};
use std::time::Duration;

fn quick_card(model: &str) -> (Node, Board) {
    let node = Node::with(model);
    let board = node.board();
    board.set_quirks(Quirks { instant_contexts: true, ..Quirks::default() });
    (node, board)
}

/// What the ledger should show: the card's own count, and 1 MiB to spare for each context.
fn due_mib(board: &Board) -> u64 {
    board.card(0, |card| card.used() / MIB + card.memory.iter().map(|process| process.contexts).sum::<u64>())
}

fn any_command() -> impl Strategy<Value = String> {
    // Managed memory is charged though it is not on the card, and stacks can only be undone in order.
    let routes = gpuslice_selftest::ROUTES.iter().map(|route| route.name);
    let routes: Vec<_> =
        routes.filter(|name| !["managed", "stack_limit", "local_memory"].contains(name)).collect();
    prop_oneof![
        12 => prop::sample::select(routes).prop_map(|route| format!("take {route}")),
        4 => any::<u8>().prop_map(|pick| format!("undo {pick}")),
        3 => prop::sample::select(&["fail", "fork", "launch", "kill"][..]).prop_map(String::from),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 8, max_shrink_iters: 0, failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn the_ledger_equals_what_the_card_holds(steps in prop::collection::vec((0..3usize, any_command()), 80)) {
        let (node, board) = quick_card("t4");
        let tenant = node.open_tenant("--memory 2Gi --core 50");
        let mut puppets = [(); 3].map(|()| tenant.own("probe puppet"));
        puppets.iter_mut().for_each(|puppet| _ = puppet.ask("look"));
        for (index, command) in steps {
            if command == "kill" {
                let before = board.card(0, |card| card.used());
                puppets[index].signal(Signal::SIGKILL);
                eventually("its memory goes", || board.card(0, |card| card.used()) < before);
                puppets[index] = tenant.own("probe puppet");
            }
            let (_, free) = puppets[index].ask(if command == "kill" { "look" } else { &command });
            prop_assert_eq!(2048 - free, due_mib(&board), "after {}", command);
        }
    }
}

#[test]
fn a_process_killed_or_stopped_at_any_instant_delays_nobody_and_leaks_nothing() {
    let (node, _) = quick_card("t4");
    let tenant = node.open_tenant("--memory 12Gi --core 90");
    let (mut sibling, mut neighbour) =
        (tenant.own("probe puppet"), node.own("--memory 1Gi --core 10", "probe puppet").background());
    let (_, free) = sibling.ask("look");
    for round in 0..1000u64 {
        let mut victim = tenant.own("probe puppet");
        // Every other pair is hit while it starts, and the rest in the midst of their work.
        if round % 4 < 2 {
            victim.ask("look");
        }
        victim.tell("churn");
        std::thread::sleep(Duration::from_micros(round * 7919 % 6000));
        if round % 2 == 0 {
            victim.stop()
        } else {
            victim.signal(Signal::SIGKILL)
        }
        // These would never return if they had to wait for a stopped victim.
        assert!(
            ["take plain", "launch", "undo 0"].into_iter().all(|command| sibling.ask(command).0),
            "round {round}"
        );
        assert!(round % 25 != 0 || neighbour.ask("launch").0);
    }
    eventually("all is given back", || sibling.ask("look").1 == free);
}

#[test]
fn three_hundred_processes_start_at_once() {
    // No one card has room for so many contexts.
    let node = Node::with("t4,t4,t4");
    let tenant = node.open_tenant("--memory 14Gi --cards 3");
    let start = |number: u32| {
        let mut command = tenant.command(GPUSLICE);
        command
            .args(["probe", "hold", "2"])
            .env("CUDA_VISIBLE_DEVICES", (number % 3).to_string())
            .background()
    };
    let mut processes: Vec<_> = (0..300).map(start).collect();
    assert!(processes.iter_mut().all(|process| process.line() == "true"));
    let slices = node.tenants()[0]["slices"].clone();
    assert_eq!(
        [0, 1, 2].map(|slice| slices[slice]["memory_used_bytes"].as_u64().unwrap() / MIB),
        [100 * 108; 3]
    );
}

#[test]
fn contexts_made_at_once_never_pass_the_quota() {
    let node = Node::with("h100");
    let (board, tenant) = (node.board(), node.open_tenant("--memory 2Gi"));
    let mut processes: Vec<_> = (0..8).map(|_| tenant.own("probe hold 1")).collect();
    let granted = std::thread::scope(|scope| {
        let answers =
            scope.spawn(|| processes.iter_mut().map(Background::line).filter(|line| line == "true").count());
        while !answers.is_finished() {
            // One more may be made to learn its cost, where less than the estimate is left.
            assert!(board.card(0, |card| card.used()) <= 4 * 525 * MIB);
            std::thread::sleep(Duration::from_millis(1));
        }
        answers.join().unwrap()
    });
    assert_eq!(granted, 3);
}

#[test]
fn on_a_fully_booked_card_every_tenant_can_take_its_whole_quota() {
    let (node, _) = quick_card("t4");
    let quota = node.status()["cards"][0]["memory_bookable_bytes"].as_u64().unwrap() / 20 / MIB;
    let all = (quota - 106) / 2 * 2;
    let tenants: Vec<_> = (0..20).map(|_| node.open_tenant("--memory 5%")).collect();
    let take_all = |tenant: &OpenTenant| tenant.own(&format!("probe hold {all}"));
    let mut holders: Vec<_> = tenants.iter().map(take_all).collect();
    assert!(holders.iter_mut().all(|holder| holder.line() == "true"));
    // A successor must wait for its predecessor's memory rather than be refused.
    for (holder, tenant) in holders.iter_mut().zip(&tenants).take(5) {
        holder.end_unreaped(Signal::SIGKILL);
        assert_eq!(take_all(tenant).line(), "true");
    }
}
