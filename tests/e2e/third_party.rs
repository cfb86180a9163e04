//! Other people's programs, unmodified, in a slice.

use crate::support::*;
use serde_json::Value;
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

const SLICE: &str = "--suspendable --name job --memory 4Gi --core 5";

fn node() -> Node {
    Node::overbooked("h100 --policy fixed", 20)
}

/// The percentage of the time for which the card itself worked during `action`.
fn busy_percent(node: &Node, action: impl FnOnce()) -> f64 {
    let board = node.board();
    let busy = || board.card(0, |card| card.timeline.busy_total());
    let began = Instant::now();
    let before = busy();
    action();
    (busy() - before) as f64 * 100.0 / began.elapsed().as_nanos() as f64
}

/// Each of these programs takes far more than that where nothing holds it back.
#[track_caller]
fn assert_paced(node: &Node, percent: f64) {
    assert!((1.0..7.5).contains(&percent), "it got {percent} of 5");
    assert!(node.tenants()[0]["slices"][0]["throttled_seconds"].as_f64() > Some(0.5));
}

fn ask(program: &mut Background, question: &str) -> Value {
    program.tell(question);
    program.json()
}

/// Returns the card's size as the library has it, and whether its data survived a suspension.
fn use_library(library: &str, own_error: &str) -> [Value; 2] {
    let node = node();
    let mut command = node.run(SLICE);
    command.arg(fetched("programs/bin/python")).arg(project("tests/e2e/third_party/compute.py")).arg(library);
    command.env("DEV", "CUDA:PTX").env("HOME", node.home.path()).env_remove("PYTHONPATH");
    let mut program = command.background();
    assert_eq!(program.json(), true);
    let error = ask(&mut program, "too much");
    assert!(error.as_str().is_some_and(|error| error.contains(own_error)), "{error}");
    assert_paced(&node, busy_percent(&node, || assert_eq!(ask(&mut program, "work"), true)));
    node.gpuslice("suspend job").succeeds();
    assert_eq!(node.board().card(0, |card| card.used()), 0);
    let answers = ["total", "data"].map(|question| ask(&mut program, question));
    assert_eq!(node.suspension("job")["moves_in"]["count"], 1);
    answers
}

#[test]
#[ignore = "needs tests/fetch"]
fn tinygrad() {
    assert_eq!(use_library("tinygrad", "MemoryError"), [Value::from(4096), true.into()]);
}

#[test]
#[ignore = "needs tests/fetch"]
fn numba() {
    assert_eq!(use_library("numba", "CUDA_ERROR_OUT_OF_MEMORY"), [Value::from(4096), true.into()]);
}

#[test]
#[ignore = "needs tests/fetch"]
fn drjit() {
    assert_eq!(use_library("drjit", "jit_malloc(): out of memory"), [Value::Null, true.into()]);
}

#[test]
#[ignore = "needs tests/fetch"]
fn taichi() {
    assert_eq!(use_library("taichi", "RuntimeError"), [Value::Null, Value::Null]);
}

/// Takes frames of 8 by 8 grey dots from stdin to the card, and scales them there.
fn scaling(node: &Node, slice: &str, side: u32) -> Command {
    let mut command = node.run(slice);
    let input = "ffmpeg -v error -init_hw_device cuda -probesize 32 -f rawvideo -pix_fmt gray -s 8x8 -i -";
    command
        .args(input.split(' '))
        .arg("-vf")
        .arg(format!("format=yuv444p,hwupload,scale_cuda={side}:{side}"));
    command.args("-f null -progress - -".split(' '));
    command
}

