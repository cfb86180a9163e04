//! The shim's own calls of the driver and of NVML, and theirs of the shim.

use crate::support::*;
use std::process::Command;

#[test]
fn a_correct_program_causes_no_failing_call_where_one_could_be_seen() {
    for (card, watcher) in [("t4@595", None), ("t4", Some(("CUDA_LOG_FILE", "stderr")))] {
        let node = Node::with(card);
        let program = node.compile_client("manners");
        node.run("--memory 1Gi --core 50").arg(program).arg("correct").envs(watcher).succeeds();
        assert_eq!(node.board().failed_calls(), 0, "{card}");
    }
}

#[test]
fn nvmls_old_count_works_in_a_tenant_with_fewer_cards_than_the_host() {
    let node = Node::with("t4,t4");
    assert_eq!(node.run("--memory 1Gi").arg(node.compile_client("manners")).arg("count").succeeds(), "0 1");
}

#[test]
#[ignore = "needs root and tests/fetch"]
fn the_real_nvml_keeps_its_inner_calls_to_itself_and_answers_as_it_does_bare() {
    let node = Node::overbooked("t4", 20);
    let program = node.compile_client("real_nvml");
    let real = [fetched("driver/cuda-compat"), fetched("debian/usr/lib/x86_64-linux-gnu/nvidia/current")];
    let path = format!("LD_LIBRARY_PATH={}", std::env::join_paths(real).unwrap().display());
    let ask = |mut command: Command, flags: i32| {
        // As root, NVML would make device nodes in the machine's own /dev.
        command.args(["unshare", "--mount", "sh", "-c", "mount -t tmpfs none /dev && exec env \"$@\"", "sh"]);
        let shown = command.arg(&path).arg(&program).arg(flags.to_string()).succeeds();
        let (results, counts) = shown.split_once('\n').unwrap();
        (results.to_string(), Vec::from_iter(counts.split(' ').map(|count| count.parse::<u32>().unwrap())))
    };
    let (bare, counts) = ask(Command::new("env"), 0);
    assert_eq!(counts, [0, 0, 0]);
    for (options, has_stubs) in [("--memory 1Gi", 0), ("--memory 1Gi --suspendable", 1)] {
        for flags in [0, nix::libc::RTLD_DEEPBIND] {
            let (results, counts) = ask(node.run(options), flags);
            assert_eq!((&results, &counts[1..]), (&bare, &[0, has_stubs][..]), "{options} {flags}");
            assert!(flags != 0 || counts[0] > 0, "the loader no longer binds NVML to the shim");
        }
    }
}

#[test]
#[ignore = "needs tests/fetch"]
fn the_simulator_has_every_public_name_and_names_an_unmodelled_one_once() {
    let node = Node::with("t4@595");
    let script = r#"
import ctypes, glob, re, sys
cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
typedefs = "".join(open(path).read() for path in glob.glob(sys.argv[1] + "/*Typedefs.h"))
asked = set(re.findall(r"PFN_(cu[A-Za-z0-9]+)_v(\d{4,5})\b", typedefs))
def has(driver, name, version):
    found = ctypes.c_void_p()
    driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), int(version), ctypes.c_uint64(0), None)
    return bool(found.value)
real = ctypes.CDLL(sys.argv[2])
asked = [question for question in asked if has(real, *question)]
assert not [question for question in asked if not has(cuda, *question)]
declared = re.findall(r"DECLDIR \*?(nvml\w+)\(", open(sys.argv[1] + "/nvml.h").read())
assert all(hasattr(nvml, name) for name in declared)
print(len(asked) > 500, len(declared) > 350, cuda.cuGLInit(), cuda.cuGLInit(), nvml.nvmlDeviceGetFanSpeed())
"#;
    let mut command = node.gpuslice("sim exec -- python3 -c");
    let quiet = command.arg(script).arg(headers()).arg(fetched("driver/cuda-compat/libcuda.so.1")).finish();
    assert_eq!([text(&quiet.stdout), text(&quiet.stderr)], ["True True 801 801 3", ""]);
    let said = text(&command.env("GPUSLICE_NAME_UNSUPPORTED", "1").finish().stderr);
    assert_eq!(said, "gpuslice: cuGLInit is not simulated\ngpuslice: nvmlDeviceGetFanSpeed is not simulated");
}
