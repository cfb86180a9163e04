use gpuslice_sim::{BOARD_FILE, Board, Quirks};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const GPUSLICE: &str = env!("CARGO_BIN_EXE_gpuslice");
pub const MIB: u64 = 1 << 20;

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn fetched(path: &str) -> PathBuf {
    let path = project("target/fetched").join(path);
    assert!(path.exists(), "{path:?} is missing; run tests/fetch");
    path
}

pub fn old_glibc() -> PathBuf {
    project("target/sysroot/x86_64-conda-linux-gnu/sysroot").canonicalize().expect("run deploy/toolchain")
}

pub fn headers() -> PathBuf {
    fetched("headers/nvidia/cu13/include")
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(30), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().into()
}

pub trait Run {
    /// As `output`, with a deadline.
    fn finish(&mut self) -> Output;
    /// Its stdout, once it has succeeded.
    fn succeeds(&mut self) -> String;
    /// Its one line on stderr, once it has failed.
    fn refuses(&mut self) -> String;
    fn background(&mut self) -> Background;
}

impl Run for Command {
    #[track_caller]
    fn finish(&mut self) -> Output {
        let (words, (done, outcome)) = (format!("{self:?}"), mpsc::channel());
        let mut command = std::mem::replace(self, Command::new(""));
        std::thread::spawn(move || done.send((command.output(), command)).is_ok());
        let Ok((output, command)) = outcome.recv_timeout(Duration::from_secs(600)) else {
            panic!("{words} did not end")
        };
        *self = command;
        output.unwrap()
    }

    #[track_caller]
    fn succeeds(&mut self) -> String {
        let Output { status, stdout, stderr } = self.finish();
        assert!(status.success(), "{self:?}: {status}\n{}\n{}", text(&stdout), text(&stderr));
        text(&stdout)
    }

    #[track_caller]
    fn refuses(&mut self) -> String {
        let Output { status, stdout, stderr } = self.finish();
        let line = text(&stderr);
        assert!(!status.success() && stdout.is_empty(), "{self:?}: {status}\n{}", text(&stdout));
        assert!(line.starts_with("gpuslice: ") && line.lines().count() == 1, "{self:?}: {line}");
        line
    }

    fn background(&mut self) -> Background {
        let mut child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Background { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }
}

pub struct Background {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Background {
    #[track_caller]
    pub fn line(&mut self) -> String {
        if self.stdout.buffer().is_empty() {
            let mut output = [PollFd::new(self.stdout.get_ref().as_fd(), PollFlags::POLLIN)];
            assert_eq!(poll(&mut output, 60_000u16), Ok(1), "no line came for a minute");
        }
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim().into()
    }

