//! Keeps the books, the offers to the kubelet and the annotations in step with the cluster.

use crate::bookings::Books;
use crate::checkpoint::{self, Entry};
use crate::containers::{container_of, is_done};
use crate::handover::Handover;
use crate::kubelet::Kubelet;
use crate::offers::{Offer, RESOURCES, Terms, is_own, offer};
use crate::stored::{self, Stored};
use crate::world::{Pods, Setting, World};
use crate::{Options, claims, dra, plugin, publish, resizing};
use anyhow::{Context, Result};
use gpuslice_daemon::{Door, Driver, Home, Reservations};
use gpuslice_kubernetes::{
    Cloud, Pool, State,
    names::{GPUS, VGPU_COUNT},
};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use std::{fs, sync::Arc};
use tokio::sync::{Mutex, watch};

const CONTAINERS_FOLDER: &str = "containers";
const PERIOD: Duration = Duration::from_secs(2);
/// Changes come in bursts, and each look costs the same.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
/// A rival that restarts, or whose kubelet does, is back within this time.
const RIVAL_MEMORY: Duration = Duration::from_secs(6);
/// One that is being upgraded takes longer. While no label has turned it off, it is waited for.
const DUE_RIVAL_MEMORY: Duration = Duration::from_secs(600);
/// Older Volcanos drop a node that has not answered for a minute, and ask again as soon as it has.
const GREETING_PERIOD: Duration = Duration::from_secs(20);
/// A pod's status may say for this long that an init container is done when it has been started anew.
const STATUS_LAG: Duration = Duration::from_secs(10);

/// As of the last look.
#[derive(Default)]
pub struct Ledger {
    pub books: Books,
    pub pods: Pods,
    /// Those of live pods.
    pub entries: Vec<Entry>,
    pub state: State,
    rival_seen_at: Option<Instant>,
    is_rival_due: bool,
    pub is_paused: bool,
    greeted_at: Option<Instant>,
    pub dra_failure: Option<String>,
    /// When a pod that was being evicted was last seen.
    pub evicted_at: Option<Instant>,
    pub resize_refusals: resizing::Refusals,
    /// By container's key.
    pub started_at: BTreeMap<String, Instant>,
    /// Those of the pods, as last seen, for when the API server is out of reach.
    pub namespaces: BTreeMap<String, Namespace>,
    saved: Stored,
}

impl Ledger {
    pub fn has_rival(&self) -> bool {
        self.rival_seen_at
            .is_some_and(|at| at.elapsed() < if self.is_rival_due { DUE_RIVAL_MEMORY } else { RIVAL_MEMORY })
    }

    pub fn takes_turn_to_greet(&mut self) -> bool {
        let is_due = self.greeted_at.is_none_or(|at| at.elapsed() >= GREETING_PERIOD);
        self.greeted_at = if is_due { Some(Instant::now()) } else { self.greeted_at };
        is_due
    }
}

pub struct Agent {
    pub world: Arc<World>,
    pub kubelet: Kubelet,
    pub door: Door,
    pub ledger: Mutex<Ledger>,
    pub options: Options,
    pub driver: Option<Driver>,
    pub home: Home,
    offers: [watch::Sender<Offer>; RESOURCES.len()],
    devices: watch::Sender<dra::Devices>,
    registered: parking_lot::Mutex<BTreeSet<&'static str>>,
}

impl Agent {
    /// Without a `driver`, the cards are simulated.
    pub fn new(
        options: &Options,
        home: &Home,
        door: Door,
        driver: Option<Driver>,
        world: Arc<World>,
    ) -> Result<Arc<Self>> {
        let stored = Stored::load(home.path())?;
        let books = Books { placements: stored.pods.clone(), ..Books::default() };
        Ok(Arc::new(Self {
            world,
            kubelet: Kubelet::at(&options.kubelet),
            door,
            ledger: Mutex::new(Ledger { books, saved: stored, ..Ledger::default() }),
            options: options.clone(),
            driver,
            home: home.clone(),
            offers: Default::default(),
            devices: Default::default(),
            registered: Default::default(),
        }))
    }

