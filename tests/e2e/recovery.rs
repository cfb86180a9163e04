//! A daemon that is short of descriptors, is restarted at a bad moment, or loses its files.

use crate::support::*;
use serde_json::json;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{fs, thread, time::Duration};

fn start_many(node: &Node, count: usize, options: impl Fn(usize) -> String) -> Vec<Background> {
    let start = |number| {
        node.run(&options(number)).args(["sh", "-c", "echo in; exec cat"]).stderr(Stdio::null()).background()
    };
    (0..count).map(start).collect()
}

fn admitted(tenants: &mut [Background]) -> usize {
    tenants.iter_mut().map(Background::line).filter(|line| line == "in").count()
}

fn is_granted(tenant: &OpenTenant, mib: u32) -> bool {
    tenant.own(&format!("probe hold {mib}")).line() == "true"
}

#[test]
fn a_daemon_with_few_descriptors_refuses_tenants_and_loses_none() {
    let mut node = Node::empty();
    node.start_behind("prlimit --nofile=128", "--simulate h100,h100", Stdio::null());
    let mut tenants = start_many(&node, 100, |_| "--memory 1Gi".into());
    let count = admitted(&mut tenants);
    assert!((10..=40).contains(&count) && node.tenants().len() == count, "{count}");
    assert!(node.run("--memory 1Gi").arg("true").refuses().contains("limit of 128 open files"));
    tenants.clear();
    node.run("--memory 1Gi").arg("true").succeeds();
}

#[test]
fn nothing_is_freed_while_proc_cannot_be_read() {
    let node = Node::with("t4");
    let mut tenant =
        node.run("--memory 1Gi").args(["sh", "-c", "exec 3<&0; echo in; read go; cat <&3 &"]).background();
    assert_eq!(tenant.line(), "in");
    let limit = |soft: &str| {
        Command::new("prlimit")
            .args([
                format!("--pid={}", node.daemon.as_ref().unwrap().child.id()),
                format!("--nofile={soft}:"),
            ])
            .succeeds()
    };
    // As many as the arbiter polls, and fewer than are open.
    limit("4");
    tenant.tell("go");
    eventually("the first process has ended", || {
        fs::read_to_string(format!("/proc/{}/stat", tenant.child.id())).unwrap().contains(") Z")
    });
    let _input = tenant.child.stdin.take();
    tenant.ended();
    thread::sleep(Duration::from_secs(2));
    limit("1024");
    assert_eq!(node.tenants().len(), 1);
}

