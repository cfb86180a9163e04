//! `gpuslice doctor`.

use crate::output::{print, print_line};
use crate::scope::Scope;
use crate::tables::plain;
use anyhow::{Context, Result};
use gpuslice_admin::{Check, Home};
use gpuslice_control_plane::Checks;
use gpuslice_daemon::checks::check_machine;
use serde_json::{Value, json};
use std::{fs, path::Path, process::Command, process::ExitCode};

const LOG_LINES: usize = 500;

fn of_machine() -> Result<(Checks, Value)> {
    let home = Home::locate()?;
    let (checks, status) = check_machine(&home);
    let read = |path: &Path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok();
    let journal = |words: &[&str]| {
        let output = Command::new("journalctl")
            .args(["--quiet", "--no-pager", &format!("--lines={LOG_LINES}")])
            .args(words)
            .output()
            .ok()?;
        Some(Vec::from_iter(String::from_utf8_lossy(&output.stdout).lines().map(String::from)))
    };
    let log = read(&home.path().join("daemon.log")).unwrap_or_default();
    let log: Vec<&str> = log.lines().collect();
    let evidence = json!({
        "kernel": read("/proc/version".as_ref()),
        "driver": read("/proc/driver/nvidia/version".as_ref()),
        "system": read("/etc/os-release".as_ref()),
        "status": status,
        "journal": journal(&["--unit=gpuslice"]),
        "xids": journal(&["--dmesg", "--grep=NVRM"]),
        "log": log[log.len().saturating_sub(LOG_LINES)..],
    });
    Ok(([(String::new(), checks)].into(), evidence))
}

fn line(Check { part, finding, fix }: &Check) -> String {
    let verdict =
        format!(" {:4} {:14} {}\n", if fix.is_some() { "FAIL" } else { "ok" }, plain(part), plain(finding));
    match fix {
        Some(fix) => format!("{verdict}{:21}Fix: {}\n", "", plain(fix)),
        None => verdict,
    }
}

pub fn run(scope: &Scope, bundle: Option<&Path>) -> Result<ExitCode> {
    let (checks, evidence) = match scope.is_cluster() {
        true => gpuslice_control_plane::check_cluster(scope.namespace.as_deref(), bundle.is_some())?,
        false => of_machine()?,
    };
    for (node, checks) in &checks {
        if !node.is_empty() {
            print_line(format!("\nNode {}", plain(node)));
        }
        print(checks.iter().map(line).collect::<String>());
    }
    if let Some(path) = bundle {
        let bundle = json!({"version": env!("CARGO_PKG_VERSION"), "checks": checks, "evidence": evidence});
        fs::write(path, serde_json::to_vec_pretty(&bundle)?)
            .with_context(|| format!("cannot write {path:?}"))?;
        print_line(format!(
            "\nThe evidence is in {path:?}. It names nodes and tenants, so read it before you share it."
        ));
    }
    let has_failure = checks.values().flatten().any(|check| check.fix.is_some());
    Ok(if has_failure { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
