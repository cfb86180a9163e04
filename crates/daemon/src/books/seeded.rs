//! Plays seeded sequences of requests, exits, moves, bad disks, failed lookups, stalls and crashes against the books.
//!
//! The promises are checked against the made-up machine, and never against the books' own view of it.

use super::bookkeeper::Books;
use super::events::{Answer, Effect, Event};
use super::queue::Waiter;
use super::requests::{self, Caller};
use crate::config::directory::Account;
use crate::error::Error;
use crate::os::processes::ProcessId;
use crate::tenants::record::Record;
use fastrand::Rng;
use gpuslice_admin::{Application, Tenure, api::LONGEST_RETURN};
use gpuslice_allocation::{Bytes, Card, CardLoad, Memory, TenantName};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

const SETTINGS: &str = "[user.ann]\nmax_memory = '12Gi'\n[user.cleo]\nmax_slices = 1";
const USERS: [(u32, &str); 3] = [(1, "ann"), (2, "ben"), (3, "cleo")];
const CARDS: u32 = 2;
const CARD_GIB: u64 = 16;
const GRACE: u64 = 5000;

struct Tenant {
    job: String,
    record: Record,
    /// When it was first sent SIGTERM.
    terminated_at: Option<u64>,
    /// When it was last seen waiting for its memory.
    away_at: u64,
    is_stopped: bool,
    is_killed: bool,
}

impl Tenant {
    fn has_outlasted(&self, now: u64) -> bool {
        let limit = self.record.time_limit_seconds;
        limit.is_some_and(|seconds| now >= self.record.started_at.unwrap() + seconds * 1000)
    }

    fn is_past_grace(&self, now: u64) -> bool {
        let grace_began = |at: u64| self.away_at.clamp(at, at + LONGEST_RETURN.as_millis() as u64);
        self.terminated_at.is_some_and(|at| now >= grace_began(at) + GRACE)
    }
}

/// All but the books outlasts a crash of the daemon.
struct Machine {
    rng: Rng,
    now: u64,
    books: Books,
    tenants: BTreeMap<TenantName, Tenant>,
    /// The jobs that sleep on their FIFO, by id.
    sleepers: BTreeMap<String, Waiter>,
    /// Jobs whose process has ended while it waited.
    dead: BTreeSet<String>,
    started: BTreeSet<String>,
    known_users: BTreeSet<u32>,
    is_disk_full: bool,
    is_calm: bool,
    jobs_made: i32,
}

fn new_books() -> Books {
    Books::new(toml::from_str(SETTINGS).unwrap(), Default::default(), Default::default())
}

