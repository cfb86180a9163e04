//! The limits on time, idleness, cards and `create` that an administrator imposes.

use crate::support::*;
use std::process::Stdio;

const USER: u32 = 61_040;

fn with_users(settings: &str) -> Node {
    let node = Node::configured(settings);
    node.open_up();
    node
}

fn cards_of(node: &Node, name: &str) -> Vec<u64> {
    let tenant = node.tenants().into_iter().find(|tenant| tenant["name"] == name).unwrap_or_default();
    tenant["slices"].as_array().into_iter().flatten().map(|slice| slice["card"].as_u64().unwrap()).collect()
}

#[test]
#[ignore = "needs root, to act as other users"]
fn jobs_and_lasting_slices_have_their_users_time_and_root_has_none() {
    let node = with_users(
        "simulate = 't4'\n[everyone]\ndefault_time = '1s'\nmax_time = '2h'\nmax_memory = '8Gi'\n\
         [user.61041]\nmax_time = 'none'\nmay_create = false",
    );
    let said = text(&node.as_user(USER, "run -- sleep 100").finish().stderr);
    assert!(said.contains("it will be ended after 1s") && said.contains("its time limit of 1s"), "{said}");
    assert!(node.as_user(USER, "run --time 3h -- true").refuses().contains("for 2h at most"));
    assert!(node.as_user(USER, "create mine --until 3h").refuses().contains("for 2h at most"));
    node.as_user(USER, "create mine").succeeds();
    eventually("it is deleted", || node.tenants().is_empty());
    node.as_user(61_041, "run --time 30d -- true").succeeds();
    assert!(node.as_user(61_041, "create mine").refuses().contains("may not make slices that last"));
    node.run("--memory 100%").args(["sleep", "2"]).succeeds();
    node.gpuslice("create theirs --user 61041").succeeds();
    assert!(node.tenants()[0]["expires_in_seconds"].is_null());
}

#[test]
#[ignore = "needs root, to act as other users"]
fn an_idle_job_is_warned_and_ended_or_suspended_and_a_busy_one_is_not() {
    let node = with_users(
        "simulate = 't4'\n[everyone]\nend_idle_after = '6s'\n[user.61041]\nend_idle_after = 'none'\nsuspend_idle_after = '2s'",
    );
    let own = node.path("gpuslice").display().to_string();
    let job = |uid, options: &str, words: &str| node.as_user(uid, &format!("run {options} -- {own} {words}"));
    let mut notebook = job(61_041, "--name notebook --suspendable=false", "worker notebook 100").background();
    notebook.line();
    let mut busy = job(USER, "--name busy", "worker load mid").background();
    busy.line();
    let said = text(&node.as_user(USER, "run -- sleep 100").finish().stderr);
    let [warning, end] = Vec::from_iter(said.lines())[..] else { panic!("{said}") };
    assert!(
        warning.contains("will be ended in 3s") && end.contains("is ended: it has left the GPU idle"),
        "{said}"
    );
    node.await_state("notebook", "suspended");
    assert!(busy.is_running() && notebook.is_running());
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_user_keeps_to_their_cards_and_to_so_many() {
    let node =
        with_users("simulate = 't4,t4,t4,t4'\nspare_cards = 0\n[everyone]\ncards = '1-3'\nmax_cards = 2");
    let jobs = ["a", "b", "c", "d"].map(|name| {
        let mut job = node.as_user(USER, &format!("run --memory 7Gi --name {name} -- cat")).background();
        job.tell("in");
        job.line();
        job
    });
    assert_eq!(["a", "b", "c", "d"].map(|name| cards_of(&node, name)[0]), [1, 2, 1, 2]);
    let refusal = |options: &str| node.as_user(USER, &format!("run {options} -- true")).refuses();
    assert!(refusal("--memory 7Gi").contains("may be on 2 card(s) at once, and is on 2"));
    assert!(refusal("--card 0").contains("may use only card(s) 1,2,3"));
    assert!(refusal("--wait --cards 3").contains("ask for fewer"));
    let own = node.as_user(USER, "me").succeeds();
    let words = Vec::from_iter(own.split_whitespace()).join(" ");
    assert!(words.contains("Cards at once 2 2 Which cards 1,2,3") && words.contains("c 1 0%"), "{own}");
    node.run("--card 0").arg("true").succeeds();
    drop(jobs);
}

#[test]
#[ignore = "needs root, to act as other users"]
fn a_weight_puts_a_user_ahead_of_one_who_has_booked_as_much() {
    let node = with_users("simulate = 't4'\n[user.61041]\nweight = 100");
    let job = |uid, options: &str| {
        node.as_user(uid, &format!("run --wait {options} -- cat")).stderr(Stdio::null()).background()
    };
    let _running = [job(61_041, "--memory 7Gi"), job(USER, "--memory 6Gi")];
    eventually("they run", || node.tenants().len() == 2);
    let _earlier = job(USER, "--memory 7Gi --name plain");
    eventually("it waits", || node.status()["waiting"][0].is_object());
    let _later = job(61_041, "--memory 7Gi --name weighty");
    eventually("it is first", || node.status()["waiting"][0]["name"] == "weighty");
    assert!(node.as_user(USER, "me").succeeds().contains("2 of 2"));
    for words in ["promote plain", "drain 0", "undrain all"] {
        assert!(node.as_user(USER, words).refuses().contains("only the daemon's user or root"));
    }
}

#[test]
fn a_new_longest_time_holds_jobs_that_wait_already() {
    let settings = |rules: &str| format!("simulate = 't4'\n[user.{}]\n{rules}", nix::unistd::geteuid());
    let node = Node::configured(&settings(""));
    let _holder = node.idler("--memory 100% --name holder");
    let mut job = node.run("--wait --time 1h").arg("true").stderr(Stdio::null()).background();
    eventually("it waits", || node.status()["waiting"][0].is_object());
    std::fs::write(node.path("config.toml"), settings("max_time = '5m'")).unwrap();
    node.daemon.as_ref().unwrap().signal(nix::sys::signal::Signal::SIGHUP);
    assert_eq!(job.ended().code(), Some(125));
}

#[test]
#[ignore = "needs root, to act as other users"]
fn the_time_of_a_lasting_slice_starts_after_its_wait() {
    let node = with_users("simulate = 't4'\n[everyone]\nmax_time = '1h'");
    let holder = node.idler("--memory 100%");
    let mut create = node.as_user(USER, "create --wait mine").stderr(Stdio::null()).background();
    eventually("it has waited", || node.status()["waiting"][0]["waited_seconds"].as_u64() >= Some(5));
    drop(holder);
    create.line();
    assert!(node.tenants()[0]["expires_in_seconds"].as_u64() > Some(3596));
}
