//! The thread that opens and closes the gates of all cards. It sleeps until a deadline or a bell,
//! and never calls NVML or waits for the rest of the daemon.

use super::{folder::Folder, rings::Rings};
use crate::os::sync::{now, wake_all};
use gpuslice_abi::{GROWTH_RING, Limits, MOVER_RING, Nanos, Usage};
use gpuslice_timeshare::{Booking, Files, Gauge, Rules, Scheduler, Terms};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// A tenant that rings more often in one heartbeat's time is not listened to for the rest of it.
const MOST_RINGS: u32 = 1000;

enum Command {
    Join(Arc<Folder>, Vec<Booking>),
    Leave(Arc<Folder>),
    Terms(Arc<Folder>, Terms),
    Suspended(Arc<Folder>, bool),
    Rules(u32, Rules),
    Outsiders { card: u32, count: u32, busy_percent: u32 },
}

#[derive(Clone)]
pub struct ArbiterThread {
    commands: mpsc::Sender<Command>,
    nudge: Arc<EventFd>,
}

impl ArbiterThread {
    /// Starts the thread, which knows a card once that has rules. The thread listens to all bells, so it passes on
    /// the rings that are for the mover or for growth.
    pub fn start(ring_mover: impl Fn() + Send + 'static, for_growth: Rings) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let nudge = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let own = Self { commands, nudge: nudge.clone() };
        let run = || {
            Thread {
                inbox,
                nudge,
                ring_mover: Box::new(ring_mover),
                for_growth,
                bells: Vec::new(),
                rings_counted_since: 0,
                scheduler: Scheduler::new(None),
            }
            .run()
        };
        std::thread::Builder::new().name("arbiter".into()).spawn(run)?;
        Ok(own)
    }

    pub fn join(&self, folder: Arc<Folder>, bookings: Vec<Booking>) {
        self.send(Command::Join(folder, bookings));
    }

    pub fn leave(&self, folder: Arc<Folder>) {
        self.send(Command::Leave(folder));
    }

    pub fn set_terms(&self, folder: Arc<Folder>, terms: Terms) {
        self.send(Command::Terms(folder, terms));
    }

    pub fn set_suspended(&self, folder: Arc<Folder>, is_suspended: bool) {
        self.send(Command::Suspended(folder, is_suspended));
    }

    pub fn set_rules(&self, card: u32, rules: Rules) {
        self.send(Command::Rules(card, rules));
    }

    pub fn set_outsiders(&self, card: u32, count: u32, busy_percent: u32) {
        self.send(Command::Outsiders { card, count, busy_percent });
    }

    fn send(&self, command: Command) {
        // Sending fails only once the thread has ended, with the daemon.
        let _ = self.commands.send(command);
        // Writing fails only if the counter is full, and then the thread wakes anyway.
        let _ = self.nudge.write(1);
    }
}

#[derive(Clone)]
struct SharedFiles {
    folder: Arc<Folder>,
}

impl PartialEq for SharedFiles {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.folder, &other.folder)
    }
}

impl Files for SharedFiles {
    fn limits(&self) -> &Limits {
        &self.folder.limits
    }

    fn read_usage<T>(&self, read: impl FnOnce(&Usage) -> T) -> T {
        self.folder.usage(read)
    }

    fn has_gpu_processes(&self) -> bool {
        self.folder.has_gpu_processes()
    }

    fn gauge(&self, slice: usize) -> &Gauge {
        &self.folder.gauges[slice]
    }

    fn wake(&self, gate: &AtomicU32) {
        wake_all(gate);
    }
}

struct Bell {
    tenant: SharedFiles,
    rings: u32,
}

struct Thread {
    inbox: mpsc::Receiver<Command>,
    nudge: Arc<EventFd>,
    ring_mover: Box<dyn Fn()>,
    for_growth: Rings,
    bells: Vec<Bell>,
    rings_counted_since: Nanos,
    scheduler: Scheduler<SharedFiles>,
}

impl Thread {
    fn run(mut self) {
        // If this fails, the thread only wakes a little less punctually.
        let _ = nix::sys::prctl::set_timerslack(1000);
        loop {
            while let Ok(command) = self.inbox.try_recv() {
                self.apply(command);
            }
            let deadline = self.scheduler.step(now());
            self.sleep(deadline);
        }
    }

    fn apply(&mut self, command: Command) {
        let tenant = |folder| SharedFiles { folder };
        match command {
            Command::Join(folder, bookings) => {
                let tenant = tenant(folder);
                self.scheduler.join(tenant.clone(), &bookings, now());
                self.bells.push(Bell { tenant, rings: 0 });
            }
            Command::Leave(folder) => {
                let tenant = tenant(folder);
                self.scheduler.leave(&tenant);
                self.bells.retain(|bell| bell.tenant != tenant);
            }
            Command::Terms(folder, terms) => self.scheduler.set_terms(&tenant(folder), terms),
            Command::Suspended(folder, is_suspended) => {
                self.scheduler.set_suspended(&tenant(folder), is_suspended)
            }
            Command::Rules(card, rules) => self.scheduler.set_rules(card, rules, now()),
            Command::Outsiders { card, count, busy_percent } => {
                self.scheduler.set_outsiders(card, count, busy_percent)
            }
        }
    }

    fn sleep(&mut self, deadline: Option<Nanos>) {
        let now = now();
        if now - self.rings_counted_since >= Limits::HEARTBEAT_PERIOD {
            for bell in &mut self.bells {
                bell.rings = 0;
            }
            self.rings_counted_since = now;
        }
        let timeout = deadline.map(|deadline| Duration::from_nanos(deadline.saturating_sub(now)).into());
        let listen =
            |bell: &Bell| if bell.rings < MOST_RINGS { PollFlags::POLLIN } else { PollFlags::empty() };
        let mut watched: Vec<_> = self
            .bells
            .iter()
            .map(|bell| PollFd::new(bell.tenant.folder.bell.as_fd(), listen(bell)))
            .collect();
        watched.push(PollFd::new(self.nudge.as_fd(), PollFlags::POLLIN));
        // A poll that fails or is interrupted only ends the sleep early.
        let _ = ppoll(&mut watched, timeout, None);
        let mut rang: Vec<bool> = watched.iter().map(|watched| watched.any() == Some(true)).collect();
        let was_nudged = rang.pop() == Some(true);
        if was_nudged {
            // The read only resets the counter, and fails if that is zero already.
            let _ = self.nudge.read();
        }
        for (bell, has_rung) in self.bells.iter_mut().zip(rang) {
            if !has_rung {
                continue;
            }
            let mut rings = [0; 256];
            // The tenant may have emptied the FIFO itself. Then there is no ring to pass on.
            let _ = (&bell.tenant.folder.bell).read(&mut rings);
            if rings.contains(&MOVER_RING) {
                (self.ring_mover)();
            }
            if rings.contains(&GROWTH_RING) {
                self.for_growth.add(&bell.tenant.folder.path);
            }
            bell.rings += 1;
            self.scheduler.ring(&bell.tenant);
        }
    }
}