#[test]
#[ignore = "needs ffmpeg"]
fn ffmpeg() {
    let node = node();
    let frame = "x".repeat(63);
    let mut program = scaling(&node, SLICE, 4096).background();
    let mut scale = |frames: u32| {
        let busy = || node.board().card(0, |card| card.timeline.busy_total());
        (0..frames).for_each(|_| program.tell(&frame));
        let mut last = busy();
        eventually("it works", || busy() > last);
        eventually("it rests", || {
            std::thread::sleep(std::time::Duration::from_millis(500));
            std::mem::replace(&mut last, busy()) == last
        });
    };
    assert_paced(&node, busy_percent(&node, || scale(60)));
    node.gpuslice("suspend job").succeeds();
    assert_eq!(node.board().card(0, |card| card.used()), 0);
    scale(10);
    program.child.stdin = None;
    let progress =
        Vec::from_iter(std::iter::repeat_with(|| program.line()).take_while(|line| !line.is_empty()));
    assert!(progress.contains(&"frame=70".into()) && program.ended().success(), "{progress:?}");

    let mut greedy = scaling(&node, "--memory 1Gi", 16_000);
    let mut greedy = greedy.stderr(Stdio::piped()).background();
    greedy.tell(&frame);
    greedy.child.stdin = None;
    let mut said = String::new();
    greedy.child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert!(said.contains("cuMemAlloc(&data, size) failed") && greedy.ended().code() == Some(1), "{said}");
}

/// A busy slice of 4 GiB at 25, beside a busier neighbour. Returns its first process too.
fn busy_tenant(node: &Node) -> (OpenTenant, [Background; 2]) {
    let tenant = node.open_tenant("--memory 4Gi --core 25");
    let mut workers =
        [tenant.own("worker load mid"), node.own("--memory 20Gi --core 70", "worker load long").background()];
    workers.iter_mut().for_each(|worker| _ = share(worker));
    (tenant, workers)
}

/// A slow machine only does less work.
#[track_caller]
fn assert_own_use(word: &str, screen: &str) {
    let percent: u32 = word.trim_end_matches('%').parse().expect(screen);
    assert!((10..=30).contains(&percent), "{screen}");
}

#[test]
#[ignore = "needs tests/fetch"]
fn nvitop() {
    let node = node();
    let (tenant, [own, neighbour]) = busy_tenant(&node);
    let mut command = tenant.command("python3");
    let output =
        command.args(["-m", "nvitop", "-1", "--ascii"]).env("PYTHONPATH", fetched("python")).finish();
    let screen = text(&output.stdout);
    assert_eq!(text(&output.stderr), "");
    let row = |worker: &Background| {
        screen.lines().find(|line| line.contains(&format!(" {} C ", worker.child.id())))
    };
    assert!(screen.contains("/ 4096MiB") && row(&neighbour).is_none(), "{screen}");
    let mut cells = row(&own).expect(&screen).split_whitespace().skip_while(|cell| !cell.ends_with("MiB"));
    assert_own_use(cells.nth(1).unwrap(), &screen);
}

#[test]
#[ignore = "needs tests/fetch"]
fn nvtop() {
    let node = node();
    let (tenant, [own, neighbour]) = busy_tenant(&node);
    let mut command = tenant.command("sh");
    command
        .args(["-c", "(sleep 2; echo q) | script -qc \"$0\" /dev/null"])
        .arg(fetched("debian/usr/bin/nvtop"));
    command.envs([("TERM", "vt100"), ("COLUMNS", "120"), ("LINES", "30")]).env("HOME", node.home.path());
    let screen = command.succeeds();
    // Each piece but the first begins with the rest of an escape sequence.
    let pieces = screen
        .split('\x1b')
        .filter_map(|piece| piece.split_once(|letter: char| letter.is_ascii_alphabetic()));
    let words = Vec::from_iter(
        pieces.flat_map(|(_, shown)| shown.split([' ', '\x0f'])).filter(|word| !word.is_empty()),
    );
    let row = |worker: &Background| words.iter().position(|word| *word == worker.child.id().to_string());
    assert!(words.concat().contains("/4.000Gi") && row(&neighbour).is_none(), "{words:?}");
    let cells = &words[row(&own).expect(&screen)..];
    assert_own_use(cells.iter().find(|cell| cell.ends_with('%')).unwrap(), &screen);
}

#[test]
#[ignore = "needs tests/fetch"]
fn a_program_that_needs_the_cuda_runtime_is_told_why_it_cannot_run() {
    let node = Node::with("t4");
    let script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cudaFree(None))";
    let runtime = headers().with_file_name("lib/libcudart.so.13");
    let output = node.run("--memory 1Gi").args(["python3", "-c", script]).arg(runtime).finish();
    let said = text(&output.stderr);
    assert_eq!(text(&output.stdout), "801");
    assert!(said.contains("needs the CUDA runtime") && said.lines().count() == 1, "{said}");
}
