//! Running the machine: draining, the queue's head, reservations, detached jobs and spare cards.

use crate::support::*;
use std::process::{Command, Stdio};

fn waiting(node: &Node) -> Vec<String> {
    node.status()["waiting"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| job["name"].as_str().unwrap().into())
        .collect()
}

fn queued(node: &Node, name: &str, memory: &str) -> Background {
    let mut job = node.run(&format!("--wait --name {name} --memory {memory}"));
    let job = job.args(["sh", "-c", "echo in; exec cat"]).stderr(Stdio::null()).background();
    eventually("it waits", || waiting(node).contains(&name.into()));
    job
}

#[test]
fn a_drained_card_keeps_its_jobs_and_takes_no_new_one_until_that_is_undone() {
    let mut node = Node::configured("simulate = 't4,t4'");
    let mut old = node.idler("--card 0 --name old");
    let said = text(&node.gpuslice("drain 0 --reason").arg("a new\x1b fan").finish().stderr);
    assert!(said.contains("still there: old of user"), "{said}");
    node.start_configured();
    assert!(node.run("--card 0").arg("true").refuses().contains("card 0 is drained: a new? fan"));
    assert!(node.gpuslice("status").succeeds().contains("card 0 is drained, and takes no new jobs"));
    assert_eq!(node.run("--memory 100%").args(["echo", "in"]).succeeds(), "in");
    assert!(old.is_running() && node.gpuslice("drain 7").refuses().contains("no card \"7\""));
    node.gpuslice("drain all --stop").succeeds();
    assert!(!old.ended().success());
    let mut job = queued(&node, "new", "1Gi");
    assert_eq!(node.status()["waiting"][0]["reason"], "its cards are drained");
    node.gpuslice("undrain 0-1").succeeds();
    assert_eq!(job.line(), "in");
}

#[test]
fn a_promoted_job_starts_first_also_under_the_next_daemon() {
    let mut node = Node::with("t4");
    let holder = node.idler("--memory 100%");
    let [_first, mut second] = ["first", "second"].map(|name| queued(&node, name, "10Gi"));
    node.gpuslice("promote second").succeeds();
    node.start("--simulate t4");
    assert_eq!(waiting(&node), ["second", "first"]);
    drop(holder);
    assert_eq!(second.line(), "in");
    assert!(node.gpuslice("promote second").refuses().contains("no job named"));
}

#[test]
fn a_reservation_waits_for_its_room_and_ends_with_its_programs_at_its_deadline() {
    let mut node = Node::configured("simulate = 't4'");
    let holder = node.idler("--memory 100%");
    let create = |words: &str| {
        node.gpuslice(&format!("create --wait --memory 10Gi {words}")).stderr(Stdio::null()).background()
    };
    let (given_up, mut paper) = (create("other"), create("paper --until 12s"));
    eventually("both wait", || waiting(&node).len() == 2);
    drop(given_up);
    eventually("one has left", || waiting(&node) == ["paper"]);
    drop(holder);
    assert_eq!((paper.line(), paper.ended().success()), ("gpuslice.io/slice=paper".into(), true));
    node.start_configured();
    assert!(node.gpuslice("status").succeeds().contains("paper is reserved for another"));
    let said = text(&node.run("--in paper").args(["sleep", "100"]).finish().stderr);
    assert!(said.contains("its reservation is over"), "{said}");
    eventually("it is deleted", || node.tenants().is_empty());
    assert!(node.gpuslice("create late --until 2020-01-31").refuses().contains("in the past"));
}

#[test]
fn a_deadline_is_in_the_machines_time_zone() {
    let node = Node::configured("simulate = 't4'");
    for (name, zone, until) in
        [("a", "UTC", "2999-01-31"), ("b", "AAA8", "2999-01-31"), ("c", "UTC", "2999-01-31 18:00")]
    {
        node.gpuslice(&format!("create {name} --until")).arg(until).env("TZ", zone).succeeds();
    }
    let left =
        Vec::from_iter(node.tenants().iter().map(|tenant| tenant["expires_in_seconds"].as_f64().unwrap()));
    assert_eq!([1, 2].map(|other| ((left[other] - left[0]) / 3600.0).round()), [8.0, -6.0]);
}

