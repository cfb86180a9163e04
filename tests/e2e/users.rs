//! The settings file, and what it allows each user.

use crate::support::*;
use nix::sys::signal::Signal;
use std::{os::unix::process::CommandExt, process::Stdio};

/// For the test's own user, who may be root.
fn own_limits(rules: &str) -> String {
    format!("simulate = 'h100'\n[user.{}]\n{rules}", nix::unistd::geteuid())
}

fn default_mib(node: &Node) -> u64 {
    let _tenant = node.idler("");
    node.tenants()[0]["slices"][0]["memory_quota_bytes"].as_u64().unwrap() / MIB
}

#[test]
fn settings_are_read_again_and_the_last_good_ones_outlast_a_mistake() {
    let mut node = Node::configured("simulate = 't4'\n[everyone]\ndefault_memory = '2Gi'");
    assert_eq!(default_mib(&node), 2048);
    let reload = |text: &str| {
        std::fs::write(node.path("config.toml"), text).unwrap();
        node.daemon.as_ref().unwrap().signal(Signal::SIGHUP);
    };
    reload("simulate = 't4'\npolicy = 'elastic'\n[everyone]\ndefault_memory = '3Gi'");
    eventually("it is read", || node.status()["cards"][0]["policy"] == "elastic");
    reload("simulate = 't4'\n[everyone]\ndefault_memory = 'much'");
    for _restart in 0..2 {
        eventually("the line is named", || node.gpuslice("status").succeeds().contains("line 3"));
        assert_eq!(default_mib(&node), 3072);
        node.start_configured();
    }
}

#[test]
#[ignore = "needs root, to act as other users"]
fn users_keep_to_their_limits_and_to_what_root_has_set() {
    let node = Node::configured(
        "simulate = 'h100'\n[everyone]\nmax_memory = '10Gi'\n[user.61011]\nhigh_priority = true\nmax_slices = 1",
    );
    node.open_up();
    let _job = node.as_user(61_010, "run --memory 8Gi --core 50 --name job -- cat").background();
    eventually("it runs", || node.tenants().len() == 1);
    let refusal = |words: &str| node.as_user(61_010, words).refuses();
    assert!(
        refusal("run --memory 4Gi -- true").contains("10 GiB")
            && refusal("resize job --memory 11Gi").contains("10 GiB")
    );
    assert!(refusal("run --wait --memory 11Gi -- true").contains("ask for less"));
    assert!(refusal("run --memory 1Gi --priority high -- true").contains("high"));
    assert!(refusal("stop --user 0").contains("another user's"));
    node.as_user(61_011, "run --memory 10Gi --priority high -- true").succeeds();
    assert!(text(&node.as_user(61_011, "run --time 1s -- sleep 100").finish().stderr).contains("time limit"));
    node.gpuslice("resize job --core 20").succeeds();
    refusal("resize job --core 50");
    node.as_user(61_010, "resize job --core 10").succeeds();
}

#[test]
#[ignore = "needs root, to act as other users"]
fn the_user_who_has_booked_least_goes_first() {
    let node = Node::with("t4");
    node.open_up();
    let mut jobs = Vec::new();
    for (uid, name) in [(61_012, "running"), (61_012, "earlier"), (61_013, "later")] {
        jobs.push(
            node.as_user(uid, &format!("run --wait --memory 10Gi --name {name} -- cat"))
                .stderr(Stdio::null())
                .background(),
        );
        eventually("it is known", || node.gpuslice("status").succeeds().contains(name));
    }
    jobs.remove(0);
    eventually("the newcomer runs", || node.tenants().iter().any(|tenant| tenant["name"] == "later"));
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_slice_that_was_made_for_a_user_can_be_entered_by_them_alone() {
    let mut node = Node::empty();
    node.start(&format!("--simulate t4 --cdi-folder {}", node.path("cdi").display()));
    let binary = node.open_up();
    node.gpuslice("create chat --memory 2Gi --user 61014").succeeds();
    let hold =
        |uid, mib: u32| node.as_user(uid, &format!("run --in chat -- {} probe hold {mib}", binary.display()));
    assert_eq!([1500, 2500].map(|mib| hold(61_014, mib).succeeds()), ["true", "false"]);
    hold(61_015, 1).refuses();
    let mut service = hold(61_014, 1).background();
    assert_eq!(service.line(), "true");
    assert!(node.gpuslice("delete chat").refuses().contains("gpuslice stop chat"));
    node.gpuslice("stop --user 61014").succeeds();
    assert!(!service.ended().success() && node.tenants().len() == 1);
}

#[test]
#[ignore = "needs root, to act as other users"]
fn only_its_owner_can_read_where_a_lasting_slice_is_and_they_cannot_change_that() {
    let mut node = Node::empty();
    node.start(&format!("--simulate t4 --cdi-folder {}", node.path("cdi").display()));
    node.open_up();
    node.gpuslice("create chat --memory 2Gi --user 61016").succeeds();
    let may = |uid: u32, access: &str| {
        let mut test = std::process::Command::new("test");
        test.uid(uid).gid(uid).arg(access).arg(node.path("cdi/gpuslice-chat.json")).finish().status.success()
    };
    assert_eq!([may(61_016, "-r"), may(61_016, "-w"), may(61_017, "-r")], [true, false, false]);
}

#[test]
fn a_job_that_names_no_size_gets_one_within_its_users_limits() {
    let node = Node::configured(&own_limits("max_memory = '16Gi'\nmax_core = 10"));
    let _job = node.idler("");
    let slice = &node.tenants()[0]["slices"][0];
    assert_eq!([&slice["memory_quota_bytes"], &slice["core_percent"]], [16_384 * MIB, 10]);
}

#[test]
fn no_job_waits_for_what_it_can_never_get() {
    let node = Node::configured(&own_limits("max_memory = '40Gi'"));
    assert!(
        node.own("--memory 30Gi --name outer", "run --wait --memory 30Gi -- true")
            .refuses()
            .contains("started from tenant outer")
    );
    let _holder = node.idler("--memory 20Gi");
    let mut waiting = node.run("--wait --memory 30Gi").arg("true").stderr(Stdio::null()).background();
    eventually("it waits", || node.status()["waiting"][0].is_object());
    std::fs::write(node.path("config.toml"), own_limits("max_memory = '25Gi'")).unwrap();
    node.daemon.as_ref().unwrap().signal(Signal::SIGHUP);
    assert_eq!(waiting.ended().code(), Some(125));
}

#[test]
fn near_misses_get_a_suggestion_and_a_card_can_be_picked() {
    let node = Node::with("t4,t4,t4");
    for (words, meant) in [
        ("run --mem 1Gi -- true", "--memory"),
        ("run --gpus 1 -- true", "--cards"),
        ("ps", "status"),
        ("kill job", "stop"),
    ] {
        assert!(node.gpuslice(words).refuses().contains(meant), "{words}");
    }
    assert!(text(&node.run("--priority low").arg("true").finish().stderr).contains("normal priority"));
    let _tenant = node.idler("--card 2");
    assert_eq!(node.tenants()[0]["slices"][0]["card"], 2);
}
