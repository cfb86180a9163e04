//! The command line, and bad input.

use crate::support::*;
use nix::sys::signal::Signal;
use std::os::unix::process::ExitStatusExt;

#[test]
fn memory_is_taken_as_people_type_it() {
    let node = Node::with("h100");
    let quarter = node.status()["cards"][0]["memory_bookable_bytes"].as_u64().unwrap() / 4 / MIB;
    for (typed, mib) in [
        ("4Gi", 4096),
        ("4GiB", 4096),
        ("4G", 4096),
        ("4g", 4096),
        ("4096Mi", 4096),
        ("1.5Gi", 1536),
        ("25%", quarter),
    ] {
        let _tenant = node.idler(&format!("--memory {typed}"));
        assert_eq!(node.tenants()[0]["slices"][0]["memory_quota_bytes"], mib * MIB, "{typed}");
    }
}

#[test]
fn bad_input_gets_one_line_and_books_nothing() {
    let node = Node::with("t4");
    for (words, cause, way_out) in [
        ("run --memory 4096 -- true", "no unit", "4Gi"),
        ("run --memory -4Gi -- true", "--memory", "such as"),
        ("run --memory 1Gi --core 0 -- true", "--core \"0\"", "1 to 100"),
        ("run --memory 1Gi --core 101 -- true", "--core \"101\"", "1 to 100"),
        ("run --memory 16Gi -- true", "14866 MiB", "--memory 100%"),
        ("run --memory 1Gi --cards 2 -- true", "2 cards", "ask for fewer"),
        ("run --memory 1Gi --priority top -- true", "--priority", "high"),
        ("run --memory 1Gi --name a/b -- true", "--name", "letters"),
        ("run --memory 1Gi", "no command", "after `--`"),
        ("run --memory 1Gi --", "no command", "after `--`"),
        ("run --memory 1Gi -- no-such-program", "no-such-program", "PATH"),
        ("run --memory 32Mi -- true", "context", "1Gi or more"),
        ("run --wait 5m -- true", "--wait=5m", "`=`"),
        ("run --memory 1Gi --cores 5 -- true", "--cores", "help"),
        ("stop nobody", "nobody", "gpuslice status"),
        ("daemon --simulate h200", "h200", "a100"),
        ("daemon --policy fair", "fair", "hybrid"),
        ("daemon --simulate t4", "already runs", "GPUSLICE_HOME"),
    ] {
        let line = node.gpuslice(words).refuses();
        assert!(line.contains(cause) && line.contains(way_out), "{words}: {line}");
        assert_eq!(node.status()["cards"][0]["slices"], 0, "{words}");
    }
}

#[test]
fn without_a_driver_run_points_to_the_simulator() {
    let node = Node::empty();
    // Found first and not a library, so the test also holds on a machine with a driver.
    std::fs::write(node.path("libnvidia-ml.so.1"), "no library").unwrap();
    let line = node.run("--memory 1Gi").arg("true").env("LD_LIBRARY_PATH", node.home.path()).refuses();
    assert!(line.contains("NVIDIA driver") && line.contains("--simulate"), "{line}");
    assert!(node.gpuslice("status").refuses().contains("no daemon"));
}

#[test]
fn run_starts_a_daemon_where_there_is_a_driver() {
    let (machine, node) = (Node::with("a100"), Node::empty());
    let run = || {
        node.own("--memory 1Gi", "probe hold 100").env("LD_LIBRARY_PATH", machine.simulator()).background()
    };
    let mut tenants = [run(), run(), run()];
    let answers = tenants.each_mut().map(Background::line);
    let status = node.status();
    let daemon = std::fs::read_to_string(node.path("daemon.lock")).unwrap().trim().parse().unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(daemon), Signal::SIGTERM).unwrap();
    assert_eq!(answers, ["true"; 3]);
    assert_eq!(status["cards"][0]["slices"], 3);
}

#[test]
fn run_keeps_streams_signals_and_the_exit_code() {
    let node = Node::with("t4");
    let run = |script: &str| node.run("--memory 1Gi").args(["sh", "-c", script]).finish();
    let output = run("echo out; echo err >&2; exit 42");
    assert_eq!(
        (output.status.code(), text(&output.stdout), text(&output.stderr)),
        (Some(42), "out".into(), "err".into())
    );
    assert_eq!(node.run("--memory 1Gi").arg("no-such-program").finish().status.code(), Some(127));
    assert_eq!(node.run("--memory 1Ti").arg("true").finish().status.code(), Some(125));

    let ignoring =
        format!("trap '' PIPE; exec {GPUSLICE} run --memory 1Gi -- sh -c 'kill -PIPE $$; echo alive'");
    assert_eq!(text(&run(&ignoring).stdout), "alive");
    assert_eq!(text(&run("kill -PIPE $$; echo alive").stdout), "");

    let mut tenant = node.idler("--memory 1Gi");
    tenant.tell("hello");
    assert_eq!(tenant.line(), "hello");
    tenant.signal(Signal::SIGUSR1);
    assert_eq!(tenant.ended().signal(), Some(Signal::SIGUSR1 as i32));
}