    pub fn clear(home: &Home) {
        let _ = (
            fs::remove_file(home.path().join(stored::FILE)),
            fs::remove_dir_all(home.path().join(CONTAINERS_FOLDER)),
        );
    }

    pub fn handover(&self, books: &Books) -> Handover {
        let simulated =
            || Driver::simulated(books.inventory.simulator.as_deref().unwrap_or(self.home.path()));
        Handover {
            way: self.options.handover,
            driver: self.driver.clone().unwrap_or_else(simulated),
            parent: self.home.path().join(CONTAINERS_FOLDER),
        }
    }

    pub fn note_registration(&self, resource: &'static str) {
        self.registered.lock().insert(resource);
        self.world.changed.notify_one();
    }

    /// Whether the kubelet has been told of all that is on offer.
    pub fn is_registered(&self) -> bool {
        let registered = self.registered.lock();
        RESOURCES.iter().zip(&self.offers).all(|(resource, offer)| {
            registered.contains(resource) || !matches!(*offer.borrow(), Offer::Ids(_))
        })
    }

    /// Returns the setting that it has acted on.
    pub async fn reconcile(&self, ledger: &mut Ledger) -> Result<Setting> {
        let (pods, setting) =
            self.world.pods().zip(self.world.setting()).context("the cluster has not answered yet")?;
        let mut entries = checkpoint::read(&self.kubelet.plugins)?;
        entries.retain(|entry| pods.contains_key(&entry.pod));
        ledger.is_rival_due = publish::is_rival_due(&setting.node);
        let state = setting.pool.as_ref().filter(|_| !ledger.has_rival()).map_or(State::Waiting, Pool::state);
        let rules = setting.pool.as_ref().unwrap_or(&Pool::default()).rules()?;
        ledger.started_at.retain(|_, at| at.elapsed() < STATUS_LAG);
        let (earlier, just_started) = (ledger.books.placements.clone(), ledger.started_at.clone());
        let decide = move |inventory| {
            let books = Books::draw_up(inventory, earlier, state, &pods, &entries);
            let all = books
                .placements
                .iter()
                .flat_map(|(uid, placement)| placement.containers.iter().map(move |placed| (uid, placed)));
            let keys = all.clone().map(|(uid, placed)| {
                (container_of(&pods[uid], &placed.container).key(), is_done(&pods[uid], placed))
            });
            let containers = keys
                .filter(|(key, is_done)| !is_done || just_started.contains_key(key))
                .map(|(key, _)| key)
                .collect();
            let holders = all.filter(|(_, placed)| placed.whole).flat_map(|(uid, placed)| {
                placed
                    .cards
                    .iter()
                    .map(|grant| (grant.uuid.clone(), container_of(&pods[uid], &placed.container)))
            });
            (
                Reservations { cards: books.reserved(), containers, holders: holders.collect() },
                (books, pods, entries),
            )
        };
        (ledger.books, ledger.pods, ledger.entries) = self.door.reserve(rules, decide).await;
        ledger.state = state;
        ledger
            .namespaces
            .retain(|name, _| ledger.pods.values().any(|pod| pod.metadata.namespace.as_ref() == Some(name)));
        let terms = Terms {
            state,
            has_rival: ledger.has_rival(),
            most_slices: rules.most_slices,
            speaks_volcano: setting.speaks_volcano,
            must_show_a_card: Cloud::marks_as_gpu_node(setting.node.labels()),
        };
        let has_claims = ledger.books.inventory.cards.iter().any(|card| card.claimed.slices > 0);
        let devices = (state == State::Claims && !ledger.is_paused)
            .then(|| claims::devices(&ledger.books, rules.most_slices))
            .or(has_claims.then(Vec::new));
        self.devices.send_if_modified(|old| std::mem::replace(old, devices) != *old);
        for (resource, sender) in RESOURCES.iter().zip(&self.offers) {
            let new = offer(resource, terms, &ledger.books, &ledger.entries);
            if !matches!(new, Offer::Ids(_)) {
                self.registered.lock().remove(resource);
            }
            sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
        let stored = Stored::new(ledger.books.placements.clone(), setting.pool.clone().unwrap_or_default());
        if ledger.saved != stored {
            // On a full disk the annotations still hold the placements, and containers must still restart.
            match stored.save(self.home.path()) {
                Ok(()) => ledger.saved = stored,
                Err(cause) => tracing::warn!("{cause:#}"),
            }
        }
        Ok(setting)
    }

    /// Two plugins of one resource would take it from each other at every restart.
    async fn sees_rival(&self) -> bool {
        let offered = self.kubelet.offered_cards().await;
        let ledger = self.ledger.lock().await;
        // We offer another plugin's ids for as long as its pods have them.
        let of_cards =
            RESOURCES.iter().zip(&self.offers).filter(|(resource, _)| [GPUS, VGPU_COUNT].contains(resource));
        let own: Vec<_> = of_cards.filter_map(|(_, offer)| offer.borrow().devices()).collect();
        let is_foreign = |id: &String| !is_own(id) && own.iter().flatten().all(|device| device.id != *id);
        self.kubelet.has_known_rival() || offered.map_or(ledger.has_rival(), |ids| ids.iter().any(is_foreign))
    }

    async fn keep_up(&self) -> Result<()> {
        let mut looked_for_rival = None::<Instant>;
        while self.world.pods().zip(self.world.setting()).is_none() {
            self.world.changed.notified().await;
        }
        loop {
            if self.world.setting().is_none_or(|setting| setting.pool.is_none()) {
                looked_for_rival = None;
            } else if looked_for_rival.is_none_or(|at| at.elapsed() >= PERIOD) {
                looked_for_rival = Some(Instant::now());
                if self.sees_rival().await {
                    self.ledger.lock().await.rival_seen_at = looked_for_rival;
                }
            }
            let mut ledger = self.ledger.lock().await;
            let changes = match self.reconcile(&mut ledger).await {
                Ok(setting) => {
                    let _ =
                        self.resize_all(&mut ledger).await.inspect_err(|cause| tracing::warn!("{cause:#}"));
                    let handover = self.handover(&ledger.books);
                    handover.forget(|token| {
                        ledger
                            .entries
                            .iter()
                            .flat_map(|entry| &entry.promise)
                            .any(|promise| promise.token == token)
                    });
                    publish::changes(&setting, &mut ledger, &handover.driver, self.is_registered())
                }
                Err(cause) => {
                    tracing::warn!("{cause:#}");
                    Vec::new()
                }
            };
            drop(ledger);
            publish::send(&self.world, changes).await;
            tokio::time::sleep(SHORTEST_PERIOD).await;
            let _ = tokio::time::timeout(PERIOD, self.world.changed.notified()).await;
        }
    }

    /// Has our scheduler send no more pods. The kubelet would fail those that came while no agent runs.
    pub async fn pause(&self) {
        self.ledger.lock().await.is_paused = true;
        self.world.changed.notify_one();
    }

    pub async fn run(self: Arc<Self>) -> Result<()> {
        let starts = self.kubelet.starts()?;
        let plugins = RESOURCES.iter().zip(&self.offers).map(|(resource, offer)| {
            plugin::serve(self.clone(), resource, offer.subscribe(), starts.clone())
        });
        let events = publish::events(&self.world, self.door.notices());
        tokio::try_join!(
            futures_util::future::try_join_all(plugins),
            dra::serve(self.clone(), self.devices.subscribe()),
            self.keep_up(),
            events
        )
        .map(drop)
    }
}
