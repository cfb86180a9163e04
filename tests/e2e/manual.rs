//! The pages of the manual that are made from the product itself. `UPDATE_MANUAL=1` writes them anew.

use crate::support::*;
use gpuslice_admin::api::{
    Card, Container, Slice, StatusResponse, Suspension, Tenant, User, Workload, metrics,
};
use std::{fs, process::Command};

/// Checks the page, which is made of a title, the `body`, and a line that names its `source`.
fn assert_up_to_date(file: &str, title: &str, source: &str, body: &str) {
    let path = project(&format!("docs/{file}"));
    let wanted = format!(
        "# {title}\n{body}\n---\n\nThis page is made from {source}. \
        `UPDATE_MANUAL=1 cargo test --test e2e manual::` writes it anew.\n"
    );
    if std::env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(&path, &wanted).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == wanted, "run this test with UPDATE_MANUAL=1");
}

/// A section for the command, and one for each command below it.
fn sections(words: &[&str]) -> String {
    let help = Command::new(GPUSLICE).arg("help").args(words).succeeds();
    let title = [&["gpuslice"], words].concat().join(" ");
    let mut page = format!("\n## {title}\n\n```text\n{help}\n```\n");
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    for name in listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
        page += &sections(&[words, &[name]].concat());
    }
    page
}

#[test]
fn the_page_of_commands_is_up_to_date() {
    assert_up_to_date("commands.md", "Commands", "`gpuslice help`", &sections(&[]));
}

#[test]
fn the_page_of_chart_values_is_up_to_date() {
    let values = fs::read_to_string(project("deploy/chart/values.yaml")).unwrap();
    let body = format!(
        "\nThese are all the values of [the chart](kubernetes.md), with their defaults. \
        Your own file needs only those that you change.\n\n```yaml\n{values}```\n"
    );
    assert_up_to_date("values.md", "Chart values", "the chart's `values.yaml`", &body);
}

/// A series appears only with the thing that it describes, so this status has one of everything.
fn status_with_every_series() -> StatusResponse {
    let card = Card {
        memory_used_bytes: Some(0),
        core_used_percent: Some(0),
        temperature_celsius: Some(0),
        power_watts: Some(0.0),
        xids: [(31, 1)].into(),
        ..Card::default()
    };
    let tenant = Tenant {
        container: Some(Container::default()),
        suspension: Some(Suspension::default()),
        slices: vec![Slice::default()],
        ..Tenant::default()
    };
    StatusResponse {
        cards: vec![card],
        tenants: vec![tenant],
        users: vec![User::default()],
        workloads: vec![Workload::default()],
        ..StatusResponse::default()
    }
}

/// Turns a page in Prometheus' format into a table, with a row for each series.
fn table_of_series(page: &str) -> String {
    let mut table = String::from("| Series | Type | Labels | Meaning |\n| --- | --- | --- | --- |\n");
    for series in page.split("# HELP ").skip(1) {
        let mut lines = series.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let pairs = lines.next().unwrap().split(['{', '}']).nth(1).unwrap_or_default();
        let labels = Vec::from_iter(pairs.split(',').filter_map(|pair| Some(pair.split_once('=')?.0)));
        table += &format!("| `{name}` | {kind} | {} | {help} |\n", labels.join(", "));
    }
    table
}

#[test]
fn the_page_of_metrics_is_up_to_date() {
    let of_daemon = table_of_series(&metrics::page(&status_with_every_series()));
    let source = fs::read_to_string(project("crates/admin/src/api/metrics.rs")).unwrap();
    let calls = source.split("self.gauge(\"").skip(1).chain(source.split("self.counter(\"").skip(1));
    for name in calls.map(|call| call.split('"').next().unwrap()) {
        assert!(of_daemon.contains(&format!("`{name}`")), "add what {name} needs to the status above");
    }
    let body = format!(
        "\n[Operations](operations.md#metrics) says how to scrape these series. \
        Those that do not begin with `gpuslice_` have xGPU's names. A `_ratio` goes from 0 to 1.\n\
        \n`gpu_index` is the card's number on its machine, and `xgpu_index` the slice's number on its card. \
        `whole` is `true` for a workload with whole cards. `direction` is `out` to the host, or `in`. \
        `result` is `granted` or `refused`.\n\
        \n## From every daemon\n\n{of_daemon}\n## From an agent, besides\n\n{}\n## From a control pod\n\n{}",
        table_of_series(&metrics::node_page(false)),
        table_of_series(&gpuslice_control_plane::Metrics::default().page(0, 0)),
    );
    assert_up_to_date("metrics.md", "Metrics", "the series' own help texts", &body);
}
