//! Admission, and the end of tenants.

use crate::support::*;
use nix::sys::signal::Signal;
use std::os::unix::process::CommandExt;
use std::{fs, process::Command};

#[test]
fn a_card_takes_twenty_slices_and_no_more() {
    let node = Node::with("h100");
    let mut tenants: Vec<_> = (0..20).map(|_| node.idler("--memory 1Gi --core 4")).collect();
    assert!(node.run("--memory 1Gi").arg("true").refuses().contains("all 20 slices"));
    tenants.pop();
    node.run("--memory 1Gi").arg("true").succeeds();
}

#[test]
fn racing_requests_never_overbook() {
    let node = Node::with("t4,t4");
    let start = |_| {
        node.run("--memory 4Gi --core 20")
            .args(["sh", "-c", "echo in; cat"])
            .stderr(std::process::Stdio::null())
            .background()
    };
    let mut tenants: Vec<_> = (0..16).map(start).collect();
    assert_eq!(tenants.iter_mut().map(Background::line).filter(|line| line == "in").count(), 6);
    let _more = [node.idler("--memory 1Gi --core 40"), node.idler("--memory 1Gi --core 40")];
    assert!(node.run("--memory 1Gi --core 1").arg("true").refuses().contains("0% of its time free"));
}

#[test]
fn slices_are_spread_over_the_cards_unless_the_daemon_is_told_to_pack() {
    for (options, expected) in [("", [0, 1, 2, 3]), (" --placement binpack", [0; 4])] {
        let node = Node::with(&format!("t4,t4,t4,t4{options}"));
        let _tenants = ["", "", "", "--core 100"].map(|core| node.idler(&format!("--memory 1Gi {core}")));
        assert_eq!(
            Vec::from_iter(node.tenants().iter().map(|tenant| tenant["slices"][0]["card"].clone())),
            expected
        );
    }
}

#[test]
fn a_slice_is_free_at_once_however_its_process_ends() {
    let node = Node::with("t4");
    // The next takes nearly the whole card, so the last one's memory must really be gone.
    let _not_collected = [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGABRT].map(|signal| {
        let tenant = node.holder("--memory 100%", 14_000);
        tenant.end_unreaped(signal);
        tenant
    });
    assert!(node.tenants().is_empty());
    assert_eq!(fs::read_dir(node.path("tenants")).unwrap().count(), 0);
}

#[test]
fn a_slice_stays_until_the_last_descendant_ends() {
    let node = Node::with("t4");
    let mut tenant = node.run("--memory 1Gi").args(["sh", "-c", "exec 3<&0; setsid cat <&3 &"]).background();
    let input = tenant.child.stdin.take();
    tenant.ended();
    assert_eq!(node.tenants().len(), 1);
    drop(input);
    eventually("the slice is free", || node.tenants().is_empty());
}

#[test]
fn memory_held_outside_is_not_booked_again() {
    let node = Node::with("t4");
    let mut outsider = node.gpuslice(&format!("sim exec -- {GPUSLICE} probe hold 10000")).background();
    assert_eq!(outsider.line(), "true");
    assert!(node.run("--memory 8Gi").arg("true").refuses().contains("outside gpuslice hold 10100 MiB"));
    node.holder("--memory 4Gi", 3900);
}

