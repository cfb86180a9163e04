//! Ordinary ways in which a program could get out of the shim's sight.

use crate::support::*;
use std::process::{Command, Stdio};

#[test]
fn a_deeply_bound_library_is_held_to_the_slice() {
    let node = Node::with("h100 --policy fixed");
    let library = node.compile_library("deep", &[&format!("-L{}", node.simulator().display()), "-lcuda"]);
    let program = node.compile_client("deep");
    let run = |prefix| -> Vec<u32> {
        let output = node.gpuslice(prefix).arg(&program).arg(&library).succeeds();
        output.split(' ').map(|number| number.parse().unwrap()).collect()
    };
    assert_eq!(run("sim exec --")[0], 0);
    // A fifth of a second is ten kernels, and the bare card runs fifty.
    assert!(matches!(run("run --memory 2Gi --core 20 --")[..], [2, 3..=16]));
}

#[test]
#[ignore = "needs tests/fetch"]
fn a_deep_binding_leads_to_the_hooks_in_the_real_driver_too() {
    let node = Node::empty();
    let mut command = Command::new(node.compile_client("deep"));
    command.env("LD_PRELOAD", node.shim()).env("LD_LIBRARY_PATH", fetched("driver/cuda-compat"));
    let found =
        command.args(["libcuda.so.1", "cuDeviceGetName", "cuMemAlloc_v2", "cuLaunchKernel"]).succeeds();
    assert_eq!(Vec::from_iter(found.lines()), ["shim.so", "shim.so", "libcuda.so.1"]);
}

#[test]
fn work_past_the_gate_is_named_and_an_honest_neighbour_is_not() {
    let node = Node::with("h100");
    let _honest = node.holder("--memory 1Gi --core 20 --name honest", 1);
    let _ungated = node
        .run("--memory 1Gi --core 20 --name past")
        .arg(node.compile_client("escapes"))
        .arg("ungated")
        .background();
    let _outsider = node.gpuslice("sim exec --").args([GPUSLICE, "probe", "hold", "1"]).background();
    eventually("it is named", || {
        node.gpuslice("status").succeeds().contains("! past computes outside its limits on card 0")
    });
    assert!(node.tenants()[0]["slices"][0]["core_ungated_percent"].is_null());
}

#[test]
fn a_child_keeps_its_limits_and_its_card_whatever_environment_it_is_given() {
    let node = Node::with("h100,t4");
    let starter = node.compile_client("starter");
    let tenant = node.open_tenant("--memory 1Gi");
    let ways = "execve large execvpe fexecve execv execvp execl execlp execle vfork posix_spawn posix_spawnp system popen";
    for way in ways.split(' ') {
        let output = tenant.command(&starter).args([way, GPUSLICE, "worker", "greedy", "4096"]).succeeds();
        // On the other card a context is larger, and would leave less.
        assert!(output.contains(r#""held_mib":896"#), "{way}: {output}");
    }
    let script = "export LD_PRELOAD=libm.so.6 GPUSLICE_TENANT=/nowhere; printenv LD_PRELOAD";
    let shims = Vec::from_iter(tenant.shims().map(|shim| shim.display().to_string())).join(":");
    assert_eq!(tenant.command("sh").args(["-c", script]).succeeds(), format!("libm.so.6:{shims}"));
}

#[test]
fn the_quota_holds_when_the_shims_file_is_removed() {
    let mut node = Node::with("h100");
    let tenant = node.open_tenant("--memory 2Gi");
    let is_granted = |mib: &str| tenant.own(&format!("probe hold {mib}")).line() == "true";
    node.daemon = None;
    std::fs::remove_dir_all(node.path("lib")).unwrap();
    assert!(!is_granted("8192"));
    // The new daemon writes a new file, so for a moment a process loads the shim twice.
    node.start("--simulate h100");
    assert!(!is_granted("8192") && is_granted("1200"));
    for shim in tenant.shims() {
        std::fs::remove_file(shim).unwrap();
    }
    eventually("both names are back", || tenant.shims().all(|shim| shim.exists()));
    assert!(!is_granted("8192"));
}

#[test]
fn memory_that_outlives_its_exporter_is_charged_for_as_long_as_it_lives() {
    let node = Node::with("t4");
    let (program, tenant) = (node.compile_client("escapes"), node.open_tenant("--memory 4Gi"));
    let mut sibling = tenant.own("probe puppet");
    let (_, at_start) = sibling.ask("look");
    // Two keep 512 MiB each. An importer has a context too. The audit misses the last 6 MiB of each context.
    for (mode, charge) in [("exporter", 1024), ("importer", 1024 + 2 * 106)] {
        let keepers = [(); 2].map(|()| {
            let mut keeper = tenant.command(&program).arg(mode).stderr(Stdio::null()).background();
            assert_eq!(keeper.line(), "true");
            // Waiting closes its stdin, which its child still reads.
            let stdin = keeper.child.stdin.take();
            keeper.ended();
            (keeper, stdin)
        });
        eventually(mode, || (at_start - sibling.ask("look").1).abs_diff(charge) <= 18);
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert!((at_start - sibling.ask("look").1).abs_diff(charge) <= 18, "{mode}");
        drop(keepers);
        eventually("it is refunded", || sibling.ask("look").1 == at_start);
    }
}

#[test]
fn an_import_is_charged_before_it_is_mapped_and_after_it_is_exported_again() {
    let node = Node::with("t4");
    for mode in ["unmapped", "again"] {
        assert_eq!(
            node.run("--memory 2Gi").arg(node.compile_client("escapes")).arg(mode).succeeds(),
            "3",
            "{mode}"
        );
    }
}

#[test]
fn status_follows_a_descriptor_that_is_all_that_is_left() {
    let node = Node::with("t4");
    let tenant = node.open_tenant("--memory 2Gi");
    let mut keeper = tenant.command(node.compile_client("escapes")).arg("exporter").background();
    assert_eq!(keeper.line(), "true");
    let shows = |mib| node.tenants()[0]["slices"][0]["memory_used_bytes"] == mib * MIB;
    eventually("it is shown", || shows(512));
    std::thread::sleep(std::time::Duration::from_secs(1));
    node.gpuslice("doctor").succeeds();
    keeper.child.stdin = None;
    eventually("it is gone", || shows(0));
}
