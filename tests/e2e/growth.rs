//! Slices with a `--memory-limit`.

use crate::support::*;
use std::io::Read;
use std::process::{Command, Stdio};

const ROUTES: &str =
    "plain odd_sizes pitched managed stream_ordered stream_ordered_small pool_that_keeps vmm array
    graph_node graph_capture module_globals contexts";

struct Grower(Background);

impl Grower {
    fn start(node: &Node, options: &str) -> Self {
        Self::behind(node.run(options), node)
    }

    fn behind(mut run: Command, node: &Node) -> Self {
        let program = Some(node.path("grower-cc")).filter(|built| built.exists());
        let program = program.unwrap_or_else(|| node.compile_client("grower"));
        let mut grower = Self(run.arg(program).stderr(Stdio::piped()).background());
        grower.ask("look");
        grower
    }

    /// Whether it succeeded, and the MiB that the card then seems to have.
    fn ask(&mut self, command: &str) -> (bool, u64) {
        self.0.tell(command);
        let answer = self.0.json();
        (answer[0] == 0, answer[1].as_u64().unwrap())
    }

    fn last_words(mut self) -> String {
        self.0.child.kill().unwrap();
        let mut words = String::new();
        self.0.child.stderr.take().unwrap().read_to_string(&mut words).unwrap();
        words
    }
}

fn booked_mib(node: &Node) -> u64 {
    node.status()["cards"][0]["memory_booked_bytes"].as_u64().unwrap() / MIB
}

#[test]
fn a_slice_grows_to_its_limit_shows_what_it_has_booked_and_shrinks_again() {
    let node = Node::with("t4");
    let mut job = Grower::start(&node, "--memory 1Gi --memory-limit 8Gi");
    assert_eq!(job.ask("500"), (true, 1024));
    // The context has 106 MiB.
    assert_eq!((job.ask("4000"), booked_mib(&node)), ((true, 4608), 4608));
    assert_eq!([job.ask("3588"), job.ask("3586")], [(false, 4608), (true, 8192)]);
    job.ask("free");
    eventually("it has shrunk", || booked_mib(&node) == 1024);
    assert_eq!(job.ask("2000"), (true, 2176));
    let said = job.last_words();
    assert!(
        said.contains(
            "it may grow to 8 GiB; for more, start the job with `gpuslice run --memory-limit 9Gi -- COMMAND`"
        ),
        "{said}"
    );
    let history = node.gpuslice("usage --by tenant").succeeds();
    assert!(history.contains("8 GiB"), "{history}");
    assert!(node.run("--memory 4Gi --memory-limit 2Gi").arg("true").refuses().contains("below the 4 GiB"));
}

#[test]
fn every_way_to_take_memory_makes_it_grow() {
    let node = Node::with("h100");
    for route in ROUTES.split_whitespace() {
        let mut puppet =
            node.own("--memory 600Mi --memory-limit 2Gi", "probe puppet").stderr(Stdio::null()).background();
        while puppet.ask(&format!("take {route}")).0 {}
        let tenant = node.tenants().pop().unwrap();
        let peak = tenant["slices"][0]["memory_peak_bytes"].as_u64().unwrap() / MIB;
        assert!(peak > 1500, "{route}: {peak}");
    }
}

#[test]
fn growth_leaves_bookings_alone_and_passes_no_waiting_job() {
    let node = Node::with("t4");
    let neighbour = node.idler("--memory 8Gi");
    let mut job = Grower::start(&node, "--memory 1Gi --memory-limit 100%");
    let room = node.status()["cards"][0]["memory_bookable_bytes"].as_u64().unwrap() / MIB - 8192;
    assert_eq!(job.ask(&(room - 104).to_string()), (false, 1024));
    assert_eq!(job.ask(&(room - 106).to_string()), (true, room));
    assert!(job.last_words().contains("it cannot grow, as card 0 has no room"));

    let mut job = Grower::start(&node, "--memory 1Gi --memory-limit 100%");
    let mut waiter = node.run("--wait --memory 12Gi").args(["echo", "in"]).stderr(Stdio::null()).background();
    eventually("it waits", || node.status()["waiting"][0].is_object());
    assert_eq!(job.ask("4000"), (false, 1024));
    drop(neighbour);
    assert_eq!((waiter.line(), waiter.ended().success()), ("in".into(), true));
    assert!(job.ask("4000").0);
    assert!(job.last_words().contains("waits for that room"));
}

#[test]
#[ignore = "needs root, to act as other users"]
fn growth_keeps_to_its_users_limit_and_to_what_root_has_set() {
    let node = Node::configured("simulate = 't4'\n[everyone]\nmax_memory = '4Gi'");
    node.open_up();
    let mut job =
        Grower::behind(node.as_user(61_030, "run --name job --memory 1Gi --memory-limit 8Gi --"), &node);
    assert_eq!([job.ask("4000").0, job.ask("2000").0], [false, true]);
    node.gpuslice("resize job --memory 3Gi").succeeds();
    assert_eq!(job.ask("1500"), (false, 3072));
    assert!(job.last_words().contains("as user 61030 may hold 4 GiB"));
}