#[test]
fn a_tenant_gets_and_sees_only_its_own_cards() {
    let node = Node::with("t4,v100,a100");
    let cards = |tenant: &serde_json::Value| {
        tenant["slices"]
            .as_array()
            .unwrap()
            .iter()
            .map(|slice| slice["card"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    // Inside the slice, 1 means its second card.
    let mut tenant = node
        .run("--memory 20Gi --cards 2")
        .args(["env", "CUDA_VISIBLE_DEVICES=1", GPUSLICE, "probe", "hold", "100"])
        .background();
    assert_eq!(tenant.line(), "true");
    let status = &node.tenants()[0];
    assert_eq!(cards(status), [1, 2]);
    assert_eq!(
        [0, 1].map(|slice| status["slices"][slice]["memory_used_bytes"].as_u64().unwrap() / MIB),
        [0, 522]
    );

    let mut chooser = node
        .run("--memory 1Gi --name chooser")
        .env("CUDA_VISIBLE_DEVICES", "2")
        .args(["sh", "-c", "echo; cat"])
        .background();
    chooser.line();
    assert_eq!(cards(&node.tenants()[1]), [2]);
    assert!(node.run("--memory 1Gi --name chooser").arg("true").refuses().contains("runs already"));
}

#[test]
fn a_slice_too_small_for_a_context_says_so() {
    let output = Node::with("h100").own("--memory 510Mi", "probe hold 1").finish();
    let errors = text(&output.stderr);
    assert!(
        errors.contains("every CUDA context takes 524 MiB") && errors.contains("CUDA error 2"),
        "{errors}"
    );
}

#[test]
fn a_process_that_cannot_find_its_slice_gets_no_gpu() {
    let node = Node::with("t4");
    let tenant = node.open_tenant("--memory 1Gi");
    for folder in ["", "/nowhere"] {
        let output =
            tenant.command(GPUSLICE).env("GPUSLICE_TENANT", folder).args(["probe", "hold", "1"]).finish();
        let errors = text(&output.stderr);
        assert!(errors.contains("no GPU for this process") && errors.contains("cuInit gave"), "{errors}");
    }
}

#[test]
fn a_damaged_shim_is_put_back_before_the_next_tenant() {
    let node = Node::with("t4");
    let shim = fs::read_dir(node.path("lib")).unwrap().next().unwrap().unwrap().path();
    fs::remove_file(&shim).and_then(|()| fs::write(&shim, "")).unwrap();
    let is_held = || node.own("--memory 1Gi", "probe hold 2000").background().line() == "false";
    assert!(is_held());
    fs::remove_file(&shim).unwrap();
    assert!(is_held());
    fs::remove_file(&shim).and_then(|()| fs::create_dir(&shim)).unwrap();
    assert!(node.run("--memory 1Gi").arg("true").refuses().contains("Is a directory"));
}

#[test]
fn a_restarted_daemon_takes_over_the_books() {
    let mut node = Node::with("t4");
    let (_kept, ended) =
        (node.holder("--memory 10Gi --core 60 --name kept", 1000), node.idler("--memory 1Gi"));
    let before = node.tenants().remove(0);
    node.daemon = None;
    drop(ended);
    assert!(text(&node.gpuslice("daemon --simulate v100").finish().stderr).contains("kept still runs"));
    node.start("--simulate t4");
    let [after] = &node.tenants()[..] else { panic!("{:?}", node.tenants()) };
    assert_eq!(
        (&after["name"], &after["slices"][0]["memory_used_bytes"]),
        (&before["name"], &before["slices"][0]["memory_used_bytes"])
    );
    node.run("--memory 10Gi").arg("true").refuses();
}

#[test]
fn stop_ends_every_process_of_a_tenant_and_no_other() {
    let node = Node::with("t4");
    let _neighbour = node.idler("--memory 1Gi --name neighbour");
    let mut tenant = node
        .run("--memory 1Gi --name job")
        .args(["sh", "-c", "setsid sleep 100 & echo in; wait"])
        .background();
    tenant.line();
    node.gpuslice("stop job").succeeds();
    assert_eq!(tenant.line(), "", "both ends of its stdout are closed");
    assert_eq!(node.tenants().iter().map(|tenant| tenant["name"].clone()).collect::<Vec<_>>(), ["neighbour"]);
}

#[test]
#[ignore = "needs root, to act as other users"]
fn only_the_owner_or_root_may_change_a_tenant() {
    let node = Node::with("t4");
    let binary = node.open_up();
    let as_user = |uid: u32, words: &str| {
        let mut command = Command::new(&binary);
        command
            .env("GPUSLICE_HOME", node.home.path())
            .uid(uid)
            .gid(uid)
            .current_dir("/")
            .args(words.split(' '));
        command
    };
    for stopper in [61_001, 0] {
        let mut tenant =
            as_user(61_001, &format!("run --memory 1Gi --name job -- {} probe hold 2000", binary.display()))
                .background();
        assert_eq!(tenant.line(), "false", "the quota holds for another user too");
        assert!(as_user(61_002, "stop job").refuses().contains("belongs to user 61001"));
        assert!(as_user(61_002, "resize job --core 5").refuses().contains("belongs to user 61001"));
        assert!(as_user(61_001, "policy native").refuses().contains("only the daemon's user or root"));
        assert!(
            as_user(61_001, "run --memory 1Gi --without-shim true")
                .refuses()
                .contains("only the daemon's user or root")
        );
        as_user(stopper, "resize job --core 5").succeeds();
        assert_eq!(node.tenants().len(), 1);
        as_user(stopper, "stop job").succeeds();
        assert!(node.tenants().is_empty());
    }
}
