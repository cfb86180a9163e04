//! Names that one process on the machine can hold at a time, whoever its user is.
//!
//! Each is an abstract Unix socket. It has no file that a cleaner could remove, and it ends with its holder.

use gpuslice_abi::LeaseAddress;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt};
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

/// Linux shows this user where it cannot name the real one.
const OVERFLOW_UID: u32 = 65534;

pub struct Lease(UnixListener);

impl Lease {
    /// Returns None while another process holds the lease.
    pub fn take(address: &LeaseAddress) -> io::Result<Option<Self>> {
        let listener = match UnixListener::bind_addr(&SocketAddr::from_abstract_name(address)?) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound?,
        };
        listener.set_nonblocking(true)?;
        Ok(Some(Self(listener)))
    }

    /// Returns the holder's user, or the overflow user if the holder's queue of connections is full.
    pub fn holder(address: &LeaseAddress) -> Option<u32> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let probe = socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?;
        match connect(probe.as_raw_fd(), &UnixAddr::new_abstract(address).ok()?) {
            Err(Errno::EAGAIN) => Some(OVERFLOW_UID),
            Err(_) => None,
            Ok(()) => getsockopt(&probe, sockopt::PeerCredentials).ok().map(|peer| peer.uid()),
        }
    }

    /// Empties the queue, in which each call of `holder` leaves a connection.
    pub fn dismiss_callers(&self) {
        while self.0.accept().is_ok() {}
    }
}
