//! One suspendable tenant: how it leaves the card, what wakes it, and what keeps it there.

use crate::support::*;
use gpuslice_sim::{CheckpointFault, Quirks};
use nix::sys::signal::Signal;
use std::{fs, process::Stdio};

fn used_mib(node: &Node) -> u64 {
    node.board().card(0, |card| card.used()) / MIB
}

#[test]
fn a_tenant_leaves_the_card_whole_and_polling_does_not_wake_it() {
    let node = Node::overbooked("t4", 20);
    let mut notebook = node.notebook("a", 4);
    node.gpuslice("suspend a").succeeds();
    assert!(notebook.ask("free").0);
    assert_eq!((used_mib(&node), &node.suspension("a")["state"]), (0, &"suspended".into()));
    assert!(
        node.gpuslice("status").succeeds().contains("suspended")
            && node.gpuslice("top").succeeds().contains("suspended")
    );
    // NVML lists it for a second more, and then not at all. Neither is a finding.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert!(!node.gpuslice("status").succeeds().contains(" ! "));
    node.gpuslice("resume a").succeeds();
    assert!(used_mib(&node) > 3072 && notebook.ask("work").0);
    assert_eq!(node.suspension("a")["moves_in"]["count"], 1);
    let _resident = node.idler("--memory 1Gi --name b");
    assert!(node.gpuslice("suspend b").refuses().contains("--suspendable"));
}

fn sleeper(node: &Node, link: &str) -> Background {
    let libraries = format!("-L{}", node.simulator().display());
    let program = node.compile(
        "cc",
        "tests/e2e/programs/sleeper.c",
        &["-std=gnu17", &libraries, "-lcuda", "-ldl", link],
    );
    let mut sleeper = node.run("--suspendable --name a --memory 2Gi").arg(program).background();
    assert_eq!(sleeper.line(), "0");
    sleeper
}

#[test]
fn a_call_without_a_hook_waits_at_the_gate_by_any_route() {
    for link in ["-Wl,-z,now,-z,relro", "-Wl,-z,lazy"] {
        let node = Node::overbooked("t4", 20);
        let mut sleeper = sleeper(&node, link);
        for route in ["linked", "dlsym", "procedure"] {
            node.gpuslice("suspend a").succeeds();
            node.daemon.as_ref().unwrap().stop();
            sleeper.tell(route);
            // At the gate it waits on a word of the ledger. In the driver it would not.
            let about = |name| fs::read_to_string(format!("/proc/{}/{name}", sleeper.child.id())).unwrap();
            let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
            let mut word = None;
            eventually("it waits", || {
                let call = about("syscall");
                word = call
                    .strip_prefix(&format!("{} ", nix::libc::SYS_futex))
                    .map(|rest| hex(rest.split(' ').next().unwrap()));
                word.is_some()
            });
            let holds_it = |line: &&str| {
                line.split(' ')
                    .next()
                    .unwrap()
                    .split_once('-')
                    .is_some_and(|(from, to)| (hex(from)..hex(to)).contains(&word.unwrap()))
            };
            assert!(about("maps").lines().find(holds_it).unwrap().ends_with("/usage"), "{route} {link}");
            node.daemon.as_ref().unwrap().signal(Signal::SIGCONT);
            assert_eq!(sleeper.line(), "0");
        }
    }
}

#[test]
fn a_call_past_the_shim_wakes_it_too() {
    let node = Node::overbooked("t4", 20);
    let mut notebook = node.notebook("a", 2);
    node.gpuslice("suspend a").succeeds();
    assert!(notebook.ask("past").0);
}

#[test]
fn nvml_answers_while_the_process_is_away_whatever_the_real_one_would_do() {
    for nvml_fails_while_locked in [false, true] {
        let node = Node::overbooked("t4", 20);
        node.board().set_quirks(Quirks { nvml_fails_while_locked, ..node.board().quirks() });
        let mut notebook = node.notebook("a", 2);
        node.gpuslice("suspend a").succeeds();
        assert!(notebook.ask("monitor").0);
        assert_eq!(used_mib(&node), 0);
        assert!(notebook.ask("name").0 && notebook.ask("work").0);
    }
}

