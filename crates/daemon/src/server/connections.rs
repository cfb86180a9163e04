//! Keeps callers from using up the daemon's descriptors: connections are capped, and silent ones are closed.

use crate::books::requests::Caller;
use crate::os::startup::descriptor_limit;
use axum::serve::Listener;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixStream, unix::UCred};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};
use tonic::transport::server::Connected;

const MOST_CONNECTIONS: usize = 256;
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// This shorter limit holds while all places are taken, since other callers may be waiting for one.
const LONGEST_SILENCE_WHEN_FULL: Duration = Duration::from_millis(400);
const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// Callers past the cap wait in the kernel's queue, where they take no descriptor of ours.
pub struct LimitedListener<L> {
    pub(crate) inner: L,
    places: Arc<Semaphore>,
}

impl<L> LimitedListener<L> {
    /// The connections may take a thirty-second of the daemon's descriptors.
    pub fn new(inner: L) -> Self {
        let most = (descriptor_limit() / 32).clamp(2, MOST_CONNECTIONS);
        Self { inner, places: Semaphore::new(most).into() }
    }
}

impl<L: Listener> Listener for LimitedListener<L> {
    type Io = Connection<L::Io>;
    type Addr = L::Addr;

    async fn accept(&mut self) -> (Self::Io, L::Addr) {
        let place = self.places.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (stream, address) = self.inner.accept().await;
        let mut checks = interval(CHECK_PERIOD);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        (Connection { stream, place, checks, active_at: Instant::now(), calls: Arc::default() }, address)
    }

    fn local_addr(&self) -> io::Result<L::Addr> {
        self.inner.local_addr()
    }
}

pub struct Connection<S> {
    stream: S,
    place: OwnedSemaphorePermit,
    checks: Interval,
    active_at: Instant,
    /// Each call that is being served holds a copy.
    calls: Arc<()>,
}

/// The other end of a connection to the admin socket.
#[derive(Clone)]
pub struct Peer {
    pub credentials: Option<UCred>,
    calls: Weak<()>,
}

impl Peer {
    pub(crate) fn caller(&self) -> Option<Caller> {
        let credentials = self.credentials?;
        let uid = credentials.uid();
        let is_operator = [0, nix::unistd::geteuid().as_raw()].contains(&uid);
        Some(Caller { uid, pid: credentials.pid().unwrap_or(0), is_operator })
    }

    /// Returns a guard for one call. The connection does not count as silent until the guard is dropped.
    pub fn begin_call(&self) -> impl Send + use<> {
        self.calls.upgrade()
    }
}

impl Connected for Connection<UnixStream> {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        Peer { credentials: self.stream.peer_cred().ok(), calls: Arc::downgrade(&self.calls) }
    }
}

impl<S> Connection<S> {
    /// Turns a wait that has lasted too long into an error.
    fn watch<T>(&mut self, context: &mut Context, outcome: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if outcome.is_pending() {
            // Polling until no tick is due has the task woken at the next one, even if the stream stays silent.
            while self.checks.poll_tick(context).is_ready() {}
        }
        if outcome.is_ready() || Arc::strong_count(&self.calls) > 1 {
            self.active_at = Instant::now();
        }
        let is_full = self.place.semaphore().available_permits() == 0;
        let longest = if is_full { LONGEST_SILENCE_WHEN_FULL } else { LONGEST_SILENCE };
        if self.active_at.elapsed() > longest {
            Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
        } else {
            outcome
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Connection<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.watch(context, outcome)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Connection<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.watch(context, outcome)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
