//! The page of the manual that is made from the binary's own help.

use crate::support::*;
use std::{fs, process::Command};

const OPENING: &str = "# Commands\n\nThis page is made from `gpuslice help`. \
    `UPDATE_MANUAL=1 cargo test --test e2e manual::` writes it anew.\n";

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
    let path = project("docs/commands.md");
    let wanted = format!("{OPENING}{}", sections(&[]));
    if std::env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(&path, &wanted).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == wanted, "run this test with UPDATE_MANUAL=1");
}
