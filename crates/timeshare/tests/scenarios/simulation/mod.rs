//! A node on one virtual clock: cards, tenants, their watchers and the daemon, which all share one core.

mod driver;
mod family;
mod process;
mod thread;

pub use driver::{Command, SPIN_LIMIT};
pub use family::{FamilyCard, assert_within, family, on_every_card};

use crate::programs::{Program, Step};
use driver::{Client, Driver};
use gpuslice_abi::{MICROS, MILLIS, Nanos, Usage};
use gpuslice_sim::Timeline;
use gpuslice_timeshare::launcher::Charges;
use gpuslice_timeshare::{Booking, Policy, Rules, Scheduler, Terms};
use process::{Folder, Handle, Process};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use thread::{Pause, Thread};

pub const SECOND: Nanos = 1000 * MILLIS;
/// How often the daemon asks NVML.
const AUDIT_PERIOD: Nanos = 300 * MILLIS;
const UTILIZATION_PERIOD: Nanos = 200 * MILLIS;
const CPU_PERIOD: Nanos = 100 * MILLIS;

pub struct Random(u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }
}

#[derive(Clone)]
pub struct Tenant {
    pub terms: Terms,
    /// For each process: its card, and the programs of its threads.
    pub processes: Vec<(usize, Vec<Program>)>,
    /// It runs without gpuslice.
    pub is_outside: bool,
    /// For how much of every 100 ms its threads may run.
    pub cpu_limit: Option<Nanos>,
}

/// A `percent` of zero asks for no share.
pub fn tenant(percent: u32, program: Program) -> Tenant {
    let terms = Terms { percent: (percent > 0).then_some(percent), ..Terms::default() };
    Tenant { terms, processes: vec![(0, vec![program])], is_outside: false, cpu_limit: None }
}

impl Tenant {
    pub fn high(mut self) -> Self {
        self.terms.high_priority = true;
        self
    }

    pub fn outside(self) -> Self {
        Self { is_outside: true, ..self }
    }