impl Machine {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now: 1_000_000,
            books: new_books(),
            tenants: BTreeMap::new(),
            sleepers: BTreeMap::new(),
            dead: BTreeSet::new(),
            started: BTreeSet::new(),
            known_users: BTreeSet::new(),
            is_disk_full: false,
            is_calm: false,
            jobs_made: 0,
        }
    }

    fn has_mishap(&mut self, one_in: u32) -> bool {
        !self.is_calm && self.rng.u32(..one_in) == 0
    }

    /// None where the daemon crashes between two effects.
    fn apply(&mut self, event: Event) -> Option<Vec<Answer>> {
        let mut effects = VecDeque::from(self.books.apply(event, self.now));
        let mut answers = Vec::new();
        while let Some(effect) = effects.pop_front() {
            if self.has_mishap(40) {
                self.restart();
                return None;
            }
            match effect {
                Effect::Open { job, record } => {
                    let outcome = self.open(job, *record);
                    effects.extend(self.books.apply(outcome, self.now));
                }
                Effect::Answer { answer, .. } => answers.push(answer),
                Effect::Wake(job) => {
                    assert!(
                        self.started.contains(&job) || self.dead.contains(&job),
                        "{job} has lost its place"
                    );
                    self.sleepers.remove(&job);
                }
                Effect::Terminate { tenants, .. } => {
                    for (name, began) in tenants {
                        let tenant = self.tenants.get_mut(&name).unwrap();
                        assert!(tenant.is_stopped || tenant.has_outlasted(self.now), "{name} is ended early");
                        assert_eq!(*tenant.terminated_at.get_or_insert(began), began);
                    }
                }
                Effect::Tell { .. } | Effect::Suspend(_) => panic!("nobody is said to be idle"),
                Effect::Kill(names) => {
                    for name in names {
                        let tenant = self.tenants.get_mut(&name).unwrap();
                        assert!(tenant.is_past_grace(self.now), "{name} has had no grace");
                        tenant.is_killed = true;
                    }
                }
            }
        }
        Some(answers)
    }

    fn open(&mut self, job: String, record: Record) -> Event {
        if self.has_mishap(10) {
            self.now += self.rng.u64(..3000);
        }
        if self.dead.contains(&job) {
            return Event::Abandoned(job);
        }
        if self.is_disk_full || self.has_mishap(20) {
            return Event::NotOpened(job, Error::OutOfDescriptors(0));
        }
        assert!(self.known_users.contains(&record.uid), "a user with unknown limits is admitted");
        assert!(self.started.insert(job.clone()), "{job} starts twice");
        let name = record.name.clone();
        let tenant = Tenant {
            job: job.clone(),
            record,
            terminated_at: None,
            away_at: 0,
            is_stopped: false,
            is_killed: false,
        };
        assert!(self.tenants.insert(name, tenant).is_none(), "two tenants have one name");
        self.check_bookings();
        Event::Opened(job)
    }

    fn check_bookings(&self) {
        let records = || self.tenants.values().map(|tenant| &tenant.record);
        for card in 0..CARDS {
            let there =
                || records().filter_map(|record| Some((record, record.slice_on(&card.to_string())?.1)));
            assert!(there().map(|(_, slice)| slice.memory.0).sum::<u64>() <= CARD_GIB << 30);
            assert!(there().filter_map(|(record, _)| record.core).map(u32::from).sum::<u32>() <= 100);
        }
        let slices_of =
            |uid| records().filter(move |record| record.uid == uid).flat_map(|record| &record.slices);
        assert!(slices_of(1).map(|slice| slice.memory.0).sum::<u64>() <= 12 << 30, "ann is over her limit");
        assert!(slices_of(3).count() <= 1, "cleo is over her limit");
    }

    fn restart(&mut self) {
        let was_calm = std::mem::replace(&mut self.is_calm, true);
        self.books = new_books();
        let mut events = Vec::new();
        for (name, tenant) in &mut self.tenants {
            events.push(Event::Recorded(Box::new(tenant.record.clone())));
            events
                .extend(tenant.terminated_at.map(|began| Event::StillEnding { tenant: name.clone(), began }));
            // The new daemon sees for itself who is away.
            tenant.away_at = 0;
        }
        let mut sleepers = Vec::from_iter(self.sleepers.values().cloned());
        sleepers.sort_by_key(|job| job.candidate.queued_at);
        for event in events.into_iter().chain(sleepers.into_iter().map(Box::new).map(Event::StillWaiting)) {
            self.apply(event);
        }
        self.is_calm = was_calm;
    }

    /// A user who has been looked up stays known, unless a crash takes the file of accounts along.
    fn look_around(&mut self) {
        let mut accounts = BTreeMap::new();
        for (uid, name) in USERS {
            if self.has_mishap(30) {
                self.known_users.remove(&uid);
            } else if !self.has_mishap(2) {
                self.known_users.insert(uid);
            }
            let mut account = Account::nameless(uid);
            account.name = name.into();
            let is_known = self.known_users.contains(&uid);
            accounts.insert(uid, is_known.then(|| Arc::new(account)).ok_or("the directory fails".into()));
        }
        self.apply(Event::LookedUp(accounts));
        let offer = |index: u32| {
            let foreign = Bytes(if self.has_mishap(10) { self.rng.u64(..CARD_GIB) << 30 } else { 0 });
            let empty = CardLoad::empty(index, Bytes(CARD_GIB << 30));
            let load = CardLoad { foreign, faulty: self.has_mishap(20), ..empty };
            Card { uuid: index.to_string(), model: String::new(), load }
        };
        let cards = (0..CARDS).map(offer).collect();
        self.apply(Event::Offered(cards));
    }

    fn draft_job(&mut self) -> Result<Waiter, Error> {
        self.jobs_made += 1;
        let id = self.jobs_made.to_string();
        let application = Application {
            memory: Some(Memory::Amount(Bytes(self.rng.u64(1..=CARD_GIB) << 30))),
            core: self.rng.u32(..150).try_into().ok(),
            cards: (1 + u32::from(self.rng.u32(..6) == 0)).try_into().unwrap(),
            time_limit_seconds: Some(self.rng.u64(1..60)).filter(|_| self.rng.bool()),
            request_id: Some(id.clone()),
            ..Application::for_command(&["job".into()])
        };
        // Few pids, so that names collide.
        let caller = Caller { uid: self.rng.u32(1..=3), pid: self.rng.i32(0..3), is_operator: false };
        let record =
            requests::draft(&self.books, &application, caller, Tenure::Process, || Ok(ProcessId::NONE))?;
        let (candidate, _) =
            requests::candidate(&self.books, &application, Tenure::Process, caller.uid, caller, self.now)?;
        Ok(Waiter::new(id, record, candidate, None))
    }

    fn submit(&mut self) {
        self.look_around();
        let Ok(job) = self.draft_job() else { return };
        let waits = self.rng.u32(..4) > 0;
        let Some(answers) = self.apply(Event::Applied { job: Box::new(job.clone()), waits }) else { return };
        match &answers[..] {
            [Answer::Started(name)] => assert_eq!(self.tenants[name].job, job.id, "it has another's tenant"),
            [Answer::Waits { .. }] if waits => drop(self.sleepers.insert(job.id.clone(), job)),
            [Answer::Refused(Error::OutOfDescriptors(_))] => {}
            [Answer::Refused(_) | Answer::Hindered(_)] if !waits => {}
            _ => panic!("job {} has no fitting answer", job.id),
        }
    }

    fn any_tenant(&mut self) -> Option<TenantName> {
        self.rng.choice(self.tenants.keys()).cloned()
    }

    fn end(&mut self, name: TenantName) {
        self.tenants.remove(&name);
        self.apply(Event::Ended(name));
    }

    fn round(&mut self) {
        if self.apply(Event::Tick).is_some() {
            for (name, tenant) in &self.tenants {
                assert!(!tenant.has_outlasted(self.now) || tenant.terminated_at.is_some(), "{name} runs on");
                assert!(!tenant.is_past_grace(self.now) || tenant.is_killed, "{name} is not killed");
            }
        }
        self.look_around();
        self.apply(Event::RoomChecked);
    }

    fn step(&mut self) -> Option<()> {
        self.now += self.rng.u64(..1500);
        match self.rng.u32(..100) {
            0..30 => self.submit(),
            30..45 => self.any_tenant().map(|name| self.end(name))?,
            45..49 => _ = self.dead.insert(self.rng.choice(self.sleepers.keys())?.clone()),
            49..51 => _ = self.apply(Event::Left(self.dead.clone())),
            51..55 => {
                let name = self.any_tenant()?;
                self.tenants.get_mut(&name)?.is_stopped = true;
                self.apply(Event::Stopped { tenants: vec![name], why: String::new() });
            }
            55..63 => {
                let name = self.any_tenant()?;
                self.tenants.get_mut(&name).filter(|tenant| tenant.terminated_at.is_some())?.away_at =
                    self.now;
                self.apply(Event::ComingBack(name));
            }
            63..67 => self.is_disk_full = self.rng.u32(..3) == 0,
            67..69 => self.now += self.rng.u64(..10_000_000),
            69..71 => self.restart(),
            71..76 => {
                let used = Event::Used { uid: self.rng.u32(1..=3), card_seconds: self.rng.f64() * 100.0 };
                self.apply(used);
            }
            _ => self.round(),
        }
        Some(())
    }

    /// Once all is well again and tenants end, each round on an empty machine must start somebody.
    fn drain(&mut self) {
        self.is_calm = true;
        self.is_disk_full = false;
        while !self.sleepers.is_empty() {
            while let Some(name) = self.any_tenant() {
                self.end(name);
            }
            let before = self.sleepers.len();
            self.round();
            assert!(self.sleepers.len() < before, "{before} jobs wait beside empty cards");
        }
        while let Some(name) = self.any_tenant() {
            self.end(name);
        }
        assert!(self.books.table().iter().next().is_none() && self.books.queue().is_empty());
    }
}

#[test]
fn no_card_is_overbooked_no_limit_lapses_and_all_who_wait_are_served() {
    let mut started = 0;
    for seed in 0..300 {
        println!("seed {seed}");
        let mut machine = Machine::new(seed);
        (0..400).for_each(|_| _ = machine.step());
        machine.drain();
        started += machine.started.len();
    }
    assert!(started > 10_000, "only {started} jobs started");
}
