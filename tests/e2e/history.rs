//! `gpuslice usage`.

use crate::support::*;
use serde_json::Value;

fn lines(node: &Node, options: &str) -> Vec<Value> {
    serde_json::from_str(&node.gpuslice(&format!("usage --json {options}")).succeeds()).unwrap()
}

#[test]
fn use_is_told_apart_from_booking_and_outlasts_the_daemon() {
    let mut node = Node::with("t4");
    let (idle, mut busy) = (
        node.idler("--memory 8Gi --core 50 --name idle"),
        node.own("--memory 2Gi --core 25 --name busy", "worker load mid").background(),
    );
    share(&mut busy);
    drop((idle, busy));
    node.own("--memory 4Gi --name brief", "probe hold 3000").succeeds();
    eventually("all have ended", || node.tenants().is_empty());
    let (counted, by_user) = (node.status()["users"][0].clone(), lines(&node, ""));
    node.daemon = None;
    let (by_tenant, number) = (lines(&node, "--by tenant"), |value: &Value| value.as_f64().unwrap());
    let of =
        |name: &str, key: &str| number(&by_tenant.iter().find(|line| line["tenant"] == name).unwrap()[key]);
    assert!((of("idle", "gib_hours_booked") / of("idle", "card_hours_booked") - 16.0).abs() < 1e-6);
    assert_eq!([of("idle", "card_hours_used"), of("idle", "gib_hours_used")], [0.0; 2]);
    assert!(
        (0.2..1.3).contains(&(of("busy", "card_hours_used") / of("busy", "card_hours_booked"))),
        "{by_tenant:?}"
    );
    assert!((3000.0..3500.0).contains(&(of("brief", "memory_peak_bytes") / MIB as f64)), "{by_tenant:?}");
    for sums in [by_user, lines(&node, "--by card --since 400d"), lines(&node, "--since 1h")] {
        for (hours, seconds) in
            [("card_hours_used", "used_card_seconds"), ("card_hours_booked", "booked_card_seconds")]
        {
            assert!(
                (number(&sums[0][hours]) * 3600.0 / number(&counted[seconds]) - 1.0).abs() < 0.01,
                "{sums:?} {counted}"
            );
        }
    }
}

#[test]
fn use_without_a_daemon_is_counted_once() {
    let mut node = Node::with("t4");
    let began = std::time::Instant::now();
    let mut busy = node.own("--memory 2Gi --core 25 --name busy", "worker load mid").background();
    share(&mut busy);
    assert_eq!(lines(&node, "--by tenant").len(), 1);
    node.daemon = None;
    let stopped = std::time::Instant::now();
    for _ in 0..3 {
        share(&mut busy);
    }
    let gap = stopped.elapsed().as_secs_f64();
    node.start("--simulate t4");
    let line = lines(&node, "--by tenant").remove(0);
    let [booked, used] =
        ["card_hours_booked", "card_hours_used"].map(|key| line[key].as_f64().unwrap() * 3600.0);
    assert!((gap..began.elapsed().as_secs_f64()).contains(&(booked / 0.25)), "{line}");
    assert!((0.1 * gap..1.3 * booked).contains(&used), "{line}");
}

#[test]
fn a_damaged_history_is_kept_and_named() {
    let node = Node::with("t4");
    std::fs::write(node.path("history.db"), [7; 5000]).unwrap();
    node.run("").arg("true").succeeds();
    eventually("it is named", || text(&node.gpuslice("usage").finish().stderr).contains("history.damaged"));
    assert_eq!(lines(&node, &format!("--user {}", nix::unistd::geteuid())).len(), 1);
}

#[test]
fn a_command_stays_text_in_csv() {
    let node = Node::with("t4");
    std::os::unix::fs::symlink("/bin/true", node.path("=SUM(1,2)")).unwrap();
    node.run("--name job").arg(node.path("=SUM(1,2)")).succeeds();
    assert!(node.gpuslice("usage --by tenant --csv").succeeds().contains(",\"'=SUM(1,2)\","));
}

#[test]
fn a_history_that_cannot_be_written_stops_no_tenant_and_loses_nothing() {
    let node = Node::with("t4");
    std::fs::create_dir(node.path("history.db")).unwrap();
    node.run("--name early").arg("true").succeeds();
    assert!(text(&node.gpuslice("doctor").finish().stdout).contains("FAIL history"));
    std::fs::remove_dir(node.path("history.db")).unwrap();
    node.run("--name late").arg("true").succeeds();
    let lines = lines(&node, "--by tenant");
    assert!(
        ["early", "late"].iter().all(|name| lines.iter().any(|line| line["tenant"] == *name)),
        "{lines:?}"
    );
}

