//! The thread that opens and closes the gates of all cards. It sleeps until a deadline or a bell,
//! and never calls NVML or takes the node's lock.

mod card;

use crate::folder::{Folder, Snapshot};
use crate::os::now;
use card::CardGates;
use gpuslice_abi::{Limits, Nanos};
use gpuslice_timeshare::{Rules, Terms};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// A tenant that rings more often between two heartbeats is not listened to until the next.
const MOST_RINGS: u32 = 1000;

pub struct Seat {
    pub card: u32,
    pub slice: usize,
    pub terms: Terms,
}

enum Change {
    Join(Arc<Folder>, Vec<Seat>),
    Leave(Arc<Folder>),
    Terms(Arc<Folder>, Terms),
    Rules(u32, Rules),
}

pub struct Arbitration {
    changes: mpsc::Sender<Change>,
    nudge: Arc<EventFd>,
}

impl Arbitration {
    /// A card is known once it has rules.
    pub fn start() -> io::Result<Self> {
        let (changes, inbox) = mpsc::channel();
        let nudge = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let own = Self { changes, nudge: nudge.clone() };
        let run =
            || Thread { inbox, nudge, bells: Vec::new(), cards: BTreeMap::new(), next_heartbeat: 0 }.run();
        std::thread::Builder::new().name("arbiter".into()).spawn(run)?;
        Ok(own)
    }

    pub fn join(&self, folder: Arc<Folder>, seats: Vec<Seat>) {
        self.send(Change::Join(folder, seats));
    }

    pub fn leave(&self, folder: Arc<Folder>) {
        self.send(Change::Leave(folder));
    }

    pub fn set_terms(&self, folder: Arc<Folder>, terms: Terms) {
        self.send(Change::Terms(folder, terms));
    }

    pub fn set_rules(&self, card: u32, rules: Rules) {
        self.send(Change::Rules(card, rules));
    }

    fn send(&self, change: Change) {
        let _ = (self.changes.send(change), self.nudge.write(1));
    }
}

struct Bell {
    folder: Arc<Folder>,
    cards: Vec<u32>,
    rings: u32,
}

struct Thread {
    inbox: mpsc::Receiver<Change>,
    nudge: Arc<EventFd>,
    bells: Vec<Bell>,
    cards: BTreeMap<u32, CardGates>,
    next_heartbeat: Nanos,
}

impl Thread {
    fn run(mut self) {
        let _ = nix::sys::prctl::set_timerslack(1000);
        let mut snapshot = Snapshot::default();
        loop {
            while let Ok(change) = self.inbox.try_recv() {
                self.apply(change);
            }
            // In order, since a tenant's first card leads its later ones.
            for card in self.cards.values_mut().filter(|card| card.is_due(now())) {
                card.step(&mut snapshot);
            }
            if now() >= self.next_heartbeat {
                self.beat();
            }
            self.sleep();
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Join(folder, seats) => {
                let lead = Rc::default();
                for seat in &seats {
                    self.cards
                        .entry(seat.card)
                        .and_modify(|card| card.join(folder.clone(), seat, Rc::clone(&lead)));
                }
                self.bells.push(Bell {
                    folder,
                    cards: seats.iter().map(|seat| seat.card).collect(),
                    rings: 0,
                });
                self.next_heartbeat = 0;
            }
            Change::Leave(folder) => {
                self.cards.values_mut().for_each(|card| card.leave(&folder));
                self.bells.retain(|bell| !Arc::ptr_eq(&bell.folder, &folder));
            }
            Change::Terms(folder, terms) => {
                self.cards.values_mut().for_each(|card| card.set_terms(&folder, terms))
            }
            Change::Rules(card, rules) => {
                self.cards.entry(card).or_insert_with(|| CardGates::new(rules)).set_rules(rules)
            }
        }
    }

    fn beat(&mut self) {
        let now = now();
        for bell in &mut self.bells {
            bell.folder.limits.heartbeat.store(now, Relaxed);
            bell.rings = 0;
        }
        self.next_heartbeat = now + Limits::HEARTBEAT_PERIOD;
    }

    fn sleep(&mut self) {
        let in_use = self.cards.values().filter(|card| !card.is_empty());
        let deadline = in_use.map(|card| card.next_step.min(self.next_heartbeat)).min();
        let timeout = deadline.map(|deadline| Duration::from_nanos(deadline.saturating_sub(now())).into());
        let listen =
            |bell: &Bell| if bell.rings < MOST_RINGS { PollFlags::POLLIN } else { PollFlags::empty() };
        let mut watched: Vec<_> =
            self.bells.iter().map(|bell| PollFd::new(bell.folder.bell.as_fd(), listen(bell))).collect();
        watched.push(PollFd::new(self.nudge.as_fd(), PollFlags::POLLIN));
        let _ = ppoll(&mut watched, timeout, None);
        let mut rang: Vec<bool> = watched.iter().map(|watched| watched.any() == Some(true)).collect();
        if rang.pop() == Some(true) {
            let _ = self.nudge.read();
        }
        for (bell, _) in self.bells.iter_mut().zip(rang).filter(|(_, rang)| *rang) {
            let _ = (&bell.folder.bell).read(&mut [0; 256]);
            bell.rings += 1;
            for index in &bell.cards {
                self.cards.entry(*index).and_modify(|card| card.next_step = 0);
            }
        }
    }
}
