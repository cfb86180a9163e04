//! The shim and the daemon hold real processes to their shares. Bounds on a speed are wide, so that they
//! do not depend on the machine. Those on a charge are close, since the simulated card's clock is exact.

use crate::support::*;
use nix::sys::signal::Signal;

#[test]
fn no_shape_of_work_gets_past_its_share() {
    // Few at a time, or the driver's own time-slicing would hold them just as well.
    for shapes in [["long", "mid", "tiny"], ["graph", "mixed", "eager"], ["streams", "callbacks", "step"]] {
        let node = Node::with("h100");
        let mut workers = shapes
            .map(|shape| node.own("--memory 1Gi --core 8", &format!("worker load {shape}")).background());
        std::thread::scope(|scope| {
            for (worker, shape) in workers.iter_mut().zip(shapes) {
                // The first kernels go before their time is known, and are then paid for.
                scope.spawn(move || (share(worker), assert_held(worker, 8.0, shape)));
            }
        });
    }
}

#[test]
fn a_slice_is_charged_what_its_kernels_took() {
    let node = Node::with("h100");
    let program = node.compile_client("known_work");
    for mode in ["long", "graph", "streams", "forty", "default", "pauses"] {
        let mut tenant =
            node.run(&format!("--memory 1Gi --core 50 --name {mode}")).arg(&program).arg(mode).background();
        assert_eq!(tenant.line(), "done");
        // By then the last review of the charges is over, and the daemon has seen it.
        let slice =
            || node.tenants().into_iter().find(|tenant| tenant["name"] == mode).unwrap()["slices"][0].clone();
        let idle_at_the_end = slice()["idle_seconds"].as_f64().unwrap();
        eventually("it has been idle for a while", || {
            slice()["idle_seconds"].as_f64() > Some(idle_at_the_end + 0.6)
        });
        let charged = slice()["busy_seconds"].as_f64().unwrap();
        // Forty streams share hardware queues, so the host dates their marks, and a slow host dates them late.
        let most = if mode == "forty" { 0.52 } else { 0.425 };
        assert!((0.375..most).contains(&charged), "{mode}: {charged} s for 0.4");
        node.gpuslice(&format!("stop {mode}")).succeeds();
    }
}

#[test]
fn a_programs_own_events_time_its_kernel_and_not_its_wait() {
    let node = Node::with("h100 --policy fixed");
    let mut command = node.run("--memory 1Gi --core 25");
    let micros: u32 =
        command.arg(node.compile_client("known_work")).arg("timings").succeeds().parse().unwrap();
    assert!((20_000..22_000).contains(&micros), "{micros}");
}

#[test]
fn with_one_hardware_queue_a_kernel_may_still_wait_for_one_on_another_stream() {
    let node = Node::with("h100");
    let mut command = node.run("--memory 1Gi --core 50");
    command.env("CUDA_DEVICE_MAX_CONNECTIONS", "1").arg(node.compile_client("known_work")).arg("waits");
    assert_eq!(command.background().line(), "done");
}

#[test]
fn a_program_that_leaves_the_card_idle_is_charged_only_for_its_kernels() {
    let node = Node::with("h100");
    let mut worker = node.own("--memory 1Gi --core 25", "worker load sparse").background();
    share(&mut worker);
    let got = share(&mut worker);
    let slice = &node.tenants()[0]["slices"][0];
    let shown = slice["core_used_percent"].as_f64().unwrap();
    assert!((got / 2.0..got * 2.0).contains(&shown), "{got} is shown as {shown}");
    assert!(slice["throttled_seconds"].as_f64() < Some(0.5), "{slice}");
}

#[test]
fn time_that_a_program_outside_takes_is_not_charged_to_a_slice() {
    let node = Node::with("h100");
    let _outside = node
        .gpuslice(&format!("sim exec -- {GPUSLICE} worker load long"))
        .stdout(std::process::Stdio::null())
        .background();
    let mut worker = node.own("--memory 1Gi --core 30", "worker load long").background();
    // Charged for all the time between its marks, it would get 13.
    eventually("it gets four fifths of its share", || (24.0..33.0).contains(&share(&mut worker)));
}

#[test]
fn more_processes_gain_a_tenant_nothing() {
    let node = Node::with("h100");
    let script = format!(
        "for n in 1 2; do {GPUSLICE} worker load mid >/dev/null & done; exec {GPUSLICE} worker load mid"
    );
    let mut tenant = node.run("--memory 3Gi --core 15 --name many").args(["sh", "-c", &script]).background();
    eventually("all three run", || {
        node.status()["tenants"][0]["slices"][0]["memory_used_bytes"].as_u64() > Some(1500 * MIB)
    });
    let got = share(&mut tenant);
    node.gpuslice("stop many").succeeds();
    assert!(got > 0.0 && got < 11.0, "one of three got {got}");
}

#[test]
fn without_a_daemon_a_slice_neither_stalls_nor_runs_free() {
    let mut node = Node::with("h100");
    let mut worker = node.own("--memory 1Gi --core 20", "worker load mid").background();
    worker.json();
    node.daemon = None;
    share(&mut worker);
    assert_held(&mut worker, 20.0, "a slice with no daemon");
    node.start("--simulate h100");
    assert_held(&mut worker, 20.0, "a slice with a new daemon");
}