    pub fn on(mut self, card: usize) -> Self {
        self.processes[0].0 = card;
        self
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Actor {
    Daemon,
    /// NVML takes a sample of the first card, and the daemon reads the last one.
    Nvml,
    Audit,
    Watcher(usize),
    Thread(usize),
}

pub struct Simulation {
    pub driver: Rc<RefCell<Driver>>,
    pub scheduler: Option<Scheduler<Handle>>,
    /// One wake-up in five comes up to 3 ms late.
    pub is_host_busy: bool,
    pub daemon_steps: u64,
    tenants: Vec<(Tenant, Rc<Folder>)>,
    processes: Vec<Process>,
    threads: Vec<Thread>,
    agenda: BTreeSet<(Nanos, Actor)>,
    due: BTreeMap<Actor, Nanos>,
    random: Random,
    card: FamilyCard,
    /// At NVML's last sample: the first card's busy time so far, and its percentage.
    utilization: (Nanos, u32),
}

impl Simulation {
    pub fn new(card: FamilyCard, tenants: &[Tenant]) -> Self {
        Self::under(Policy::Hybrid, card, tenants)
    }

    pub fn under(policy: Policy, card: FamilyCard, tenants: &[Tenant]) -> Self {
        let mut driver = Driver::default();
        driver.cards = (0..2).map(|_| Timeline::new(card.behaviour)).collect();
        driver.hardware_queues = card.hardware_queues;
        driver.pass_until(SECOND);
        let mut simulation = Self {
            driver: Rc::new(driver.into()),
            scheduler: Some(Scheduler::new(card.without)),
            is_host_busy: false,
            daemon_steps: 0,
            tenants: Vec::new(),
            processes: Vec::new(),
            threads: Vec::new(),
            agenda: BTreeSet::new(),
            due: BTreeMap::new(),
            random: Random(1),
            card,
            utilization: (0, 0),
        };
        simulation.set_policy(policy);
        simulation.plan(Actor::Nvml, SECOND);
        simulation.plan(Actor::Audit, SECOND);
        tenants.iter().for_each(|tenant| simulation.add(tenant.clone()));
        simulation
    }

    pub fn now(&self) -> Nanos {
        self.driver.borrow().now
    }

    fn tell_daemon(&mut self, change: impl FnOnce(&mut Scheduler<Handle>, Nanos)) {
        let now = self.now();
        change(self.scheduler.as_mut().unwrap(), now);
        self.plan(Actor::Daemon, now);
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.tell_daemon(|daemon, now| {
            (0..2).for_each(|card| daemon.set_rules(card, Rules { policy, most_slices: 20 }, now))
        });
    }

    pub fn set_terms(&mut self, tenant: usize, terms: Terms) {
        let handle = Handle(self.tenants[tenant].1.clone());
        self.tell_daemon(|daemon, _| daemon.set_terms(&handle, terms));
    }

    pub fn remove(&mut self, tenant: usize) {
        let handle = Handle(self.tenants[tenant].1.clone());
        self.tell_daemon(|daemon, _| daemon.leave(&handle));
    }

    pub fn add(&mut self, tenant: Tenant) {
        let (limits, gauges, has_rung, woken) = Default::default();
        let folder = Rc::new(Folder {
            limits,
            usage: Usage::boxed(),
            gauges,
            is_attached: true.into(),
            has_rung,
            woken,
        });
        let cards: BTreeSet<usize> = tenant.processes.iter().map(|(card, _)| *card).collect();
        folder.limits.slice_count.store(cards.len() as u32, Relaxed);
        folder.usage.slot_count.store(tenant.processes.len() as u32, Relaxed);
        for (slot, (card, programs)) in tenant.processes.iter().enumerate() {
            let (process, slice) = (self.processes.len(), cards.range(..card).count());
            folder.usage.slots[slot].slices[slice].memory.adjust(0, 1);
            let mut charges = Charges::default();
            let streams: usize = programs.iter().map(streams_of).sum();
            charges.set_streams(streams.max(1), self.card.hardware_queues);
            let (client, driver) = (Client { card: *card, process }, self.driver.clone());
            self.processes.push(Process {
                tenant: self.tenants.len(),
                client,
                folder: folder.clone(),
                slot,
                slice,
                driver,
                charges: charges.into(),
                without: self.card.without,
                wakes_watcher: false.into(),
            });
            for (number, program) in programs.iter().enumerate() {
                let start = self.now() + MILLIS + self.random.below(MILLIS);
                self.plan(Actor::Thread(self.threads.len()), start);
                self.threads.push(Thread::new(process, program.clone(), number << 16));
            }
        }
        let booking =
            |(slice, &card): (usize, &usize)| Booking { card: card as u32, slice, terms: tenant.terms };
        let bookings: Vec<_> = cards.iter().enumerate().map(booking).collect();
        if !tenant.is_outside {
            self.tell_daemon(|daemon, now| daemon.join(Handle(folder.clone()), &bookings, now));
        }
        self.tenants.push((tenant, folder));
    }

    pub fn folder(&self, tenant: usize) -> &Folder {
        &self.tenants[tenant].1
    }

    /// Moves an actor's next step forward, but never back.
    fn plan(&mut self, actor: Actor, mut at: Nanos) {
        let process = match actor {
            Actor::Daemon | Actor::Nvml | Actor::Audit => None,
            Actor::Watcher(process) => Some(process),
            Actor::Thread(thread) => self.threads.get(thread).map(|thread| thread.process),
        };
        let limit = process.and_then(|process| self.tenants[self.processes[process].tenant].0.cpu_limit);
        if limit.is_some_and(|limit| at % CPU_PERIOD >= limit) {
            at = at.next_multiple_of(CPU_PERIOD);
        }
        let due = self.due.entry(actor).or_insert(Nanos::MAX);
        self.agenda.remove(&(*due, actor));
        *due = at.min(*due);
        self.agenda.insert((*due, actor));
    }

    fn wake(&mut self, actor: Actor, after: Nanos) {
        let is_late = self.is_host_busy && self.random.below(5) == 0;
        let delay = 10 * MICROS + self.random.below(if is_late { 3 * MILLIS } else { 40 * MICROS });
        self.plan(actor, self.now() + after + delay);
    }

    fn act(&mut self, actor: Actor) {
        let now = self.now();
        let process = match actor {
            Actor::Daemon => return self.step_daemon(),
            Actor::Nvml => return self.sample_utilization(),
            Actor::Audit => return self.audit(),
            Actor::Watcher(process) => {
                if let Some(pause) = self.processes[process].launcher().watch() {
                    self.wake(actor, pause);
                }
                process
            }
            Actor::Thread(number) => {
                let thread = &mut self.threads[number];
                let process = &self.processes[thread.process];
                match thread.step(process, !self.tenants[process.tenant].0.is_outside) {
                    Pause::Spin(time) => self.plan(actor, self.now().max(now + time)),
                    Pause::Sleep(time) => self.wake(actor, time.saturating_sub(30 * MICROS)),
                }
                self.threads[number].process
            }
        };
        if self.processes[process].wakes_watcher.take() {
            self.wake(Actor::Watcher(process), 0);
        }
        let folder = self.processes[process].folder.clone();
        if let Some(daemon) = self.scheduler.as_mut().filter(|_| folder.has_rung.take()) {
            daemon.ring(&Handle(folder));
            self.wake(Actor::Daemon, 0);
        }
    }

    fn sample_utilization(&mut self) {
        let busy = self.driver.borrow().cards[0].busy_total();
        self.utilization = (busy, ((busy - self.utilization.0) * 100 / UTILIZATION_PERIOD) as u32);
        self.plan(Actor::Nvml, self.now() + UTILIZATION_PERIOD);
    }

    fn audit(&mut self) {
        let outsiders = self.tenants.iter().filter(|(tenant, _)| tenant.is_outside).count() as u32;
        if outsiders > 0 && self.scheduler.is_some() {
            let percent = self.utilization.1;
            self.tell_daemon(|daemon, _| daemon.set_outsiders(0, outsiders, percent));
        }
        self.plan(Actor::Audit, self.now() + AUDIT_PERIOD);
    }

    fn step_daemon(&mut self) {
        let now = self.now();
        if let Some(at) = self.scheduler.as_mut().and_then(|daemon| daemon.step(now)) {
            assert!(at > now);
            self.wake(Actor::Daemon, at - now);
        }
        self.daemon_steps += 1;
        let woken: Vec<u32> = self.tenants.iter().map(|(_, folder)| folder.woken.take()).collect();
        for number in 0..self.threads.len() {
            let process = &self.processes[self.threads[number].process];
            if self.threads[number].held.is_some() && woken[process.tenant] >> process.slice & 1 == 1 {
                self.wake(Actor::Thread(number), 0);
            }
        }
    }

    fn done(&self) -> Vec<Nanos> {
        self.processes.iter().map(|process| self.driver.borrow_mut().done(process.client)).collect()
    }

    /// Each process's useful work in the next `span`, in percent of a card.
    pub fn run(&mut self, span: Nanos) -> Vec<f64> {
        let (before, end) = (self.done(), self.now() + span);
        while let Some(&(at, actor)) = self.agenda.first().filter(|(at, _)| *at < end) {
            self.agenda.pop_first();
            self.due.remove(&actor);
            self.driver.borrow_mut().pass_until(at);
            self.act(actor);
        }
        self.driver.borrow_mut().pass_until(end);
        self.done()
            .iter()
            .zip(before)
            .map(|(done, before)| (done - before) as f64 * 100.0 / span as f64)
            .collect()
    }

    /// As `run`, once the start and its burst are over.
    pub fn settled(&mut self) -> Vec<f64> {
        self.run(SECOND + SECOND / 2);
        self.run(4 * SECOND)
    }

    /// What `status` shows a tenant to have used of its first card, in percent.
    pub fn shown(&self, tenant: usize) -> f64 {
        f64::from(self.folder(tenant).limits.slices[0].recent_use.load(Relaxed)) / 10.0
    }

    /// A percentile of a thread's requests, or of its own timings, since the last call.
    pub fn percentile(&mut self, thread: usize, percent: usize) -> Nanos {
        let mut latencies = std::mem::take(&mut self.threads[thread].latencies);
        latencies.sort_unstable();
        latencies.get(latencies.len() * percent / 100).copied().unwrap_or(Nanos::MAX)
    }

    pub fn rounds(&self, thread: usize) -> u64 {
        self.threads[thread].rounds
    }
}

/// How many streams a program makes as it starts.
fn streams_of(program: &Program) -> usize {
    let steps = (0..2).flat_map(|round| program(round, &mut Random(0)));
    let used = steps.filter_map(|step| if let Step::Launch { on, .. } = step { Some(on) } else { None });
    used.collect::<BTreeSet<_>>().len()
}

/// What the same programs get from the driver's own time-slicing.
pub fn by_driver(card: FamilyCard, tenants: &[Tenant]) -> Vec<f64> {
    Simulation::new(card, &tenants.iter().cloned().map(Tenant::outside).collect::<Vec<_>>()).settled()
}
