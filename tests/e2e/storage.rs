//! Tenants' files lie in the runtime folder, and what outlasts a reboot in the state folder.

use crate::support::*;
use std::os::unix::fs::MetadataExt;
use std::{fs, path::Path, process::Stdio};

fn start(node: &mut Node, runtime: Option<&Path>) {
    let option = runtime.map(|folder| format!("--runtime-folder {}", folder.display())).unwrap_or_default();
    node.start(&format!("--simulate t4 --cdi-folder {} {option}", node.path("cdi").display()));
}

fn folder_of(node: &Node, slice: &str) -> String {
    node.run(&format!("--in {slice}")).args(["printenv", "GPUSLICE_TENANT"]).succeeds()
}

/// The runtime folder is emptied, and every record is from another boot.
fn reboot(node: &mut Node, runtime: &Path) {
    node.daemon = None;
    fs::remove_dir_all(runtime).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let entries =
        |name| fs::read_dir(node.path(name)).into_iter().flatten().map(|entry| entry.unwrap().path());
    let records = entries("tenants").map(|folder| folder.join("tenant.json")).chain(entries("devices"));
    for path in records.filter(|path| path.extension().is_some()) {
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(boot.trim(), "earlier")).unwrap();
    }
    start(node, Some(runtime));
}

#[test]
fn what_a_release_kept_in_the_state_folder_goes_on_and_moves() {
    let (mut node, runtime) = (Node::empty(), tempfile::tempdir().unwrap());
    start(&mut node, None);
    node.gpuslice("create chat --memory 2Gi --core 30").succeeds();
    let running = node.open_tenant("--memory 10Gi");
    let mut waiting = node.run("--wait --memory 10Gi");
    let mut waiting = waiting.args(["printenv", "GPUSLICE_TENANT"]).stderr(Stdio::null()).background();
    eventually("it waits", || node.status()["waiting"][0].is_object());
    node.daemon = None;
    // As a release has laid them out.
    fs::remove_dir_all(node.path("devices")).unwrap();
    let owners = node.path(&format!("tenants/user-{}", nix::unistd::geteuid()));
    let chat = fs::read_dir(&owners).unwrap().next().unwrap().unwrap();
    fs::rename(chat.path(), node.path("tenants").join(chat.file_name())).unwrap();
    fs::remove_dir(owners).unwrap();

    start(&mut node, Some(runtime.path()));
    let is_granted = |mib| running.own(&format!("probe hold {mib}")).line() == "true";
    assert!(is_granted(9000) && !is_granted(11_000));
    assert_eq!(fs::read_dir(node.path("queue")).unwrap().count(), 0);
    assert_eq!(node.status()["waiting"].as_array().unwrap().len(), 1);
    drop(running);
    assert!(Path::new(&waiting.line()).starts_with(runtime.path()));

    eventually("the record is stored", || {
        let mut files = fs::read_dir(node.path("devices")).into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some())
    });
    reboot(&mut node, runtime.path());
    assert!(Path::new(&folder_of(&node, "chat")).starts_with(runtime.path()));
    assert_eq!(node.status()["cards"][0]["core_booked_percent"], 30);
    assert_eq!(fs::read_dir(node.path("tenants")).unwrap().count(), 0);
}

#[test]
fn a_reboot_keeps_a_resize_and_a_deletion() {
    let (mut node, runtime) = (Node::empty(), tempfile::tempdir().unwrap());
    start(&mut node, Some(runtime.path()));
    for words in
        ["create kept --memory 2Gi", "create gone --memory 2Gi", "resize kept --core 40", "delete gone"]
    {
        node.gpuslice(words).succeeds();
    }
    reboot(&mut node, runtime.path());
    assert_eq!(node.tenants().len(), 1);
    assert_eq!(node.status()["cards"][0]["core_booked_percent"], 40);
}

#[test]
fn a_runtime_folder_stays_while_it_has_tenants_and_serves_one_daemon() {
    let (mut node, runtime) = (Node::empty(), tempfile::tempdir().unwrap());
    start(&mut node, Some(runtime.path()));
    let tenant = node.idler("--memory 10Gi");
    start(&mut node, None);
    assert!(node.run("--memory 10Gi").arg("true").refuses().contains("no card has room"));
    let other = Node::empty();
    let refusal = other.gpuslice("daemon --simulate t4 --runtime-folder").arg(runtime.path()).refuses();
    assert!(refusal.contains("another daemon's"), "{refusal}");
    drop(tenant);
    eventually("it has ended", || node.tenants().is_empty());
    start(&mut node, None);
    assert!(node.open_tenant("--memory 1Gi").folder().starts_with(node.home.path()));
}

#[test]
fn a_new_runtime_folder_works_behind_a_link_and_under_any_umask() {
    let (mut node, parent) = (Node::empty(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(parent.path(), node.path("link")).unwrap();
    fs::write(node.path("closed"), "umask 077; exec \"$@\"").unwrap();
    let options = format!("--simulate t4 --runtime-folder {}", node.path("link/new").display());
    node.start_behind(&format!("sh {}", node.path("closed").display()), &options, Stdio::null());
    let runtime = parent.path().join("new");
    assert!(node.open_tenant("--memory 1Gi").folder().starts_with(&runtime));
    let is_open = fs::metadata(runtime).unwrap().mode() & 0o001 != 0;
    assert_eq!(is_open, nix::unistd::geteuid().is_root());
}

#[test]
fn a_folder_with_other_files_is_refused_and_left_as_it_is() {
    let (node, runtime) = (Node::empty(), tempfile::tempdir().unwrap());
    fs::create_dir_all(runtime.path().join("tenants/acme")).unwrap();
    let refusal = node.gpuslice("daemon --simulate t4 --runtime-folder").arg(runtime.path()).refuses();
    assert!(refusal.contains("has other files") && runtime.path().join("tenants/acme").exists(), "{refusal}");
}

#[test]
fn a_slice_whose_record_cannot_be_removed_stays_booked() {
    let mut node = Node::empty();
    start(&mut node, None);
    node.gpuslice("create stuck --memory 10Gi").succeeds();
    let record = fs::read_dir(node.path("devices")).unwrap().next().unwrap().unwrap().path();
    fs::remove_file(&record).and_then(|()| fs::create_dir(&record)).unwrap();
    assert!(node.gpuslice("delete stuck").refuses().contains("the slice stays"));
    assert!(node.run("--memory 10Gi").arg("true").refuses().contains("no card has room"));
    node.gpuslice("create other --memory 1Gi").succeeds();
    fs::remove_dir(record).unwrap();
    node.gpuslice("delete stuck").succeeds();
}
