//! The shim breaks no program.

use crate::support::*;
use std::process::Command;

#[test]
fn honest_programs_run_as_without_the_shim() {
    let node = Node::with("t4");
    let program = node.compile_client("guest");
    let run = |mode: &'static str| {
        let output = node.run("--memory 1Gi --core 7").arg(&program).arg(mode).finish();
        assert!(output.status.success() && text(&output.stdout) == "ok", "{mode}: {output:?}");
        text(&output.stderr)
    };
    std::thread::scope(|scope| {
        for mode in [
            "fork_while_threads_are_inside",
            "forked_workers_start_together",
            "exec_drops_the_charge",
            "signals_interrupt_every_wait",
            "exit_from_a_signal_at_the_gate",
            "every_descriptor_is_closed",
            "a_daemon_writes_its_title",
            "concurrent_lookups_agree",
            "a_forked_burner_takes_nine_tenths",
        ] {
            scope.spawn(move || assert_eq!(run(mode), "", "{mode}"));
        }
        for mode in [
            "dlclose_and_open_again",
            "a_graph_is_refused_whoever_charges_it",
            "the_environment_is_cleared_first",
            "a_pool_request_behind_a_waiting_stream_is_refused",
        ] {
            scope.spawn(move || run(mode));
        }
        let line = "gpuslice: out of memory: 1000 MiB asked for, with 106 MiB of the slice's 1024 MiB in use; \
            for more, start the job with `gpuslice run --memory 2Gi -- COMMAND`";
        assert_eq!(run("only_the_first_refusal_is_told"), line);
    });
}

#[test]
fn another_preload_keeps_working_and_leads_to_the_shim() {
    let node = Node::with("t4");
    let other =
        node.compile("cc", "tests/e2e/programs/other_preload.c", &["-std=gnu17", "-shared", "-fPIC", "-ldl"]);
    let mut command = node.run("--memory 1Gi");
    assert_eq!(
        command
            .arg(node.compile_client("holder"))
            .args(["global", "2000"])
            .env("LD_PRELOAD", other)
            .succeeds(),
        "wrapped 2"
    );
}

#[test]
#[ignore = "needs gdb, valgrind, strace and three allocators"]
fn a_program_runs_under_the_usual_tools_as_it_does_bare() {
    let node = Node::with("t4");
    let check = |tool: &str, preload: &str, flag: &str| {
        let program = node.compile("cc", "tests/e2e/programs/ordinary.c", &["-std=gnu17", "-ldl", flag]);
        let mut command = node.run("--memory 2Gi --core 50");
        command
            .args(tool.split_whitespace())
            .arg(program)
            .env("LD_PRELOAD", preload)
            .current_dir(node.home.path());
        let output = command.finish();
        assert!(output.status.success() && output.stderr.is_empty(), "{tool} {preload} {flag}: {output:?}");
        assert!(text(&output.stdout).contains("sees 1942 MiB"), "{tool} {preload} {flag}: {output:?}");
    };
    for flag in ["-fsanitize=address", "-fsanitize=thread", "-fsanitize=undefined", "-fsanitize=leak", "-pg"]
    {
        check("", "", flag);
    }
    for tool in
        ["gdb -batch -ex run", "valgrind -q", "valgrind -q --tool=callgrind", "strace -f -o /dev/null"]
    {
        check(tool, "", "-g");
    }
    for allocator in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        check("", allocator, "-g");
    }
    // Beside a neighbour, the shim's thread records events that the program's thread has used.
    let mut neighbour = node.own("--memory 1Gi --core 40", "worker load long").background();
    neighbour.json();
    (0..3).for_each(|_| check("", "", "-fsanitize=thread"));
}

#[test]
fn a_constructor_may_start_cuda_while_another_thread_does() {
    let node = Node::with("t4");
    let library = node.compile_library("constructor", &[]);
    let program = node.compile(
        "cc",
        "tests/e2e/programs/constructor.c",
        &["-std=gnu17", "-rdynamic", "-ldl", "-lpthread"],
    );
    node.run("--memory 1Gi").arg(program).arg(library).succeeds();
}

#[test]
fn a_process_that_never_touches_a_gpu_gets_no_thread_descriptor_or_handler() {
    let node = Node::with("t4");
    let look = |prefix| {
        node.gpuslice(prefix)
            .args([
                "sh",
                "-c",
                "grep -hE 'libcuda|libnvidia|/usage|SigCgt' /proc/$$/maps /proc/$$/status 2>&1",
            ])
            .succeeds()
    };
    assert_eq!(look("run --memory 1Gi --"), look("sim exec --"));
    let list = |prefix| {
        node.gpuslice(prefix).args(["ls", "/proc/self/fd", "/proc/self/task"]).succeeds().lines().count()
    };
    assert_eq!(list("run --memory 1Gi --"), list("sim exec --"));
}

/// Runs `lookups.c` with the shim, built by `compiler` with `flags`, under `loader` if there is one.
fn assert_lookups_work(compiler: &str, flags: &[&str], loader: &[&str]) {
    let node = Node::empty();
    let library = node.compile(
        compiler,
        "tests/e2e/programs/interposer.c",
        &[flags, &["-shared", "-fPIC", "-ldl"]].concat(),
    );
    let program = node.compile(
        compiler,
        "tests/e2e/programs/lookups.c",
        &[flags, &[library.to_str().unwrap(), "-ldl"]].concat(),
    );
    let words = [loader, &[program.to_str().unwrap()]].concat();
    for preload in ["".into(), node.shim()] {
        let mut command = Command::new(words[0]);
        let output =
            command.args(&words[1..]).env("LD_PRELOAD", &preload).env("GPUSLICE_TENANT", "/nowhere").finish();
        let expected = format!("next=1 other=7 absent=1 error=1 clean=1 shim={}", u8::from(preload.exists()));
        assert_eq!((text(&output.stdout), text(&output.stderr)), (expected, String::new()));
    }
}

#[test]
fn lookups_give_what_they_would_without_the_shim() {
    assert_lookups_work("cc", &[], &[]);
}

#[test]
#[ignore = "needs musl-gcc"]
fn it_loads_on_musl() {
    assert_lookups_work("musl-gcc", &[], &[]);
    assert_lookups_work("musl-gcc", &[], &[&format!("/lib/ld-musl-{}.so.1", std::env::consts::ARCH)]);
}

#[test]
#[ignore = "needs deploy/toolchain"]
fn it_loads_on_glibc_2_17() {
    let root = old_glibc();
    let (root, libraries) = (root.display(), format!("{}/lib64", root.display()));
    let flags = [
        format!("--sysroot={root}"),
        format!("-B{root}/usr/lib64"),
        format!("-L{root}/usr/lib64"),
        format!("-L{libraries}"),
    ];
    let loader = format!("{libraries}/ld-linux-x86-64.so.2");
    assert_lookups_work(
        "cc",
        &flags.each_ref().map(String::as_str),
        &[&loader, "--library-path", &libraries],
    );
}