#[test]
fn idle_connections_keep_nobody_out() {
    let (mut node, address) =
        (Node::empty(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    node.start_behind("prlimit --nofile=128", &format!("--simulate t4 --metrics {address}"), Stdio::null());
    let _tenant = node.idler("--memory 10Gi");
    let _idle: Vec<_> = (0..100)
        .map(|_| {
            (UnixStream::connect(node.path("admin.sock")).unwrap(), TcpStream::connect(address).unwrap())
        })
        .collect();
    assert!(node.run("--memory 10Gi").arg("true").refuses().contains("no card has room"));
    node.run("--memory 1Gi").arg("true").succeeds();
}

#[test]
fn a_log_that_nobody_reads_blocks_nothing() {
    let (mut node, (_unread, log)) = (Node::empty(), std::io::pipe().unwrap());
    nix::fcntl::fcntl(&log, nix::fcntl::FcntlArg::F_SETPIPE_SZ(4096)).unwrap();
    node.start_behind("env", "--simulate t4", log.into());
    for _ in 0..60 {
        node.run("--memory 1Gi").arg("true").succeeds();
    }
}

#[test]
fn a_restart_in_the_midst_of_forty_requests_books_each_once() {
    let mut node = Node::with("h100,h100");
    let mut tenants = start_many(&node, 40, |number| {
        format!(
            "--memory 1Gi {}",
            if number % 2 == 0 { format!("--name job{number}") } else { String::new() }
        )
    });
    for _ in 0..3 {
        let stored = || {
            fs::read_dir(node.path("tenants"))
                .unwrap()
                .flatten()
                .filter(|folder| folder.path().join("tenant.json").exists())
                .count()
        };
        let before = stored();
        eventually("a request is being served", || stored() > before || before == 40);
        node.daemon = None;
        node.daemon = Some(node.gpuslice("daemon --simulate h100,h100").stderr(Stdio::null()).background());
    }
    assert_eq!((admitted(&mut tenants), node.tenants().len()), (40, 40));
}

#[test]
fn a_repeated_request_gets_its_first_answer_from_the_next_daemon() {
    use gpuslice_admin::{Application, Client, Home, Tenure};
    let mut node = Node::with("t4");
    let application = Application {
        name: Some("job".parse().unwrap()),
        memory: Some("10Gi".parse().unwrap()),
        request_id: Some("once".into()),
        ..Application::for_command(&[])
    };
    let home = Home::at(node.home.path()).unwrap();
    let book = || Client::book(&home, application.clone(), Tenure::Process, None, |_| {}).unwrap().1;
    let first = book();
    node.start("--simulate t4");
    assert_eq!((book(), node.tenants().len()), (first, 1));
}

#[test]
fn a_removed_state_folder_is_put_back_and_limits_hold() {
    let mut node = Node::with("t4");
    let (busy, idle) = (node.open_tenant("--memory 2Gi --core 30"), node.open_tenant("--memory 10Gi"));
    let mut holder = busy.own("probe hold 1500");
    assert_eq!(holder.line(), "true");
    node.gpuslice("policy elastic").succeeds();
    assert!(
        fs::File::open(node.home.path()).unwrap().try_lock().is_err(),
        "systemd-tmpfiles would not spare it"
    );
    let mut launcher = busy
        .command("sh")
        .args(["-c", &format!("echo in; read go; exec {GPUSLICE} probe hold 1000")])
        .stderr(Stdio::null())
        .background();
    assert_eq!(launcher.line(), "in");
    let daemon = node.daemon.as_ref().unwrap();
    daemon.stop();
    fs::remove_dir_all(node.home.path()).unwrap();
    daemon.signal(nix::sys::signal::Signal::SIGCONT);
    launcher.tell("go");
    assert_eq!(launcher.line(), "false", "it shares the ledger of the process from before");
    assert!(node.run("--memory 8Gi").arg("true").refuses().contains("no card has room"));
    assert!(is_granted(&busy, 200) && is_granted(&idle, 9000) && !is_granted(&idle, 11_000));

    drop((holder, launcher));
    eventually("it has files of its own again", || !busy.folder().join("usage").is_symlink());
    node.start("--simulate t4");
    assert_eq!((node.tenants().len(), node.status()["cards"][0]["policy"].clone()), (2, json!("elastic")));
}

#[test]
fn a_process_whose_files_were_removed_is_still_in_the_next_daemons_hands() {
    let (machine, mut node) = (Node::with("t4"), Node::empty());
    let on_machine = format!("env LD_LIBRARY_PATH={}", machine.simulator().display());
    node.start_behind(&on_machine, "--policy hybrid", Stdio::null());
    let mut worker = node
        .own("--memory 2Gi --core 100 --name job", "worker load mid")
        .env("LD_LIBRARY_PATH", machine.simulator())
        .background();
    worker.line();
    let daemon = node.daemon.as_ref().unwrap();
    daemon.stop();
    fs::remove_dir_all(node.home.path()).unwrap();
    daemon.signal(nix::sys::signal::Signal::SIGCONT);
    eventually("the folder is back", || node.gpuslice("status").finish().status.success());
    node.daemon = None;
    node.start_behind(&on_machine, "--policy hybrid", Stdio::null());
    node.gpuslice("resize job --core 20").succeeds();
    assert_held(&mut worker, 20.0, "a process from before the removal");
}

#[test]
fn an_earlier_versions_shim_is_put_back_under_its_name() {
    let mut node = Node::with("t4");
    let (_tenant, earlier) = (node.idler("--memory 2Gi"), node.path("lib/libgpuslice-earlier.so"));
    fs::write(&earlier, "").unwrap();
    node.start("--simulate t4");
    fs::remove_file(&earlier).unwrap();
    eventually("it is back", || fs::read(&earlier).is_ok_and(|bytes| bytes == gpuslice_payload::SHIM));
}

#[test]
#[ignore = "needs strace"]
fn no_command_waits_for_a_shim_that_no_daemon_will_put_back() {
    let (mut node, scratch) = (Node::with("t4"), Node::empty());
    let (tenant, trace) = (node.open_tenant("--memory 2Gi"), scratch.path("trace"));
    let mut shell = tenant.command("strace");
    shell.args(["-f", "-e", "trace=/nanosleep", "-o"]).arg(&trace).args([
        "sh",
        "-c",
        "echo in; read go; /bin/true",
    ]);
    let mut shell = shell.stderr(Stdio::null()).background();
    assert_eq!(shell.line(), "in");
    node.daemon = None;
    fs::remove_dir_all(node.home.path()).unwrap();
    shell.tell("go");
    assert!(shell.ended().success() && !fs::read_to_string(trace).unwrap().contains("nanosleep"));
}

#[test]
fn a_ledger_that_is_cut_and_a_record_with_too_many_slices_are_mended() {
    let mut node = Node::with("t4");
    let tenant = node.open_tenant("--memory 2Gi");
    fs::write(tenant.folder().join("usage"), "").unwrap();
    eventually("the ledger is whole", || fs::metadata(tenant.folder().join("usage")).unwrap().len() > 0);
    let path = tenant.folder().join("tenant.json");
    let mut record: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["slices"] = json!(vec![record["slices"][0].clone(); 17]);
    fs::write(path, record.to_string()).unwrap();
    node.start("--simulate t4");
    assert!(is_granted(&tenant, 1500) && !is_granted(&tenant, 2500));
}

#[test]
fn a_tenant_with_a_damaged_record_keeps_its_room_and_is_reported() {
    let mut node = Node::with("t4");
    let tenant = node.open_tenant("--memory 10Gi --core 60");
    node.daemon = None;
    fs::write(tenant.folder().join("tenant.json"), "").unwrap();
    for _restart in 0..2 {
        node.start("--simulate t4");
        let card = &node.status()["cards"][0];
        assert_eq!(
            json!([card["memory_booked_bytes"], card["core_booked_percent"]]),
            json!([10_240 * MIB, 60])
        );
        assert!(node.gpuslice("status").succeeds().contains("damaged record"));
    }
    assert!(is_granted(&tenant, 9000) && !is_granted(&tenant, 11_000));
    drop(tenant);
    eventually("it ends with its processes", || node.tenants().is_empty());
}

#[test]
fn a_limits_file_that_is_cut_or_overwritten_is_written_again() {
    let mut node = Node::with("t4");
    let tenant = node.open_tenant("--memory 2Gi --core 20");
    let limits = tenant.folder().join("limits");
    for (content, is_daemon_away) in [(vec![], false), (vec![0xff; 5000], false), (vec![], true)] {
        node.daemon.take_if(|_| is_daemon_away);
        fs::write(&limits, content).unwrap();
        if is_daemon_away {
            node.start("--simulate t4");
        }
        eventually("it is written again", || fs::read(&limits).unwrap().starts_with(&[1, 0, 0, 0]));
        assert!(
            is_granted(&tenant, 1500)
                && !is_granted(&tenant, 2500)
                && node.daemon.as_mut().unwrap().is_running()
        );
    }
    assert_held(&mut tenant.own("worker load mid"), 20.0, "a slice whose file was cut");
}

#[test]
#[ignore = "needs strace"]
fn a_lasting_slice_is_on_the_disk_before_create_returns() {
    let mut node = Node::empty();
    let trace = node.path("trace");
    let tracer = format!("strace -D -f -y -e trace=fsync -o {}", trace.display());
    node.start_behind(
        &tracer,
        &format!("--simulate t4 --cdi-folder {}", node.path("cdi").display()),
        Stdio::null(),
    );
    node.gpuslice("create chat --memory 1Gi").succeeds();
    let calls = fs::read_to_string(trace).unwrap();
    let folder = node.run("--in chat").args(["printenv", "GPUSLICE_TENANT"]).succeeds();
    assert!(node.path(&format!("devices/{}.json", folder.rsplit('/').next().unwrap())).exists());
    // The file is synced under its draft's name.
    for synced in ["devices/.tmp".into(), "devices>".into(), format!("{}>", node.home.path().display())] {
        assert!(calls.contains(&synced), "{synced}: {calls}");
    }
}
