//! A blocking client of the admin API.

use crate::api::application::{Application, Tenure};
use crate::api::{self, admin_client::AdminClient};
use crate::environment::leave_slice;
use crate::error::{Error, OnPath};
use crate::home::{Home, SOCKET};
use gpuslice_allocation::Change;
use gpuslice_timeshare::Policy;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{AccessFlags, access};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::thread;
use std::time::{Duration, Instant};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

const RETRY: Duration = Duration::from_millis(10);
/// A daemon that was started just before us, as in `gpuslice daemon &`, may not have begun yet.
const HEAD_START: Duration = Duration::from_millis(500);
/// NVML can take many seconds to wake the cards.
const LONGEST_START: Duration = Duration::from_secs(60);
const REPEAT_PAUSE: Duration = Duration::from_millis(50);
const DAEMON_CHECK: Duration = Duration::from_secs(5);
const LONGEST_CALL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Client {
    home: Home,
    /// The longest wait for one answer.
    patience: Duration,
}

fn is_listening(home: &Home) -> Result<bool, Error> {
    match home.socket(SOCKET).and_then(|socket| UnixStream::connect(socket.path)) {
        Ok(_) => Ok(true),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(false),
        Err(cause) => Err(cause).on("reach the daemon in", home.path()),
    }
}

/// Waits for `at_least`, and then for as long as some daemon is starting.
fn wait_for_daemon(home: &Home, at_least: Duration) -> Result<bool, Error> {
    let began = Instant::now();
    while !is_listening(home)? {
        if began.elapsed() >= LONGEST_START || (began.elapsed() >= at_least && !home.has_daemon()) {
            return Ok(false);
        }
        thread::sleep(RETRY);
    }
    Ok(true)
}

/// The daemon detaches itself, and leaves a minute after its last tenant.
fn spawn_daemon(home: &Home) -> Result<Child, Error> {
    let program = std::env::current_exe().on("find", "gpuslice".as_ref())?;
    let mut command = Command::new(&program);
    leave_slice(&mut command);
    command.args(["daemon", "--detach"]).env(Home::VARIABLE, home.path()).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().on("start", &program)
}

/// Repeats a call while the daemon is closing. The call must do no harm if the daemon gets it twice.
fn repeated<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(Error::Closing) if began.elapsed() < LONGEST_START => thread::sleep(REPEAT_PAUSE),
            answer => return answer,
        }
    }
}

/// Sleeps until a waiting job should ask again. Returns false at the deadline.
fn sleep_in_queue(home: &Home, wake: &Path, deadline: Option<Instant>) -> bool {
    let Ok(fifo) = std::fs::File::options().read(true).write(true).open(wake) else {
        thread::sleep(Duration::from_millis(1));
        return deadline.is_none_or(|deadline| Instant::now() < deadline);
    };
    loop {
        let left =
            deadline.map_or(DAEMON_CHECK, |deadline| deadline.saturating_duration_since(Instant::now()));
        let millis = left.min(DAEMON_CHECK).as_millis() as u16;
        let is_woken = poll(&mut [PollFd::new(fifo.as_fd(), PollFlags::POLLIN)], millis) == Ok(1);
        // A restarted daemon finds the job's file by itself. So a job that is not woken asks again only if that
        // file is gone, or if it has to start a daemon.
        let has_no_daemon = || !home.is_locked() && !home.expects_daemon();
        if is_woken || !crate::files::leads_to(wake, &fifo) || has_no_daemon() {
            return true;
        }
        if left < DAEMON_CHECK && deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return false;
        }
    }
}

fn error_of(status: Status) -> Error {
    // A status with a source comes from the connection, and not from the daemon.
    let is_broken = std::error::Error::source(&status).is_some();
    if is_broken || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled) {
        Error::Closing
    } else if status.metadata().contains_key(api::RETRY_METADATA) {
        Error::NoRoomNow(status.message().into())
    } else {
        Error::Remote(status.message().into())
    }
}