#[test]
fn a_detached_job_outlasts_its_terminal_and_leaves_its_output_and_its_code() {
    let node = Node::with("t4");
    let holder = node.idler("--memory 100%");
    let at_home = |mut command: Command| {
        command.env("HOME", node.home.path()).current_dir(node.home.path());
        command
    };
    let gpuslice = |words: &str| at_home(node.gpuslice(words));
    let script =
        format!("{GPUSLICE} run --detach --name job -- sh -c 'echo out; echo err >&2; exit 7'; kill -HUP 0");
    let mut terminal = at_home(Command::new("setsid"));
    let output = terminal.args(["-w", "sh", "-c", &script]).env("GPUSLICE_HOME", node.home.path()).finish();
    assert!(
        text(&output.stdout) == "job" && text(&output.stderr).contains("waiting in the queue"),
        "{output:?}"
    );
    assert!(gpuslice("run --detach --name job -- true").refuses().contains("runs already"));
    drop(holder);
    for _later in 0..2 {
        assert_eq!(gpuslice("wait job").finish().status.code(), Some(7));
    }
    gpuslice("run --detach --name job --memory 1Ti -- true").refuses();
    assert_eq!(gpuslice("wait job").finish().status.code(), Some(7));
    gpuslice("run --detach --name tidy -- sh -c").arg("kill 0").succeeds();
    assert_eq!(gpuslice("wait tidy").finish().status.code(), Some(143));
    assert_eq!(std::fs::read_to_string(node.path("job.log")).unwrap(), "out\nerr\n");

    let name = gpuslice("run --detach --log other -- sleep 100").succeeds();
    node.gpuslice(&format!("stop {name}")).succeeds();
    assert_eq!(gpuslice(&format!("wait {name}")).finish().status.code(), Some(143));
    assert!(gpuslice("me").succeeds().lines().any(|line| line.contains("143") && line.contains("other")));
    assert!(gpuslice("run --detach --name huge --memory 1Ti -- true").refuses().contains("--memory 100%"));
    assert!(!node.path("huge.log").exists() && gpuslice("wait huge").refuses().contains("no job named huge"));
}

#[test]
fn small_jobs_leave_a_card_empty_for_as_long_as_they_fit_elsewhere() {
    let node = Node::with("t4,t4,t4,t4");
    let mut jobs = Vec::from_iter((0..6).map(|_| node.idler("--memory 7Gi")));
    node.run("--memory 100%").arg("true").succeeds();
    jobs.push(node.idler("--memory 7Gi"));
}

#[test]
fn a_refusal_has_one_clause_for_equal_cards_and_advice_that_works() {
    let node = Node::with("t4,t4,t4");
    let too_large = node.run("--memory 16Gi").arg("true").refuses();
    assert_eq!(
        too_large,
        "gpuslice: 16 GiB is more than a card offers, which is 14866 MiB; for all of one, use --memory 100%"
    );
    let _full = node.idler("--card 0 --memory 14864Mi");
    let copied = node.run("").env("CUDA_VISIBLE_DEVICES", "0").arg("true").refuses();
    assert!(copied.contains("other cards have room, but the job names only \"0\""), "{copied}");
    let said = text(&node.run("").env("CUDA_VISIBLE_DEVICES", "1,2").arg("true").finish().stderr);
    assert!(said.ends_with("this job gets one of them; for all, add --cards 2"), "{said}");
    let _others = node.idler("--card 1,2 --memory 10Gi");
    let refusal = node.run("--memory 8Gi --cards 2").arg("true").refuses();
    assert!(refusal.contains("each of cards 1,2 has"), "{refusal}");
    let _rest = node.idler(&format!("--cards 2 {}", refusal.split_once("fits now is ").unwrap().1));
    assert!(!node.run("").arg("true").refuses().contains("fits now"));
}

#[test]
fn a_program_that_asks_for_a_card_that_it_lacks_is_told() {
    let node = Node::with("t4,t4");
    let script = "import ctypes as c; cuda = c.CDLL('libcuda.so.1'); cuda.cuInit(0); cuda.cuDeviceGet(c.byref(c.c_int()), 1)";
    let said = |options: &str| text(&node.run(options).args(["python3", "-c", script]).finish().stderr);
    assert!(said("").contains("asks for device 1, but has 1 card(s)") && said("--cards 2").is_empty());
}
