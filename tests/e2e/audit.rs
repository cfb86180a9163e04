//! The audit against NVML, and tenants that ruin their files.

use crate::support::*;
use gpuslice_sim::Quirks;
use serde_json::{Value, json};
use std::os::unix::process::ExitStatusExt;
use std::{fs, path::Path};

fn slice(node: &Node) -> Value {
    node.tenants()[0]["slices"][0].clone()
}

/// `program` must take a context and 500 MiB past the shim, say "true" and wait.
fn assert_charged_and_shown(node: &Node, program: &str) {
    eventually("the last tenant is gone", || node.tenants().is_empty());
    let script = format!("exec 3<&0; {program} <&3 & echo $! >&2; wait");
    let mut tenant = node
        .run("--memory 2Gi --name job")
        .args(["sh", "-c", &script])
        .stderr(fs::File::create(node.path("pid")).unwrap())
        .background();
    assert_eq!(tenant.line(), "true", "{program}");
    eventually(program, || {
        slice(node)["memory_unseen_bytes"] == 600 * MIB && node.tenants()[0]["bypassing_pids"] != json!([])
    });
    assert_eq!(node.status()["cards"][0]["memory_foreign_bytes"], 0);
    let pid = fs::read_to_string(node.path("pid")).unwrap();
    assert!(
        node.gpuslice("status")
            .succeeds()
            .contains(&format!("job uses a card without its limits, in process {}", pid.trim()))
    );
}

#[test]
fn a_program_that_passes_the_shim_by_is_charged_and_shown() {
    let node = Node::with("t4");
    let holder = node.compile_client("holder").display().to_string();
    assert_charged_and_shown(&node, &format!("{holder} past 500"));
    assert_charged_and_shown(&node, &format!("{holder} past 500 headless"));
    let starter = node.compile_client("starter").display().to_string();
    assert_charged_and_shown(&node, &format!("{starter} kernel {GPUSLICE} probe hold 500"));
}

#[test]
#[ignore = "needs a static libc"]
fn a_static_program_is_charged_and_shown() {
    let node = Node::with("t4");
    let program = node.compile("cc", "tests/e2e/programs/static_holder.c", &["-std=gnu17", "-static", "-w"]);
    assert_charged_and_shown(&node, program.to_str().unwrap());
}

#[test]
fn memory_taken_on_another_card_is_shown_and_not_booked_again() {
    let node = Node::with("t4,h100");
    let mut tenant = node
        .run("--memory 20Gi")
        .arg(node.compile_client("starter"))
        .args(["kernel", GPUSLICE, "probe", "hold", "5000"])
        .background();
    assert_eq!(tenant.line(), "true");
    eventually("it is shown", || {
        node.gpuslice("status").succeeds().contains("holds 5100 MiB on cards where it has no slice")
    });
    assert_eq!(node.status()["cards"][0]["memory_foreign_bytes"], 5100 * MIB);
}

#[test]
fn what_only_the_audit_saw_is_denied_to_the_rest_of_the_tenant_until_it_goes() {
    let node = Node::with("t4");
    let tenant = node.open_tenant("--memory 1Gi");
    let mut honest = tenant.own("probe puppet");
    let mut half = tenant.command(node.compile_client("holder")).args(["half", "800"]).background();
    half.line();
    eventually("it is charged", || honest.ask("look").1 < 64);
    assert!(!honest.ask("take plain").0);
    assert_eq!(node.tenants()[0]["bypassing_pids"], json!([]));
    drop(half);
    assert!(honest.ask("take plain").0);
}

#[test]
fn a_process_is_ended_and_told_why_once_its_excess_is_another_tenants_memory() {
    let mut node = Node::with("t4 --on-violation report");
    let _neighbour = node.idler("--memory 8Gi");
    let tenant = node.open_tenant("--memory 1Gi --name greedy");
    let (mut honest, holder) = (tenant.own("probe hold 100"), node.compile_client("holder"));
    assert_eq!(honest.line(), "true");
    let errors = fs::File::create(node.path("errors")).unwrap();
    let mut harmful = tenant.command(&holder).args(["past", "8000"]).stderr(errors).background();
    assert_eq!(harmful.line(), "true");
    eventually("it is reported", || node.gpuslice("status").succeeds().contains("is over its quota"));
    assert!(harmful.is_running());
    node.start("--simulate t4");
    assert_eq!(harmful.ended().signal(), Some(9));
    let told = fs::read_to_string(node.path("errors")).unwrap();
    assert!(told.contains("over a quota of 1 GiB, and others have booked that memory"), "{told}");
    assert_eq!(node.tenants()[1]["ended_pids"], json!([harmful.child.id()]));
    assert!(honest.is_running());
}