#[test]
fn a_stopped_or_killed_holder_does_not_keep_the_card() {
    let node = Node::with("h100");
    let mut neighbour = node.own("--memory 1Gi --core 10", "worker load mid").background();
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let mut holder = node.own("--memory 1Gi --core 90", "worker load long").background();
        while holder.json()["work"] == 0 {}
        if signal == Signal::SIGSTOP {
            holder.stop();
        } else {
            holder.signal(signal);
        }
        assert_held(&mut neighbour, 10.0, "the neighbour");
    }
}

#[test]
fn a_slice_without_a_share_has_the_card_only_until_its_owner_uses_it() {
    let node = Node::with("h100");
    let mut worker = node.own("--memory 1Gi", "worker load long").background();
    assert_held(&mut worker, 100.0, "a slice alone");
    assert!(node.tenants()[0]["slices"][0]["core_used_percent"].as_f64() > Some(30.0));
    let _idle_owner = node.idler("--memory 1Gi --core 20");
    assert_held(&mut worker, 100.0, "a slice beside an idle booking");
    let mut owner = node.own("--memory 1Gi --core 80", "worker load mid").background();
    share(&mut owner);
    assert_held(&mut worker, 20.0, "a slice with the rest");
}

#[test]
fn no_use_of_streams_gets_a_deep_queue_past_the_gate() {
    let node = Node::with("h100 --policy fixed");
    let program = node.compile_client("queues");
    for mode in ["callbacks", "parked", "streams", "churn", "warm", "green", "threads"] {
        let launched: u32 =
            node.run("--memory 1Gi --core 10").arg(&program).arg(mode).succeeds().parse().unwrap();
        // A tenth of half a second is three kernels.
        assert!((1..=16).contains(&launched), "{mode}: {launched}");
    }
}

#[test]
fn a_dependency_between_kernels_stalls_only_the_first_step() {
    let node = Node::with("h100");
    let steps: u32 = node
        .run("--memory 1Gi --core 90")
        .arg(node.compile_client("queues"))
        .arg("pair")
        .succeeds()
        .parse()
        .unwrap();
    // With the full patience each time there would be two or three; the bare card makes hundreds.
    assert!(steps >= 10, "{steps}");
}

#[test]
fn without_a_daemon_long_kernels_are_still_paid_for() {
    let mut node = Node::with("h100");
    let mut tenant =
        node.run("--memory 1Gi --core 10").arg(node.compile_client("queues")).arg("huge").background();
    tenant.line();
    node.daemon = None;
    tenant.tell("go");
    // One in every window would make ten.
    let launched: u32 = tenant.line().parse().unwrap();
    assert!((1..=5).contains(&launched), "{launched}");
}

fn count_of(node: &Node, options: &str, mode: &str) -> u32 {
    node.run(options).arg(node.compile_client("queues")).arg(mode).succeeds().parse().unwrap()
}

#[test]
fn launches_that_a_spinning_kernel_waits_for_are_not_held_back() {
    assert_eq!(count_of(&Node::with("h100"), "--memory 1Gi --core 20", "delay"), 0);
}

#[test]
fn a_first_kernel_of_seconds_lets_no_long_queue_build_up() {
    let launched = count_of(&Node::with("h100"), "--memory 1Gi --core 10", "seconds");
    // Taken for a deadlock, the stall would let dozens through.
    assert!((1..=8).contains(&launched), "{launched}");
}

#[test]
fn work_that_a_context_ends_on_is_paid_for() {
    let contexts = count_of(&Node::with("h100"), "--memory 2Gi --core 10", "contexts");
    // Unpaid, there would be eight.
    assert!((1..=3).contains(&contexts), "{contexts}");
}

#[test]
fn copies_on_the_card_are_held_to_the_share() {
    let copies = count_of(&Node::with("h100"), "--memory 2Gi --core 10", "copies");
    assert!((1..=300).contains(&copies), "{copies}");
}

#[test]
fn kernels_that_each_run_only_once_are_held_to_the_share() {
    let kernels = count_of(&Node::with("h100 --policy fixed"), "--memory 2Gi --core 5", "fresh");
    // Its share is a thousand.
    assert!((1..=1400).contains(&kernels), "{kernels}");
}

#[test]
fn a_persistent_kernel_is_reported_and_blocks_nobody() {
    let node = Node::with("h100");
    let program = node.compile_client("queues");
    let mut tenant =
        node.run("--memory 1Gi --core 20 --name spin").arg(program).arg("persistent").background();
    let mut neighbour = node.own("--memory 1Gi --core 20", "worker load mid").background();
    assert_eq!(tenant.line(), "launched");
    eventually("it is reported", || {
        node.gpuslice("status").succeeds().contains("! spin has run a kernel on card 0 for")
    });
    assert_held(&mut neighbour, 20.0, "the neighbour");
    let reported = |tenant: &&serde_json::Value| !tenant["slices"][0]["persistent_seconds"].is_null();
    assert_eq!(node.tenants().iter().filter(reported).count(), 1);
}

#[test]
fn kernels_on_two_cards_may_wait_for_each_other() {
    let node = Node::with("h100,h100");
    let program = node.compile_client("collective");
    let _neighbours = [("0", 70), ("1", 30), ("1", 40)].map(|(card, core)| {
        let mut command = node.own(&format!("--memory 1Gi --core {core}"), "worker load mid");
        command.env("CUDA_VISIBLE_DEVICES", card).stdout(std::process::Stdio::null()).background()
    });
    let steps: u32 = node.run("--memory 1Gi --core 30 --cards 2").arg(program).succeeds().parse().unwrap();
    // Its share is 1800 steps. A stall at the end of each turn, or a debt that feeds itself, leaves a few dozen.
    assert!((150..=2400).contains(&steps), "{steps}");
}
