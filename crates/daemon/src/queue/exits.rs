//! Tells the daemon at once when a tenant's process ends, so that the next job need not wait for its next round.

use crate::os::processes::ProcessId;
use crate::os::startup::descriptor_limit;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::sync::Notify;

pub struct ExitWatch {
    epoll: Arc<Epoll>,
    watched: Vec<(ProcessId, OwnedFd)>,
}

impl ExitWatch {
    pub fn start(ended: Arc<Notify>) -> std::io::Result<Self> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let own = Self { epoll: epoll.clone(), watched: Vec::new() };
        let run = move || loop {
            let _ = epoll.wait(&mut [EpollEvent::empty(); 16], EpollTimeout::NONE);
            ended.notify_one();
        };
        std::thread::Builder::new().name("exits".into()).spawn(run).map(|_| own)
    }

    /// Watches these and no others. None is watched before Linux 5.3, or where descriptors are short.
    pub fn watch(&mut self, mut processes: Vec<ProcessId>) {
        if !processes.is_empty() && processes.len() * 8 > descriptor_limit() {
            processes.clear();
        }
        self.watched.retain(|(process, _)| processes.contains(process));
        processes.retain(|process| self.watched.iter().all(|(watched, _)| watched != process));
        for (process, descriptor) in
            processes.into_iter().filter_map(|process| Some((process, process.open()?)))
        {
            if self
                .epoll
                .add(&descriptor, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, 0))
                .is_ok()
            {
                self.watched.push((process, descriptor));
            }
        }
    }
}