#[test]
fn without_a_daemon_a_slice_keeps_what_it_has_and_grows_under_the_next() {
    let mut node = Node::with("t4");
    let mut job = Grower::start(&node, "--memory 1Gi --memory-limit 8Gi");
    assert_eq!(job.ask("3000"), (true, 3200));
    node.daemon = None;
    assert_eq!([job.ask("64"), job.ask("1000")], [(true, 3200), (false, 3200)]);
    node.start("--simulate t4");
    assert_eq!((booked_mib(&node), job.ask("1000")), (3200, (true, 4224)));
    node.daemon = None;
    job.0.tell("1000");
    node.start("--simulate t4");
    assert_eq!(job.0.json()[0], 0, "it has not waited out a restart");
    assert!(job.last_words().contains("the daemon does not answer"));
}

#[test]
fn a_suspendable_slice_grows_into_room_that_an_idle_one_makes() {
    let node = Node::overbooked("t4", 50);
    let mut idle = node.notebook("idle", 10);
    let mut job = Grower::start(&node, "--suspendable --name job --memory 1Gi --memory-limit 12Gi");
    assert!(job.ask("10000").0);
    node.await_state("idle", "suspended");
    assert!(idle.ask("work").0);
    node.await_state("job", "suspended");
    assert_eq!(job.ask("1000"), (true, 11_136));
}

#[test]
fn twenty_that_race_while_daemons_are_killed_never_overbook_the_card() {
    let mut node = Node::with("t4");
    let mut jobs =
        Vec::from_iter((0..20).map(|_| Grower::start(&node, "--memory 400Mi --memory-limit 100%")));
    jobs.iter_mut().for_each(|job| job.0.tell("race 12"));
    let offered = node.status()["cards"][0]["memory_bookable_bytes"].as_u64().unwrap();
    for _kill in 0..5 {
        let began = std::time::Instant::now();
        while began.elapsed().as_secs() < 2 {
            let quotas = Vec::from_iter(
                node.tenants()
                    .iter()
                    .map(|tenant| tenant["slices"][0]["memory_quota_bytes"].as_u64().unwrap()),
            );
            assert!(quotas.len() == 20 && quotas.iter().all(|quota| *quota >= 400 * MIB), "{quotas:?}");
            assert!(quotas.iter().sum::<u64>() <= offered, "{quotas:?}");
        }
        node.start("--simulate t4");
    }
    let grown: u64 = jobs.iter_mut().map(|job| job.0.json()[2].as_u64().unwrap()).sum();
    assert!(grown >= 5, "{grown}");
    eventually("all have shrunk", || booked_mib(&node) == 20 * 400);
    assert!(jobs.into_iter().all(|job| !job.last_words().contains("but the card only")));
}

#[test]
fn wishes_that_are_refused_or_unanswered_cost_other_threads_nothing() {
    let mut node = Node::with("t4,t4");
    let _neighbour = node.idler("--card 1 --memory 13Gi");
    let mut job = Grower::start(&node, "--card 0,1 --memory 1Gi --memory-limit 100%");
    job.ask("nag 5000");
    assert!((0..40).all(|_| job.ask("200").0));

    let mut job = Grower::start(&node, "--card 1 --memory 400Mi --memory-limit 100%");
    node.daemon = None;
    job.ask("nag 5000");
    assert!((0..100).all(|_| job.ask("2").0));
}

#[test]
fn a_waiting_job_that_loses_nothing_stops_no_growth() {
    let node = Node::with("t4");
    let _neighbour = node.idler("--memory 9Gi --core 60");
    let mut job = Grower::start(&node, "--memory 1Gi --memory-limit 100%");
    let wait =
        |options: &str| node.run(&format!("--wait {options}")).arg("true").stderr(Stdio::null()).background();
    let _waiters = [wait("--memory 1Gi --core 50"), wait("--memory 8Gi")];
    eventually("they wait", || node.status()["waiting"][1].is_object());
    assert!(job.ask("2000").0);
}

#[test]
fn the_summary_has_the_peak_of_a_slice_that_has_shrunk_again() {
    let node = Node::with("t4");
    let script = format!("echo 5000 | {}; sleep 4", node.compile_client("grower").display());
    let said = text(
        &node.run("--summary --memory 1Gi --memory-limit 10Gi").args(["sh", "-c", &script]).finish().stderr,
    );
    assert!(said.contains("peak memory 5112 MiB of 10 GiB") && said.contains("--memory 5632Mi"), "{said}");
}
