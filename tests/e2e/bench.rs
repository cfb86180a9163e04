//! That the benchmark measures and reports. How near its figures come to their targets is not tested.

use crate::support::*;
use serde_json::Value;
use std::fs;

fn bench(node: &Node, words: &str) -> std::process::Command {
    let mut command = node.gpuslice(&format!("bench --simulate h100 --seconds 2 {words}"));
    command.current_dir(node.home.path());
    command
}

fn results(node: &Node) -> (Value, String) {
    let read = |name| fs::read_to_string(node.path(name)).unwrap();
    (serde_json::from_str(&read("gpuslice-bench.json")).unwrap(), read("gpuslice-bench.html"))
}

#[test]
fn a_system_that_limits_nothing_is_shown_to_miss_and_its_name_stays_text() {
    let node = Node::empty();
    bench(&node, "memory lending").args(["--compare", "env 'X=<script>{mem}'"]).succeeds();
    let (json, page) = results(&node);
    let verdicts = json["trials"][1]["figures"][0]["verdicts"].as_array().unwrap().iter();
    let verdicts: Vec<_> =
        verdicts.map(|verdict| (verdict["system"].as_str().unwrap(), verdict["met"] == true)).collect();
    assert_eq!(verdicts, [("gpuslice", true), ("bare card", false), ("compared", false)]);
    let survived = |run: usize| json["trials"][1]["runs"][run]["memory"]["neighbour_survived"] == true;
    assert_eq!([0, 1, 2].map(survived), [true, false, false]);
    assert!(
        page.contains("Does memory hold?</dt><dd class=\"\">Yes.") && page.contains("<dt>mid</dt>"),
        "{page}"
    );
    let late = &json["trials"][0]["runs"][0]["tenants"][2];
    assert!(late["got_before"] == 0.0 && late["got"].as_f64() > Some(0.0), "{late}");
    assert!(json["simulated"] == true && page.contains("(simulated)") && page.contains("<svg"));
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("src="));
}

#[test]
fn any_command_that_counts_is_driven_and_ended_with_its_children() {
    let node = Node::empty();
    let script = "sleep 600 & echo $! >>children; n=0; while sleep 0.05; do echo $((n += 1)); done";
    bench(&node, "").args(["--command", &format!("sh -c '{script}'")]).succeeds();
    // It uses no card, so no share can hold it.
    let quarter = &results(&node).0["trials"][1];
    assert!(quarter["runs"][0]["tenants"][0]["got"].as_f64() > Some(27.0), "{quarter}");
    assert_eq!(quarter["figures"][0]["verdicts"][0]["met"], false);
    for pid in fs::read_to_string(node.path("children")).unwrap().lines() {
        eventually("its child has ended", || {
            !fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"sleep"))
        });
    }
}

#[test]
fn what_cannot_run_is_named() {
    let node = Node::empty();
    assert!(bench(&node, "command").refuses().contains("--command"));
    assert!(bench(&node, "--out missing/x").refuses().contains("cannot write in \"missing\""));
    assert!(bench(&node, "--compare 'x").refuses().contains("quote"));
    let output = bench(&node, "--command no-such-program").finish();
    assert!(!output.status.success() && text(&output.stdout).contains("no-such-program: not found"));
    assert!(text(&bench(&node, "models").finish().stderr).contains("needs a real card"));
}

#[test]
fn ctrl_c_leaves_nothing_behind() {
    let node = Node::empty();
    fs::create_dir(node.path("tmp")).unwrap();
    // A shell has its background jobs ignore the signal, and the tests may be one.
    let mut command = std::process::Command::new("env");
    command.args(["--default-signal=INT", GPUSLICE]).current_dir(node.home.path());
    command.args(bench(&node, "memory lending policies").get_args());
    let mut running = command.env("TMPDIR", node.path("tmp")).background();
    let progress = std::iter::repeat_with(|| running.line()).find(|line| line.starts_with("trial")).unwrap();
    assert!(progress.starts_with("trial 1 of 5, about ") && progress.ends_with(" s left"), "{progress}");
    let marker = format!("TMPDIR={}", node.path("tmp").display());
    let processes = || {
        let environments = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| fs::read(entry.ok()?.path().join("environ")).ok());
        environments.filter(|environment| text(environment).contains(&marker)).count()
    };
    eventually("tenants run", || processes() > 6);
    running.signal(nix::sys::signal::Signal::SIGINT);
    eventually("all has gone", || processes() == 0 && fs::read_dir(node.path("tmp")).unwrap().count() == 0);
    assert!(results(&node).1.contains("This run is not complete"));
}