#[test]
fn run_and_sim_exec_nest() {
    let node = Node::with("t4");
    let held = |words: &str| {
        let answer = node.gpuslice(&format!("{words} {GPUSLICE} worker greedy 4096")).succeeds();
        serde_json::from_str::<serde_json::Value>(&answer).unwrap()["held_mib"].as_u64().unwrap()
    };
    assert_eq!(held(&format!("sim exec -- {GPUSLICE} run --memory 1Gi --")), 896);
    assert_eq!(held(&format!("run --memory 1Gi -- {GPUSLICE} sim exec --")), 4096);
    assert_eq!(held(&format!("run --memory 1Gi -- {GPUSLICE} run --memory 2Gi --")), 1920);
}

#[test]
fn status_shows_cards_and_use() {
    let node = Node::with("t4,h100");
    let _tenant = node.holder("--memory 20Gi --core 25 --name trainer --priority high", 1000);
    let slice = &node.tenants()[0]["slices"][0];
    assert_eq!((&slice["card"], &slice["core_percent"]), (&1.into(), &25.into()));
    assert_eq!(slice["memory_used_bytes"], 1524 * MIB);
    let table = node.gpuslice("status").succeeds();
    for expected in ["Tesla T4 (simulated)", "trainer", "high", "1524 MiB of 20 GiB", "of its 25%", "hybrid"]
    {
        assert!(table.contains(expected), "{expected} in\n{table}");
    }
}

#[test]
fn a_deep_state_folder_works_and_one_that_the_loader_cannot_take_is_refused() {
    let node = Node::empty();
    let deep = node.path(&"d".repeat(150));
    let _daemon = node
        .gpuslice("daemon --simulate t4")
        .env("GPUSLICE_HOME", &deep)
        .stderr(std::process::Stdio::null())
        .background();
    eventually("it admits", || {
        node.run("--memory 1Gi").arg("true").env("GPUSLICE_HOME", &deep).finish().status.success()
    });
    assert!(node.gpuslice("status").env("GPUSLICE_HOME", node.path("a b")).refuses().contains("space"));
}

#[test]
fn the_demo_shows_asked_against_got() {
    let output = Node::empty().gpuslice("demo").succeeds();
    assert_eq!(output.contains("SIMULATED"), !gpuslice_daemon::has_driver());
    assert_eq!(output.lines().filter(|line| line.trim_start().starts_with("burner")).count(), 3, "{output}");
    assert!(output.contains("% on an idle host") && output.contains("% on a busy one"), "{output}");
    assert!(output.contains("CUDA error 2, then went on"), "{output}");
}

#[test]
fn the_driver_checks_pass_and_the_simulator_shows_the_measured_facts() {
    let node = Node::empty();
    node.gpuslice("selftest --simulate h100 --only checks,facts --report")
        .arg(node.path("report"))
        .succeeds();
    let report = std::fs::read_to_string(node.path("report")).unwrap();
    assert!(
        report.contains("simulated")
            && report.matches("| ok").count() >= 40
            && report.contains("**Passed.**")
            && report.contains("without the shim too: 0. Skipped: 1."),
        "{report}"
    );
    for fact in [
        "`cuInit`",
        "A context, MiB",
        "NVML's figure",
        "Looking up",
        "Eight",
        "A block",
        "The default",
        "Its block",
        "And sync",
        "Errors",
    ] {
        let row = report.lines().find(|line| line.starts_with(&format!("| {fact}"))).expect(fact);
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        assert_eq!(cells[2], cells[3], "{row}");
    }
}

#[test]
fn selftest_keeps_its_budget_and_opens_with_what_it_had_no_time_for() {
    let node = Node::empty();
    node.gpuslice("selftest --simulate t4 --budget 20s --report").arg(node.path("report")).succeeds();
    let report = std::fs::read_to_string(node.path("report")).unwrap();
    assert_eq!(report.lines().nth(2), Some("**Passed**, as far as the time allowed."), "{report}");
    assert!(report.find("## Frameworks") < report.find("## Suspension"), "{report}");
    assert!(report.contains("Trials left for lack of time") && !report.contains("/tmp/"), "{report}");
}

#[test]
fn every_check_can_run_without_the_shim() {
    let node = Node::with("t4");
    node.board().set_quirks(gpuslice_sim::Quirks { instant_contexts: true, ..Default::default() });
    for name in gpuslice_selftest::check_names() {
        node.gpuslice("sim exec -- env CUDA_VISIBLE_DEVICES=0")
            .args([GPUSLICE, "probe", "check", &name])
            .succeeds();
    }
}

#[test]
fn selftest_gives_a_cards_line_of_the_family() {
    let node = Node::empty();
    let card = "h100+short-slices+event=5+side-by-side=1+idle-event-waits=0+event-holds-queue=0";
    node.gpuslice(&format!("selftest --simulate {card} --only facts --report"))
        .arg(node.path("report"))
        .succeeds();
    let report = std::fs::read_to_string(node.path("report")).unwrap();
    let row = report.lines().find(|line| line.contains("Its line in the simulator's family")).expect(&report);
    let found: gpuslice_sim::Behaviour = row.split('|').nth(2).unwrap().parse().unwrap();
    // The others are measured by the host's clock.
    let flags = (found.side_by_side, found.idle_event_waits, found.event_holds_queue);
    assert_eq!((found.event, flags), (5000, (1, 0, 0)), "{row}");
    assert!(
        found.time_slice.abs_diff(1_000_000) < 100_000 && found.preemption.abs_diff(228_000) < 50_000,
        "{row}"
    );
}
