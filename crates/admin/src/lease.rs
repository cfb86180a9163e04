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

pub struct Lease(UnixListener);

impl Lease {
    /// None while another holds it.
    pub fn take(address: &LeaseAddress) -> io::Result<Option<Self>> {
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(address)?) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Ok(None),
            bound => bound.and_then(|listener| listener.set_nonblocking(true).map(|()| Some(Self(listener)))),
        }
    }

    /// The holder's user, or the overflow user where the holder is too far behind to tell.
    pub fn holder(address: &LeaseAddress) -> Option<u32> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let probe = socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?;
        match connect(probe.as_raw_fd(), &UnixAddr::new_abstract(address).ok()?) {
            Err(Errno::EAGAIN) => Some(65534),
            connected => connected
                .and_then(|()| getsockopt(&probe, sockopt::PeerCredentials))
                .ok()
                .map(|peer| peer.uid()),
        }
    }

    /// Each call of `holder` leaves a connection in the queue.
    pub fn dismiss_callers(&self) {
        while self.0.accept().is_ok() {}
    }
}