#[test]
fn a_violation_that_harms_nobody_is_only_reported_unless_the_daemon_is_set_to_end_it() {
    let mut node = Node::with("t4");
    let holder = node.compile_client("holder");
    let mut honest = node.holder("--memory 1Gi", 900);
    let mut over = node.run("--memory 1Gi").arg(&holder).args(["half", "2000"]).background();
    let mut past = node.run("--memory 1Gi").arg(&holder).args(["past", "100"]).background();
    assert_eq!([over.line(), past.line()], ["true"; 2]);
    eventually("it is reported", || node.gpuslice("status").succeeds().contains("is over its quota"));
    assert!(over.child.try_wait().unwrap().is_none() && past.child.try_wait().unwrap().is_none());
    node.start("--simulate t4 --on-violation end");
    for offender in [&mut over, &mut past] {
        eventually("it is ended", || {
            offender.child.try_wait().unwrap().is_some_and(|status| status.signal() == Some(9))
        });
    }
    assert!(honest.child.try_wait().unwrap().is_none());
}

#[test]
fn a_busy_honest_tenant_is_never_corrected() {
    let node = Node::with("t4");
    let tenant = node.open_tenant("--memory 2Gi");
    let mut churners = [tenant.own("probe puppet"), tenant.own("probe puppet")];
    churners.iter_mut().for_each(|churner| churner.tell("churn"));
    for _ in 0..30 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        assert_eq!(slice(&node)["memory_unseen_bytes"], 0);
    }
}

#[test]
fn without_figures_from_nvml_every_route_still_holds_and_status_says_so() {
    let blind = [
        (Quirks { no_process_memory: true, instant_contexts: true, ..Quirks::default() }, "no memory figure"),
        (Quirks { pid_offset: 1 << 23, instant_contexts: true, ..Quirks::default() }, "cannot match"),
    ];
    for (quirks, reason) in blind {
        let mut node = Node::empty();
        node.start("--simulate h100 --on-violation end");
        let board = node.board();
        board.set_quirks(quirks);
        for route in gpuslice_selftest::ROUTES {
            eventually("the card is empty", || board.card(0, |card| card.used()) == 0);
            node.own("--memory 2Gi", &format!("probe check quota_holds_for_{}", route.name)).succeeds();
        }
        let _tenant = node.holder("--memory 2Gi", 100);
        eventually(reason, || slice(&node)["unchecked"].as_str().is_some_and(|text| text.contains(reason)));
        assert!(node.gpuslice("status").succeeds().contains("is not audited"));
    }
}

#[test]
fn a_ruined_usage_file_harms_neither_the_daemon_nor_a_neighbour() {
    let ruins: [fn(&Path, &Path); 7] = [
        |usage, _| fs::write(usage, "").unwrap(),
        |usage, _| fs::File::options().write(true).open(usage).unwrap().set_len(1 << 40).unwrap(),
        |usage, _| fs::write(usage, vec![0xff; 1 << 20]).unwrap(),
        |usage, _| {
            fs::write(
                usage,
                (0..1u32 << 20).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect::<Vec<_>>(),
            )
            .unwrap()
        },
        |usage, _| fs::remove_file(usage).unwrap(),
        |usage, other| {
            fs::remove_file(usage).and_then(|()| std::os::unix::fs::symlink(other, usage)).unwrap()
        },
        |usage, _| {
            fs::remove_file(usage)
                .map(|()| nix::unistd::mkfifo(usage, nix::sys::stat::Mode::S_IRWXU).unwrap())
                .unwrap()
        },
    ];
    let mut node = Node::with("t4");
    let neighbour = node.open_tenant("--memory 1Gi --core 30 --name neighbour");
    let mut witness = neighbour.own("probe puppet");
    let (_, free) = witness.ask("look");
    let vandals = ruins.map(|ruin| {
        let vandal = node.open_tenant("--memory 1Gi --core 10");
        ruin(&vandal.folder().join("usage"), &neighbour.folder().join("usage"));
        vandal
    });
    for _restart in 0..2 {
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(
            [witness.ask("launch"), witness.ask("take plain"), witness.ask("undo 0")],
            [(true, free), (true, free - 128), (true, free)]
        );
        let status = node.status();
        assert_eq!(
            (&status["cards"][0]["slices"], &status["cards"][0]["memory_foreign_bytes"]),
            (&json!(1 + vandals.len()), &json!(0))
        );
        assert!(node.daemon.as_mut().unwrap().child.try_wait().unwrap().is_none());
        node.start("--simulate t4");
    }
}

#[test]
fn the_memory_of_processes_that_die_one_after_another_is_not_charged_to_those_who_stay() {
    let node = Node::with("t4");
    node.board().set_quirks(Quirks { instant_contexts: true, ..Quirks::default() });
    let tenant = node.open_tenant("--memory 12Gi");
    let mut holders = Vec::from_iter((0..80).map(|_| tenant.own("probe hold 1")));
    assert!(holders.iter_mut().all(|holder| holder.line() == "true"));
    // The audit must have met them while they lived.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    // A dead process's memory lingers for 60 ms, so each look at the card finds some.
    for holder in &holders {
        holder.end_unreaped(nix::sys::signal::Signal::SIGKILL);
        assert_eq!(slice(&node)["memory_unseen_bytes"], 0);
        std::thread::sleep(std::time::Duration::from_millis(15));
    }
}
