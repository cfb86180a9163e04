//! The shim's declarations, read from its source and held against NVIDIA's headers by a C compiler.

use crate::support::*;
use std::collections::BTreeSet;
use std::{fs, process::Command};

const HOOK_FILES: [&str; 4] = ["hooks/compute.rs", "hooks/lookups.rs", "hooks/memory.rs", "hooks/nvml.rs"];

struct Declaration {
    name: String,
    types: Vec<String>,
}

/// Every `fn a | b(x: T, ..)` that names a function of the driver or of NVML.
fn declarations(file: &str) -> Vec<Declaration> {
    let source = fs::read_to_string(project("shim/src").join(file)).unwrap();
    let declared =
        source.split("\n    fn ").skip(1).filter(|rest| rest.starts_with("cu") || rest.starts_with("nvml"));
    let parse = |rest: &str| {
        let (names, arguments) = rest.split_once(')').unwrap().0.split_once('(').unwrap();
        let types: Vec<String> =
            arguments.split(',').filter_map(|argument| Some(c_type(argument.split_once(':')?.1))).collect();
        names
            .split('|')
            .map(|name| Declaration { name: name.trim().into(), types: types.clone() })
            .collect::<Vec<_>>()
    };
    declared.flat_map(parse).collect()
}

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    let inside = |wrapper| rust.strip_prefix(wrapper).and_then(|rest: &str| rest.strip_suffix('>'));
    if let Some(target) = inside("Ptr<").or(rust.strip_prefix("*mut ")) {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = inside("Const<").or(rust.strip_prefix("*const ")) {
        return format!("{} const *", c_type(target));
    }
    match rust {
        "usize" => "size_t".into(),
        "c_ulonglong" => "unsigned long long".into(),
        _ => rust.replace("c_u", "unsigned ").replace("c_", ""),
    }
}

pub fn hook_names() -> BTreeSet<String> {
    HOOK_FILES.into_iter().flat_map(declarations).map(|declaration| declaration.name).collect()
}

/// The fields that the shim reads, by the offsets of its own structures.
const LAYOUTS: &str = "
    _Static_assert(offsetof(CUlaunchConfig, hStream) == 32, \"\");
    _Static_assert(offsetof(CUDA_LAUNCH_PARAMS, hStream) == 40 && sizeof(CUDA_LAUNCH_PARAMS) == 56, \"\");
    _Static_assert(offsetof(CUmemPoolProps, location) == 8 && offsetof(CUmemAllocationProp, location) == 8, \"\");
    _Static_assert(offsetof(CUDA_MEMCPY2D, srcMemoryType) == 16 && offsetof(CUDA_MEMCPY2D, dstDevice) == 88, \"\");
    _Static_assert(offsetof(CUDA_MEMCPY3D, srcMemoryType) == 32 && offsetof(CUDA_MEMCPY3D, dstDevice) == 136, \"\");
    _Static_assert(offsetof(CUDA_MEMCPY2D, WidthInBytes) == 112 && offsetof(CUDA_MEMCPY3D, WidthInBytes) == 176, \"\");
    _Static_assert(offsetof(CUDA_MEMCPY3D_PEER, dstDevice) == 136 && offsetof(CUDA_MEMCPY3D_PEER, Depth) == 192, \"\");
    _Static_assert(offsetof(CUDA_ARRAY_DESCRIPTOR, Format) == 16 && offsetof(CUDA_ARRAY3D_DESCRIPTOR, Flags) == 32, \"\");
    _Static_assert(sizeof(CUmemAllocationProp) == 32 && offsetof(CUgraphNodeParams, type) == 0, \"\");
    _Static_assert(sizeof(nvmlMemory_t) == 24 && offsetof(nvmlMemory_v2_t, used) == 32, \"\");
    _Static_assert(sizeof(nvmlProcessInfo_v1_t) == 16 && sizeof(nvmlProcessUtilizationSample_t) == 32, \"\");
    _Static_assert(offsetof(nvmlProcessInfo_t, usedGpuMemory) == 8 && sizeof(nvmlProcessInfo_t) == 24, \"\");
";

#[test]
#[ignore = "needs tests/fetch"]
fn every_signature_matches_the_header() {
    let all: Vec<Declaration> = HOOK_FILES
        .into_iter()
        .chain(["driver/calls.rs", "driver/kernels.rs", "driver/nvml.rs"])
        .flat_map(declarations)
        .collect();
    assert!(all.len() > 150, "{}", all.len());
    let mut program =
        "#define __CUDA_API_VERSION_INTERNAL\n#define NVML_NO_UNVERSIONED_FUNC_DEFS\n".to_string();
    program += &format!("#include <stddef.h>\n#include <cuda.h>\n#include <nvml.h>\n{LAYOUTS}");
    for Declaration { name, types } in all {
        let result = if name.starts_with("cu") { "CUresult" } else { "nvmlReturn_t" };
        let types = if types.is_empty() { "void".into() } else { types.join(", ") };
        program += &format!(
            "#undef {name}\n_Static_assert(__builtin_types_compatible_p(typeof({name}), {result}({types})), \"{name}\");\n"
        );
    }
    let node = Node::empty();
    fs::write(node.path("check.c"), program).unwrap();
    Command::new("cc")
        .args(["-fsyntax-only", "-w", "-I"])
        .arg(headers())
        .arg(node.path("check.c"))
        .succeeds();
}

#[test]
#[ignore = "needs tests/fetch"]
fn the_kernels_assemble() {
    let (node, ptxas) = (Node::empty(), fetched("ptxas/nvidia/cuda_nvcc/bin/ptxas"));
    for card in ["sm_70", "sm_90"] {
        Command::new(&ptxas)
            .args(["-arch", card, "-o"])
            .arg(node.path("out"))
            .arg(project("crates/bench/src/kernels.ptx"))
            .succeeds();
    }
}
