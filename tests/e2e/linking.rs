//! How the shim is linked, and how programs reach it.

use crate::declarations::hook_names;
use crate::support::*;
use object::{Object, ObjectSymbol, read::elf::ElfFile64};
use std::collections::BTreeSet;
use std::process::Command;

/// All are in glibc 2.17's `libc.so.6` and in musl. The first four are weak and need not be.
const IMPORTS: &str = "_ITM_deregisterTMCloneTable _ITM_registerTMCloneTable __gmon_start__ __cxa_finalize \
    __cxa_atexit __errno_location abort bcmp clock_gettime dl_iterate_phdr environ __environ free getauxval getpid madvise \
    memcmp memcpy memmove memset mmap posix_memalign pthread_self sigfillset sigprocmask strerror \
    strlen syscall";

const OTHER_EXPORTS: &str = "__asan_default_options __tsan_default_suppressions dlopen dlsym gpuslice_gated_launches \
    execl execle execlp execv execve execveat execvp execvpe fexecve popen posix_spawn posix_spawnp system wordexp \
    clearenv putenv setenv unsetenv";

#[test]
fn the_shim_imports_only_what_every_libc_has_and_exports_only_its_hooks() {
    let shim = ElfFile64::<object::Endianness>::parse(gpuslice_payload::SHIM).unwrap();
    let names = |defined: bool| -> BTreeSet<String> {
        let symbols = shim.dynamic_symbols().filter(|symbol| symbol.is_undefined() != defined);
        symbols.map(|symbol| symbol.name().unwrap().into()).filter(|name: &String| !name.is_empty()).collect()
    };
    let allowed = IMPORTS.split_whitespace().map(String::from).collect();
    assert_eq!(names(false).difference(&allowed).collect::<Vec<_>>(), [""; 0]);
    assert_eq!(
        names(true),
        hook_names().into_iter().chain(OTHER_EXPORTS.split_whitespace().map(String::from)).collect()
    );
    let strings = object::ObjectSection::data(&shim.section_by_name(".dynstr").unwrap()).unwrap();
    let strings: Vec<String> = strings.split(|&byte| byte == 0).map(text).collect();
    assert_eq!(strings.iter().filter(|name| name.contains(".so")).collect::<Vec<_>>(), ["libc.so.6"]);
    for version in strings.iter().filter_map(|name| name.strip_prefix("GLIBC_")) {
        assert!(
            version.split('.').nth(1).is_some_and(|minor| minor.parse::<u32>().unwrap() <= 17),
            "{version}"
        );
    }
}

#[test]
#[ignore = "needs tests/fetch"]
fn every_answer_of_the_real_driver_is_its_own_or_our_hook_for_that_symbol() {
    let node = Node::empty();
    let files = std::fs::read_dir(headers()).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.to_str().unwrap().ends_with("Typedefs.h"));
    let typedefs: String = files.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let questions = typedefs.split(|c: char| !c.is_alphanumeric() && c != '_').filter_map(|word| {
        let (name, version) = word.strip_prefix("PFN_")?.split_once("_v")?;
        Some(format!(
            "{name} {}",
            version.split('_').next()?.parse::<u32>().ok().filter(|version| *version >= 1000)?
        ))
    });
    let questions: BTreeSet<String> =
        questions.chain(["cuNoSuchThing 12000".into(), "cuInit 99000".into()]).collect();
    assert!(questions.len() > 623, "{}", questions.len());
    std::fs::write(node.path("questions"), Vec::from_iter(questions).join("\n")).unwrap();
    let program = node.compile("cc", "tests/e2e/programs/routing.c", &["-ldl"]);
    let answers = |preload: &std::path::Path| {
        let mut command = Command::new(&program);
        command.env("LD_PRELOAD", preload).env("LD_LIBRARY_PATH", fetched("driver/cuda-compat"));
        command.stdin(std::fs::File::open(node.path("questions")).unwrap()).succeeds()
    };
    let (bare, shimmed, hooks) = (answers("".as_ref()), answers(&node.shim()), hook_names());
    assert_eq!(bare.lines().count(), shimmed.lines().count());
    let mut reached = BTreeSet::new();
    for (bare, shimmed) in bare.lines().zip(shimmed.lines()) {
        let symbol = bare.rsplit(' ').next().unwrap();
        let expected = if hooks.contains(symbol) { bare.replace(" driver ", " shim ") } else { bare.into() };
        assert_eq!(shimmed, expected);
        reached.extend(hooks.get(symbol).cloned());
    }
    let unreached = hooks.difference(&reached).filter(|name| name.starts_with("cu"));
    assert_eq!(unreached.collect::<Vec<_>>(), [""; 0], "hooks that no answer led to");
}

#[test]
#[ignore = "needs a build under deploy/toolchain, and tests/fetch"]
fn the_whole_binary_runs_on_glibc_2_17() {
    let (mut node, libraries) = (Node::empty(), old_glibc().join("lib64"));
    let (home, search) = (node.home.path().to_owned(), [libraries.clone(), fetched("old-libgcc/lib")]);
    let gpuslice = |words: &str| {
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(std::env::join_paths(&search).unwrap());
        command.arg(GPUSLICE).args(words.split(' ')).env("GPUSLICE_HOME", &home);
        command
    };
    assert!(gpuslice("--version").succeeds().starts_with("gpuslice "));
    node.daemon = Some(gpuslice("daemon --simulate t4").stderr(std::process::Stdio::null()).background());
    eventually("the daemon answers", || gpuslice("status").finish().status.success());
    assert_eq!(gpuslice("run --memory 1Gi -- echo in").succeeds(), "in");
}