#[test]
fn a_capture_that_is_abandoned_does_not_keep_a_process_on_the_card() {
    let node = Node::overbooked("t4", 20);
    let program = node.compile_client("manners");
    for ended in ["stream", "context", "thread"] {
        let mut command = node.run(&format!("--suspendable --name {ended} --memory 1Gi"));
        let mut tenant = command.arg(&program).arg(ended).background();
        assert_eq!(tenant.line(), "abandoned");
        node.gpuslice(&format!("suspend {ended}")).succeeds();
    }
}

#[test]
fn resume_does_not_wait_for_a_process_that_cannot_answer() {
    let node = Node::overbooked("t4", 20);
    let notebook = node.notebook("a", 2);
    node.gpuslice("suspend a").succeeds();
    notebook.stop();
    assert!(!node.gpuslice("resume a").stderr(Stdio::null()).background().ended().success());
}

#[test]
fn suspend_and_resume_say_what_they_have_done() {
    let node = Node::overbooked("t4", 20);
    let _notebook = node.notebook("a", 2);
    for (command, words) in [
        ("resume a", "a is on its card already"),
        ("suspend a", "a has moved 1130 MiB to the host in"),
        ("suspend a", "a is suspended already"),
        ("resume a", "a has moved 1130 MiB back to its card in"),
    ] {
        let said = text(&node.gpuslice(command).finish().stderr);
        assert!(said.contains(words), "{command}: {said}");
    }
}

#[test]
fn what_cannot_move_counts_as_resident_from_then_on() {
    for (call, reason) in [("ipc", "uses CUDA IPC"), ("multicast", "uses multicast memory")] {
        let mut node = Node::overbooked("t4", 20);
        let mut sleeper = sleeper(&node, "-O1");
        sleeper.tell(call);
        assert_eq!(sleeper.line(), "0");
        node.start("--simulate t4 --overbook 5");
        assert!(node.gpuslice("suspend a").refuses().contains(reason));
        eventually("status says why", || {
            node.gpuslice("status").succeeds().contains(&format!("a counts as resident, as it {reason}"))
        });
        assert_eq!(node.status()["cards"][0]["memory_suspendable_bytes"], 0);
    }
}

#[test]
fn a_tenant_is_not_made_resident_where_another_could_never_come_back() {
    let node = Node::overbooked("t4", 20);
    let (mut large, mut small) = (node.notebook("large", 10), node.notebook("small", 4));
    let mut third = node.notebook("third", 4);
    assert!(small.ask("managed").0);
    assert!(!third.ask("managed").0);
    assert!([&mut large, &mut third, &mut small].iter_mut().all(|notebook| notebook.ask("work").0));
    assert_eq!(node.suspension("small")["obstacle"], "uses managed memory");
}

#[test]
fn a_checkpoint_that_the_driver_refuses_leaves_the_tenant_running() {
    let node = Node::overbooked("t4", 20);
    let mut notebook = node.notebook("a", 2);
    node.board().set_quirks(Quirks { checkpoint_fault: CheckpointFault::Fails, ..Quirks::default() });
    assert!(node.gpuslice("suspend a").refuses().contains("by the driver"));
    node.await_state("a", "resident");
    assert!(notebook.ask("work").0);
}

#[test]
fn a_card_that_fails_the_trial_is_not_overbooked_and_says_why() {
    for (card, checkpoint_fault, reason) in [
        ("t4@570", CheckpointFault::None, "580 or newer"),
        ("t4", CheckpointFault::Fails, "the checkpoint gave CUDA error 801"),
        ("t4", CheckpointFault::LosesData, "data came back changed"),
        ("t4", CheckpointFault::Hangs, "did not end"),
    ] {
        let mut node = Node::with(card);
        node.board().set_quirks(Quirks { checkpoint_fault, checkpoint_speedup: 20, ..Quirks::default() });
        node.start(&format!("--simulate {card} --overbook 5"));
        let said = text(&node.run("--suspendable --memory 10Gi").arg("true").finish().stderr);
        assert!(
            said.starts_with("gpuslice: the slice is resident")
                && said.contains(reason)
                && said.lines().count() == 1,
            "{said}"
        );
        let _first = node.idler("--suspendable --memory 10Gi");
        assert!(node.run("--suspendable --memory 10Gi").arg("true").refuses().contains("no card has room"));
        let doctor = node.gpuslice("doctor").finish();
        assert!(!doctor.status.success() && text(&doctor.stdout).contains(reason));
    }
}

