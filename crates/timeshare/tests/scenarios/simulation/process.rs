//! A tenant's files and processes, as the launcher and the scheduler see them.

use super::driver::{Client, Driver, EVENT_CALL};
use gpuslice_abi::{Limits, MAX_SLICES, Nanos, Usage};
use gpuslice_timeshare::launcher::{Charges, Context, Event, Launcher, Port, Shared, Stream};
use gpuslice_timeshare::{Files, Gauge, Mechanism};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::AtomicU32;

pub struct Folder {
    pub limits: Limits,
    pub usage: Box<Usage>,
    pub gauges: [Gauge; MAX_SLICES],
    pub is_attached: Cell<bool>,
    pub has_rung: Cell<bool>,
    /// One bit for each slice whose sleepers the daemon has woken.
    pub woken: Cell<u32>,
}

#[derive(Clone)]
pub struct Handle(pub Rc<Folder>);

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Files for Handle {
    fn limits(&self) -> &Limits {
        &self.0.limits
    }

    fn read_usage<T>(&self, read: impl FnOnce(&Usage) -> T) -> T {
        read(&self.0.usage)
    }

    fn has_gpu_processes(&self) -> bool {
        self.0.is_attached.get()
    }

    fn gauge(&self, slice: usize) -> &Gauge {
        &self.0.gauges[slice]
    }

    fn wake(&self, gate: &AtomicU32) {
        let slice = self.0.limits.slices.iter().position(|slice| std::ptr::eq(&slice.gate, gate)).unwrap();
        self.0.woken.set(self.0.woken.get() | 1 << slice);
    }
}

/// It uses one card.
pub struct Process {
    pub tenant: usize,
    pub client: Client,
    pub folder: Rc<Folder>,
    pub slot: usize,
    pub slice: usize,
    pub driver: Rc<RefCell<Driver>>,
    pub charges: RefCell<Charges>,
    pub without: Option<Mechanism>,
    pub wakes_watcher: Cell<bool>,
}

impl Process {
    pub fn launcher(&self) -> Launcher<'_, &Self> {
        let Folder { limits, usage, .. } = &*self.folder;
        let shared = Shared {
            all_limits: limits,
            all_usage: usage,
            number: self.slice,
            limits: &limits.slices[self.slice],
            usage: &usage.slices[self.slice],
            own: &usage.slots[self.slot].slices[self.slice],
            without: self.without,
        };
        Launcher { port: self, shared }
    }
}

pub fn stream(handle: usize) -> Stream {
    Stream { context: 1, handle, thread: 0 }
}

impl Port for &Process {
    fn now(&self) -> Nanos {
        self.driver.borrow().now
    }

    fn charges<T>(&self, change: impl FnOnce(&mut Charges) -> T) -> T {
        change(&mut self.charges.borrow_mut())
    }

    fn record(&self, stream: Stream, spare: Option<Event>, is_timed: bool) -> Option<Event> {
        let spare = spare.map(|event| event.handle);
        let handle = self.driver.borrow_mut().record(self.client, stream.handle, spare, is_timed);
        Some(Event { handle, is_timed })
    }

    fn reading<T>(&self, _: Context, read: impl FnOnce() -> T) -> Option<T> {
        Some(read())
    }

    fn is_reached(&self, event: Event) -> bool {
        let is_reached = self.driver.borrow().reached_at(event.handle).is_some();
        self.driver.borrow_mut().call(EVENT_CALL);
        is_reached
    }

    fn elapsed(&self, from: Event, to: Event) -> Option<i64> {
        let driver = self.driver.borrow();
        Some(driver.reached_at(to.handle)? as i64 - driver.reached_at(from.handle)? as i64)
    }

    fn ring(&self) {
        self.folder.has_rung.set(true);
    }

    fn wake_watcher(&self) {
        self.wakes_watcher.set(true);
    }
}