#[test]
fn a_reader_holds_up_no_writing() {
    let mut node = Node::with("t4");
    node.run("--name early").arg("true").succeeds();
    assert_eq!(lines(&node, "--by tenant").len(), 1);
    let reader = rusqlite::Connection::open(node.path("history.db")).unwrap();
    reader.execute_batch("BEGIN").unwrap();
    assert_eq!(reader.query_row("SELECT count(*) FROM slices", [], |row| row.get(0)), Ok(1));
    node.run("--name late").arg("true").succeeds();
    assert_eq!(lines(&node, "--by tenant").len(), 2);
    node.daemon = None;
    drop(reader);
    assert_eq!(lines(&node, "--by tenant").len(), 2);
}

#[test]
#[ignore = "needs root, to act as other users"]
fn any_user_reads_the_history_with_or_without_a_daemon() {
    let mut node = Node::with("t4");
    node.open_up();
    node.run("--name job").arg("true").succeeds();
    let shows_job = |node: &Node| node.as_user(61_021, "usage --by tenant").succeeds().contains("job");
    assert!(shows_job(&node));
    node.daemon = None;
    assert!(shows_job(&node));
    // The last program to close the file takes the log's files away.
    let other_program = rusqlite::Connection::open(node.path("history.db")).unwrap();
    other_program.execute_batch("PRAGMA schema_version").unwrap();
    drop(other_program);
    assert!(!node.path("history.db-wal").exists() && shows_job(&node));
}

#[test]
fn a_job_that_blocks_a_card_occupies_it_and_a_wait_is_counted_once() {
    let mut node = Node::with("t4");
    let blocker = node.idler("--memory 100% --core 1 --name blocker");
    let mut waiter = node.run("--wait --name waiter").args(["sh", "-c", "echo in; exec cat"]).background();
    eventually("it has waited", || node.status()["waiting"][0]["waited_seconds"].as_u64() >= Some(2));
    drop(blocker);
    waiter.line();
    let before = lines(&node, "")[0]["hours_waited"].as_f64().unwrap();
    node.start("--simulate t4");
    assert!(before * 3600.0 > 1.9 && lines(&node, "")[0]["hours_waited"] == before, "{before}");
    let blocker = lines(&node, "--by tenant").into_iter().find(|line| line["tenant"] == "blocker").unwrap();
    let ratio =
        blocker["card_hours_occupied"].as_f64().unwrap() / blocker["card_hours_booked"].as_f64().unwrap();
    assert!((ratio - 100.0).abs() < 1e-6, "{blocker}");
}

#[test]
fn a_month_is_reported_with_its_totals_groups_and_page() {
    let node = Node::with("t4,t4");
    node.run("").arg("true").succeeds();
    lines(&node, "");
    // From the last day of January 2021 to the first of March, two users each occupy a quarter of a card.
    let history = rusqlite::Connection::open(node.path("history.db")).unwrap();
    for day in 18_658..=18_687 {
        for (uid, user) in [(65_534, "nobody"), (61_050, "<b>gone")] {
            let row = "INSERT INTO spans VALUES (86400, ?, ?, ?, 0, 1, 3600, 3600, 1, 1, 21600, 1800)";
            history.execute(row, rusqlite::params![day * 86_400, uid, user]).unwrap();
        }
    }
    let figures = |line: &Value| {
        ["card_hours_occupied", "percent_of_capacity", "hours_waited"].map(|key| line[key].as_f64())
    };
    for period in ["--month 2021-02", "--since 2021-02-01 --until 2021-02-28"] {
        assert_eq!(figures(&lines(&node, period)[1]), [168.0, 12.5, 14.0].map(Some));
    }
    assert_eq!(figures(&lines(&node, "--month 2021-2 --by card")[0]), [336.0, 50.0, 28.0].map(Some));
    let groups = lines(&node, "--month 2021-02 --by group");
    assert!(groups[0]["group"] == "(none)" && groups.len() <= 2, "{groups:?}");
    let table = node.gpuslice("usage --month 2021-02").succeeds();
    let total = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
    assert!(
        total.starts_with(&["TOTAL", "56.00"]) && total.ends_with(&["336.00", "25.00", "28.00"]),
        "{table}"
    );
    node.gpuslice("usage --month 2021-02 --html").arg(node.path("page.html")).succeeds();
    let page = std::fs::read_to_string(node.path("page.html")).unwrap();
    assert!(
        page.contains("25.0% of the machine")
            && page.contains("&lt;b&gt;gone")
            && page.matches("<svg").count() == 2
    );
    assert!(node.gpuslice("usage --month 2021-13").refuses().contains("give a month"));
    assert!(node.gpuslice("usage --since 1d --until 2d").refuses().contains("before --since"));
}