    #[track_caller]
    pub fn ended(&mut self) -> ExitStatus {
        eventually("it ends", || !self.is_running());
        self.child.wait().unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn json(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Gives a puppet a command. Returns whether it succeeded, and the MiB that it then sees free.
    pub fn ask(&mut self, command: &str) -> (bool, u64) {
        self.tell(command);
        serde_json::from_str(&self.line()).expect(command)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Returns once the process is a zombie, whose memory still lingers on the card.
    pub fn end_unreaped(&self, signal: Signal) {
        self.signal(signal);
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
        eventually("it ends", || waitid(Id::Pid(self.pid()), flags).unwrap().pid().is_some());
    }

    pub fn stop(&self) {
        self.signal(Signal::SIGSTOP);
        waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub struct OpenTenant {
    _first: Background,
    environment: [(&'static str, String); 3],
}

impl OpenTenant {
    pub fn folder(&self) -> &Path {
        self.environment[2].1.as_ref()
    }

    pub fn shims(&self) -> impl Iterator<Item = &Path> {
        self.environment[0].1.split(':').map(Path::new)
    }

    /// One of the binary's own workers or probes.
    pub fn own(&self, words: &str) -> Background {
        self.command(GPUSLICE).args(words.split(' ')).stderr(Stdio::null()).background()
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.environment.clone()).env_remove("CUDA_VISIBLE_DEVICES");
        command
    }
}

/// A state folder, usually with a simulating daemon in it.
pub struct Node {
    pub daemon: Option<Background>,
    pub home: TempDir,
}

impl Node {
    pub fn empty() -> Self {
        Self { daemon: None, home: tempfile::tempdir().unwrap() }
    }

    pub fn with(cards: &str) -> Self {
        let mut node = Self::empty();
        node.start(&format!("--simulate {cards}"));
        node
    }

    /// With this text as its settings file.
    pub fn configured(settings: &str) -> Self {
        let mut node = Self::empty();
        std::fs::write(node.path("config.toml"), settings).unwrap();
        node.start_configured();
        node
    }

    pub fn start_configured(&mut self) {
        let [settings, specs] = ["config.toml", "cdi"].map(|name| self.path(name).display().to_string());
        self.start(&format!("--config {settings} --cdi-folder {specs}"));
    }

    pub fn start(&mut self, options: &str) {
        self.daemon = None;
        self.daemon = Some(self.gpuslice(&format!("daemon {options}")).stderr(Stdio::null()).background());
        eventually("the daemon answers", || self.gpuslice("status").finish().status.success());
    }

    pub fn gpuslice(&self, words: &str) -> Command {
        let mut command = Command::new(GPUSLICE);
        command
            .env("GPUSLICE_HOME", self.home.path())
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env_remove("LD_LIBRARY_PATH");
        command.args(words.split_whitespace());
        command
    }

    /// Starts the daemon behind a command such as `prlimit`, with its log as given.
    pub fn start_behind(&mut self, prefix: &str, options: &str, log: Stdio) {
        let mut words = prefix.split(' ').chain([GPUSLICE, "daemon"]).chain(options.split(' '));
        let mut daemon = Command::new(words.next().unwrap());
        self.daemon =
            Some(daemon.args(words).env("GPUSLICE_HOME", self.home.path()).stderr(log).background());
        eventually("the daemon answers", || self.gpuslice("status").finish().status.success());
    }

    /// Lets other users in, and gives them a binary: the build folder may be closed to them.
    pub fn open_up(&self) -> PathBuf {
        std::fs::set_permissions(self.home.path(), PermissionsExt::from_mode(0o755)).unwrap();
        // `cp`, since a file that this process wrote may be busy.
        Command::new("cp").arg(GPUSLICE).arg(self.path("gpuslice")).succeeds();
        self.path("gpuslice")
    }

    /// As `gpuslice`. `open_up` must have been called.
    pub fn as_user(&self, uid: u32, words: &str) -> Command {
        let mut command = Command::new(self.path("gpuslice"));
        command.args(words.split(' ')).uid(uid).gid(uid).current_dir("/");
        command.env("GPUSLICE_HOME", self.home.path()).env_remove("CUDA_VISIBLE_DEVICES");
        command
    }

    /// `gpuslice run`, up to the command.
    pub fn run(&self, options: &str) -> Command {
        self.gpuslice(&format!("run {options} --"))
    }

    /// One of the binary's own workers or probes, in a slice.
    pub fn own(&self, options: &str, words: &str) -> Command {
        let mut command = self.run(options);
        command.arg(GPUSLICE).args(words.split_whitespace());
        command
    }

    /// A tenant that has been admitted and does nothing.
    pub fn idler(&self, options: &str) -> Background {
        let mut tenant = self.run(options).args(["sh", "-c", "echo in; exec cat"]).background();
        assert_eq!(tenant.line(), "in", "{options}");
        tenant
    }

    /// A tenant with a context and `mib` more.
    pub fn holder(&self, options: &str, mib: u64) -> Background {
        let mut tenant = self.own(options, &format!("probe hold {mib}")).background();
        assert_eq!(tenant.line(), "true", "{options}");
        tenant
    }

    /// With moves that are so many times as fast as on a card.
    pub fn overbooked(cards: &str, checkpoint_speedup: u32) -> Self {
        let node = Self::with(&format!("{cards} --overbook 5"));
        node.board().set_quirks(Quirks { checkpoint_speedup, instant_contexts: true, ..Quirks::default() });
        node
    }

    /// A suspendable tenant with so many GiB, of which it holds all but one.
    pub fn notebook(&self, name: &str, gib: u64) -> Background {
        let options = format!("--suspendable --name {name} --memory {gib}Gi");
        let mut tenant = self.own(&options, &format!("worker notebook {}", (gib - 1) << 10)).background();
        assert_eq!(tenant.line(), "true", "{name}");
        tenant
    }

    pub fn suspension(&self, name: &str) -> Value {
        self.tenants().into_iter().find(|tenant| tenant["name"] == name).unwrap()["suspension"].clone()
    }

    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) {
        eventually(&format!("{name} is {state}"), || self.suspension(name)["state"] == state);
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.gpuslice("status --json").succeeds()).unwrap()
    }

    pub fn tenants(&self) -> Vec<Value> {
        self.status()["tenants"].as_array().unwrap().clone()
    }

    pub fn simulator(&self) -> PathBuf {
        self.status()["simulator"].as_str().unwrap().into()
    }

    pub fn board(&self) -> Board {
        Board::open(&self.simulator().join(BOARD_FILE)).unwrap()
    }

    /// A tenant that does nothing, and to which more processes can be added.
    pub fn open_tenant(&self, options: &str) -> OpenTenant {
        let script =
            "for name in LD_PRELOAD LD_LIBRARY_PATH GPUSLICE_TENANT; do printenv $name; done; exec cat";
        let mut first = self.run(options).args(["sh", "-c", script]).background();
        let environment =
            ["LD_PRELOAD", "LD_LIBRARY_PATH", "GPUSLICE_TENANT"].map(|name| (name, first.line()));
        OpenTenant { _first: first, environment }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Compiles a C file of the project into the state folder.
    pub fn compile(&self, compiler: &str, source: &str, flags: &[&str]) -> PathBuf {
        let output = self.path(&format!("{}-{compiler}", Path::new(source).file_stem().unwrap().display()));
        Command::new(compiler).arg("-O1").arg(project(source)).arg("-o").arg(&output).args(flags).succeeds();
        output
    }

    /// One of the programs that load the driver by themselves.
    pub fn compile_client(&self, name: &str) -> PathBuf {
        self.compile("cc", &format!("tests/e2e/programs/{name}.c"), &["-std=gnu17", "-ldl", "-lpthread"])
    }

    /// The same file's other half, as a shared library.
    pub fn compile_library(&self, name: &str, flags: &[&str]) -> PathBuf {
        let flags = [&["-std=gnu17", "-DLIBRARY", "-shared", "-fPIC", "-ldl"], flags].concat();
        let library = self.path(&format!("lib{name}.so"));
        std::fs::rename(self.compile("cc", &format!("tests/e2e/programs/{name}.c"), &flags), &library)
            .unwrap();
        library
    }

    /// As `compile`, with NVIDIA's headers and linked to the driver by name.
    pub fn compile_cuda(&self, source: &str) -> PathBuf {
        let (include, libraries) =
            (format!("-I{}", headers().display()), format!("-L{}", self.simulator().display()));
        self.compile("cc", source, &[&include, &libraries, "-lcuda", "-lpthread", "-ldl"])
    }

    /// The shim as a file, for use without a daemon.
    pub fn shim(&self) -> PathBuf {
        let path = self.path("shim.so");
        if !path.exists() {
            std::fs::write(&path, gpuslice_payload::SHIM).unwrap();
        }
        path
    }
}

/// The percentage of the card that a `load` worker gets over its next two seconds of reports.
pub fn share(worker: &mut Background) -> f64 {
    let mut report = || {
        let report = worker.json();
        ["at", "work"].map(|key| report[key].as_f64().unwrap())
    };
    let began = gpuslice_daemon::now() as f64;
    let first = std::iter::repeat_with(&mut report).find(|[at, _]| *at >= began).unwrap();
    let last = std::iter::repeat_with(&mut report)
        .find(|[at, work]| *at >= first[0] + 2e9 && *work > first[1] || *at > began + 20e9)
        .unwrap();
    // The simulated card does 15 rounds in a microsecond.
    (last[1] - first[1]) / 15.0 * 1e3 / (last[0] - first[0]) * 100.0
}

/// A slow machine only does less work, so the lower bound is generous: it tells a share from starvation.
#[track_caller]
pub fn assert_held(worker: &mut Background, due: f64, what: &str) {
    let got = share(worker);
    assert!((due / 2.0..=due * 1.2 + 3.0).contains(&got), "{what} got {got} of {due}");
}