impl Client {
    fn at(home: &Home) -> Self {
        Self { home: home.clone(), patience: LONGEST_CALL }
    }

    pub fn connect(home: &Home) -> Result<Self, Error> {
        let found = wait_for_daemon(home, HEAD_START)?;
        match found {
            true => Ok(Self::at(home)),
            false if home.is_system() && home.is_set_up() => Err(Error::NoSystemDaemon),
            false => Err(Error::NoDaemon(home.path().into())),
        }
    }

    /// Only root can start the machine's daemon, so others wait for it, at most until the `deadline`.
    fn connect_or_start(home: &Home, deadline: Option<Instant>) -> Result<Self, Error> {
        // A daemon that is being started or restarted by hand, perhaps with other settings, goes first.
        while home.expects_daemon() && !is_listening(home)? {
            thread::sleep(RETRY);
        }
        if wait_for_daemon(home, HEAD_START)? {
            return Ok(Self::at(home));
        }
        if home.is_system() && access(home.path(), AccessFlags::W_OK) == Err(nix::errno::Errno::EACCES) {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| eprintln!("gpuslice: waiting for the machine's daemon, which does not run"));
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let is_back = wait_for_daemon(home, left.unwrap_or(LONGEST_START))?;
            return if is_back { Ok(Self::at(home)) } else { Err(Error::NoSystemDaemon) };
        }
        let output = spawn_daemon(home)?.wait_with_output().on("start a daemon in", home.path())?;
        if wait_for_daemon(home, Duration::ZERO)? {
            return Ok(Self::at(home));
        }
        let errors = String::from_utf8_lossy(&output.stderr);
        let reason = errors.lines().last().unwrap_or("the daemon did not start");
        Err(Error::Remote(reason.trim_start_matches("gpuslice: ").into()))
    }

    #[tokio::main(flavor = "current_thread")]
    async fn call<T>(
        &self,
        call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        let socket = self.home.socket(SOCKET).map_err(|_| Error::Closing)?;
        let endpoint = Endpoint::try_from(format!("unix://{}", socket.path)).map_err(|_| Error::Closing)?;
        let reply = async {
            let channel = endpoint.connect().await.map_err(|_| Error::Closing)?;
            call(AdminClient::new(channel)).await.map(Response::into_inner).map_err(error_of)
        };
        tokio::time::timeout(self.patience, reply)
            .await
            .map_err(|_| Error::Silent(self.home.path().into()))?
    }

    /// Starts a daemon if none runs. The request is repeated until one has answered, and books only once.
    /// `on_wait` is given the reason if it joins the queue, where it stays for `longest_wait` or else for good.
    pub fn book(
        home: &Home,
        mut application: Application,
        tenure: Tenure,
        longest_wait: Option<Duration>,
        on_wait: impl Fn(&str),
    ) -> Result<(Self, api::AdmitResponse), Error> {
        application.request_id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
        let request = api::AdmitRequest::from(application);
        let mut has_waited = false;
        let deadline = longest_wait.and_then(|longest| Instant::now().checked_add(longest));
        let ask = || {
            let client = Self::connect_or_start(home, deadline)?;
            let request = request.clone();
            let answer = client.call(async |mut admin| match tenure {
                Tenure::Process => admin.admit(request).await,
                Tenure::UntilDeleted => admin.create(request).await,
            })?;
            Ok((client, answer))
        };
        let may_go_on = || request.wait && deadline.is_none_or(|deadline| Instant::now() < deadline);
        loop {
            let (client, mut answer) = match repeated(ask) {
                Err(Error::Silent(_) | Error::NoSystemDaemon) if may_go_on() => continue,
                // The job keeps its place while its daemon is away.
                Err(_) if has_waited && !home.has_daemon() && may_go_on() => {
                    thread::sleep(DAEMON_CHECK);
                    continue;
                }
                answer => answer?,
            };
            let Some(api::Queued { wake, reason }) = answer.queued.take() else {
                if answer.is_making_room {
                    client.resume(&answer.name)?;
                }
                return Ok((client, answer));
            };
            if !has_waited {
                has_waited = true;
                on_wait(&reason);
            }
            if !sleep_in_queue(home, wake.as_ref(), deadline) {
                return Err(Error::NoRoomNow(
                    "no room came in the time that was allowed for the wait".into(),
                ));
            }
        }
    }

    pub fn enter(home: &Home, name: String) -> Result<api::AdmitResponse, Error> {
        let request = api::EnterRequest { name };
        repeated(|| {
            Self::connect_or_start(home, None)?.call(async |mut admin| admin.enter(request.clone()).await)
        })
    }

    /// Has the daemon write out the use that it has not yet stored.
    pub fn flush_history(home: &Home) {
        // The history can be read without a daemon, so it is no failure if none answers.
        let _ = Self::at(home).call(async |mut admin| admin.flush_history(api::FlushHistoryRequest {}).await);
    }

    /// Returns None while no daemon runs.
    pub fn daemons_pid(&self) -> Option<i32> {
        let socket = UnixStream::connect(self.home.socket(SOCKET).ok()?.path).ok()?;
        getsockopt(&socket, sockopt::PeerCredentials).ok().map(|peer| peer.pid())
    }

    pub fn delete(&self, name: String) -> Result<(), Error> {
        self.call(async |mut admin| admin.delete(api::DeleteRequest { name }).await).map(drop)
    }

    pub fn stop(&self, request: api::StopRequest) -> Result<(), Error> {
        let patient = Self { patience: LONGEST_CALL + api::LONGEST_RETURN, ..self.clone() };
        patient.call(async |mut admin| admin.stop(request).await).map(drop)
    }

    /// Returns once the tenant has moved to the host.
    pub fn suspend(&self, name: &str) -> Result<(), Error> {
        loop {
            let request = api::MoveRequest { name: name.into() };
            let answer = self.call(async |mut admin| admin.suspend(request).await)?;
            if answer.done {
                return Ok(());
            }
        }
    }

    /// Returns once the tenant is back on its card.
    pub fn resume(&self, name: &str) -> Result<(), Error> {
        loop {
            let request = api::MoveRequest { name: name.into() };
            let answer = self.call(async |mut admin| admin.resume(request).await)?;
            if answer.done {
                return Ok(());
            }
        }
    }

    pub fn resize(&self, name: String, change: Change) -> Result<api::ResizeResponse, Error> {
        self.call(async |mut admin| admin.resize(api::ResizeRequest::new(name, change)).await)
    }

    /// An empty list of `cards` stands for all of them.
    pub fn set_policy(&self, policy: Policy, cards: Vec<String>) -> Result<(), Error> {
        let request = api::SetPolicyRequest { policy: policy.to_string(), cards };
        self.call(async |mut admin| admin.set_policy(request).await).map(drop)
    }

    pub fn drain(&self, request: api::DrainRequest) -> Result<(), Error> {
        self.call(async |mut admin| admin.drain(request).await).map(drop)
    }

    pub fn promote(&self, name: String) -> Result<(), Error> {
        self.call(async |mut admin| admin.promote(api::PromoteRequest { name }).await).map(drop)
    }

    pub fn rules(&self, user: Option<String>) -> Result<api::RulesResponse, Error> {
        self.call(async |mut admin| admin.rules(api::RulesRequest { user }).await)
    }

    pub fn status(&self) -> Result<api::StatusResponse, Error> {
        let mut is_repeat = false;
        repeated(|| {
            // The daemon was closing, so a repeat waits for the next one, and fails if none comes.
            if is_repeat {
                Self::connect(&self.home)?;
            }
            is_repeat = true;
            self.call(async |mut admin| admin.status(api::StatusRequest {}).await)
        })
    }
}