#[test]
fn a_wake_waits_while_an_outsider_has_the_memory() {
    let node = Node::overbooked("t4", 20);
    let mut notebook = node.notebook("a", 8);
    node.gpuslice("suspend a").succeeds();
    let mut outsider = node.gpuslice("sim exec").args([GPUSLICE, "probe", "hold", "10000"]).background();
    assert_eq!(outsider.line(), "true");
    notebook.tell("work");
    eventually("status says why", || node.gpuslice("status").succeeds().contains("a waits, as nobody"));
    drop(outsider);
    assert_eq!(notebook.json()[0], true);
}

#[test]
fn without_a_daemon_it_wakes_into_room_that_is_still_its_own() {
    let mut node = Node::with("t4");
    let mut notebook = node.notebook("a", 2);
    node.gpuslice("suspend a").succeeds();
    node.daemon = None;
    assert!(notebook.ask("work").0);
}

#[test]
fn without_a_daemon_a_wake_still_waits_while_an_outsider_has_the_memory() {
    let mut node = Node::with("t4");
    let mut notebook = node.notebook("a", 8);
    node.gpuslice("suspend a").succeeds();
    let mut outsider = node.gpuslice("sim exec").args([GPUSLICE, "probe", "hold", "10000"]).background();
    assert_eq!(outsider.line(), "true");
    node.daemon = None;
    notebook.tell("work");
    std::thread::sleep(std::time::Duration::from_secs(2));
    drop(outsider);
    assert_eq!(notebook.json()[0], true);
}

#[test]
fn an_order_that_a_killed_daemon_left_is_followed_once() {
    let mut node = Node::overbooked("t4", 1);
    let mut notebook = node.notebook("a", 4);
    let _order = node.gpuslice("suspend a").stderr(Stdio::null()).background();
    node.await_state("a", "moving out");
    let board = node.board();
    let used_mib = || board.card(0, |card| card.used()) / MIB;
    node.daemon = None;
    eventually("it has left", || used_mib() == 0);
    assert!(notebook.ask("work").0);
    for _ in 0..30 {
        assert!(used_mib() > 3072);
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}

#[test]
fn a_suspended_tenants_share_goes_to_those_without_one() {
    let node = Node::overbooked("t4", 20);
    let mut notebook =
        node.own("--suspendable --name a --memory 1Gi --core 80", "worker notebook 1").background();
    let _neighbour = (notebook.line(), node.idler("--memory 1Gi"));
    let granted = |percent: f64| {
        eventually("its grant", || node.tenants()[1]["slices"][0]["core_granted_percent"] == percent)
    };
    granted(20.0);
    node.gpuslice("suspend a").succeeds();
    granted(100.0);
    assert!(notebook.ask("work").0);
    granted(20.0);
}

#[test]
#[ignore = "needs root"]
fn nobody_moves_out_past_its_cgroups_limit() {
    let node = Node::overbooked("t4", 20);
    // The limit is a file of the test's own, since the machine's cgroups are not ours to change.
    let script = r#"mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory &&
        for file in memory.max memory/memory.limit_in_bytes; do echo $0 >$file; done &&
        for file in memory.current memory/memory.usage_in_bytes; do echo 2147483648 >$file; done && exec "$@""#;
    for (gib, reason) in
        [(6u64, None), (5, Some("no room for the copy")), (4, Some("not above its slice's size"))]
    {
        let mut command = node.run(&format!("--suspendable --name n{gib} --memory 4Gi"));
        command.args([
            "unshare",
            "--mount",
            "sh",
            "-c",
            script,
            &(gib << 30).to_string(),
            GPUSLICE,
            "worker",
            "notebook",
            "3072",
        ]);
        let mut notebook = command.stderr(Stdio::null()).background();
        assert_eq!(notebook.line(), "true");
        let said = text(&node.gpuslice(&format!("suspend n{gib}")).finish().stderr);
        assert!(said.contains(reason.unwrap_or("has moved")), "{gib}: {said}");
        assert!(notebook.ask("work").0);
    }
}

#[test]
fn selftest_takes_processes_through_the_cycle() {
    let node = Node::empty();
    let report = node
        .gpuslice("selftest --simulate t4 --only suspension --report")
        .arg(node.path("report"))
        .succeeds();
    assert!(report.matches("| ok: out in").count() >= 3 && !report.contains("wakes it"), "{report}");
}
