//! The thread that makes the driver's checkpoint calls on its own process.
//!
//! From the lock to the unlock it makes no other call of the driver or of NVML, since any might block.

use super::blocked::BlockedThreads;
use super::{barrier, lookout, room};
use crate::driver::cuda::{CUresult, NOT_READY, Outcome};
use crate::driver::{self, captures};
use crate::sys::{self, File};
use crate::tenant::{self, Slice, Tenant};
use core::ffi::c_void;
use core::sync::atomic::Ordering::SeqCst;
use gpuslice_abi::{MICROS, MILLIS, Nanos, Obstacle, Orders, Place, Whereabouts, lease_address};

/// Work on the card may be waiting for a call that the barrier holds back, so neither wait is final.
const LONGEST_DRAIN: Nanos = 5000 * MILLIS;
const LONGEST_LOCK_MILLIS: u32 = 10_000;
const LOOK_WHILE_AWAY: Nanos = 500 * MILLIS;
const LOOK_FOR_TURN: Nanos = 5 * MILLIS;

/// Starts the thread, in a process that has just joined a suspendable tenant.
pub fn start(tenant: &Tenant) {
    let has_started = sys::spawn(run, tenant.slot_number);
    if !has_started && let Some(own) = barrier::own() {
        own.obstacle.set(Obstacle::DriverRefused);
    }
}

struct Checkpointer {
    slice: &'static Slice,
    orders: &'static Orders,
    own: &'static Whereabouts,
    slot: usize,
    /// The last order to leave that this thread has acted on. A killed daemon leaves its order standing.
    obeyed: u32,
    blocked: BlockedThreads,
}

/// The thread never ends, since the driver's destructors for it could run after the driver's own end.
extern "C" fn run(slot: usize) -> *mut c_void {
    let Some((slice, own)) = tenant::slices().first().zip(barrier::own()) else {
        return core::ptr::null_mut();
    };
    sys::become_timekeeper(c"gpuslice-mover");
    let orders = &slice.folder.limits.orders;
    let mut mover = Checkpointer { slice, orders, own, slot, obeyed: 0, blocked: BlockedThreads::default() };
    loop {
        let signal = orders.signal.load(SeqCst);
        let pause = mover.step();
        sys::wait(&orders.signal, signal, pause);
    }
}

impl Checkpointer {
    /// Returns how long to sleep if the daemon says nothing.
    fn step(&mut self) -> Option<Nanos> {
        let own = self.own;
        let order = self.orders.leave.load(SeqCst);
        let is_new_order = ![0, self.obeyed, own.declined.load(SeqCst)].contains(&order);
        let is_to_leave = is_new_order && self.slice.own.memory.held() > 0;
        match own.place.get() {
            Place::Card if is_to_leave => {
                self.obeyed = order;
                if let Err(obstacle) = self.move_out() {
                    own.declined_for.set(obstacle);
                    own.declined.store(order, SeqCst);
                    self.arrive(Place::Card);
                }
                Some(0)
            }
            Place::Host => Some(self.while_away()),
            _ => None,
        }
    }

    fn arrive(&self, place: Place) {
        self.own.place.set(place);
        sys::wake_all(&self.own.place.0);
        self.slice.folder.ring_mover();
    }

    fn check_obstacles(&self) -> Result<(), Obstacle> {
        let copies = self.orders.copying.load(SeqCst).max(self.slice.own.memory.held());
        captures::forget_ended_threads();
        match self.own.obstacle.get() {
            Obstacle::None if captures::any() => Err(Obstacle::Busy),
            Obstacle::None if room::host_allowance().room < copies.saturating_add(room::CGROUP_RESERVE) => {
                Err(Obstacle::CgroupFull)
            }
            Obstacle::None => Ok(()),
            lasting => Err(lasting),
        }
    }

    fn refused_by_driver(&self, code: CUresult) -> Obstacle {
        self.own.driver_error.store(code as u32, SeqCst);
        self.own.obstacle.set(Obstacle::DriverRefused);
        Obstacle::DriverRefused
    }

    fn move_out(&mut self) -> Result<(), Obstacle> {
        let own = self.own;
        let deadline = sys::now() + LONGEST_DRAIN;
        own.wants_back.store(0, SeqCst);
        own.place.set(Place::Draining);
        while own.is_in_driver() {
            if sys::now() > deadline {
                return Err(Obstacle::Busy);
            }
            sys::sleep(200 * MICROS);
        }
        self.check_obstacles()?;
        self.blocked = BlockedThreads::before_lock();
        let began = sys::now();
        match driver::lock_process(LONGEST_LOCK_MILLIS) {
            Ok(()) => {}
            Err(NOT_READY) => return Err(Obstacle::Busy),
            Err(code) => return Err(self.refused_by_driver(code)),
        }
        own.place.set(Place::CopyingOut);
        if let Err(code) = driver::checkpoint_process() {
            let obstacle = self.refused_by_driver(code);
            let Err(code) = driver::unlock_process() else { return Err(obstacle) };
            self.give_up(code);
            return Ok(());
        }
        own.copied_out_in.store(sys::now() - began, SeqCst);
        self.arrive(Place::Host);
        Ok(())
    }

    /// Marks the process as lost. Its calls would block in the driver for good, so the barrier fails them instead.
    fn give_up(&self, code: CUresult) {
        self.own.driver_error.store(code as u32, SeqCst);
        sys::warn(format_args!(
            "the driver cannot bring this process back to the card (CUDA error {code}); start it again"
        ));
        self.arrive(Place::Lost);
    }

    fn is_my_turn(&self) -> bool {
        self.orders.restorer.load(SeqCst) as usize == self.slot + 1
    }

    fn while_away(&mut self) -> Nanos {
        let own = self.own;
        let card = self.slice.limits.uuid();
        if own.wants_back.load(SeqCst) == 0 && !self.is_my_turn() {
            if self.blocked.any_in_driver() {
                barrier::ask_to_return(own);
            }
            return LOOK_WHILE_AWAY;
        }
        own.wants_back.store(1, SeqCst);
        // With no daemon, its last ceiling still holds, and a lease lets one process come back at a time.
        let may_go_alone = !barrier::has_daemon() && room::has_room(self.slice);
        let lease = if may_go_alone { File::lease(&lease_address(&[b"restore", &card])) } else { None };
        if lease.is_none() && !self.is_my_turn() {
            return LOOK_WHILE_AWAY;
        }
        // A restore that finds too little memory loses the process. A daemon looks before it gives the turn.
        if lease.is_some() && !lookout::is_free(card, self.slice.own.memory.held()) {
            return LOOK_WHILE_AWAY;
        }
        own.place.set(Place::CopyingIn);
        // The daemon may have taken back the turn or the room before it could see the new place.
        if !(lease.is_some() || self.is_my_turn()) || !room::has_room(self.slice) {
            own.place.set(Place::Host);
            return LOOK_FOR_TURN;
        }
        match self.move_in() {
            Ok(()) => self.arrive(Place::Card),
            Err(code) => self.give_up(code),
        }
        0
    }

    fn move_in(&self) -> Outcome {
        let began = sys::now();
        driver::restore_process()?;
        driver::unlock_process()?;
        self.own.copied_back_in.store(sys::now() - began, SeqCst);
        self.own.wants_back.store(0, SeqCst);
        Ok(())
    }
}
