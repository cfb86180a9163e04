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
