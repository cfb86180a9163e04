//! Fits a pod to one node's cards. The extender and the node both decide by it.

use crate::annotations::ANNOTATION_VERSION;
use crate::demand::{Demand, Need};
use crate::instances::Hardware;
use crate::names::MODELS;
use crate::request::Want;
use gpuslice_allocation::{
    Amount, Bytes, Card, CardGrant, CardLoad, Closeness, EmptyCards, Memory, Occupancy, Placed, Placement,
    Role, best_linked, has_links,
};
use std::{cmp::Reverse, fmt};

#[derive(Debug, Clone, Copy, Default)]
pub struct Preferences<'a> {
    /// Whether to spread a pod that has no wish of its own.
    pub spread: bool,
    /// No card may give a container more than its resources name, since a quota counts those.
    pub within_charge: bool,
    /// Cards that are taken if they have room.
    pub suggested: Option<&'a Placement>,
}

/// One card's memory for one container.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Grant {
    /// The position of the container's need in the demand.
    need: usize,
    /// The position of the card on its node.
    card: usize,
    memory: Bytes,
}

/// How a pod fits on a node.
pub struct Fit {
    grants: Vec<Grant>,
    /// How well the node suits the pod's way of packing, from 0 to 1.
    pub score: f64,
    /// How much more is then booked than there is, on the fullest of the pod's cards.
    pub overbooked: Bytes,
    /// By how many kinds of link the pod's cards fall short of the node's best set of as many cards.
    pub link_shortfall: u8,
    /// The position and load of each card that passes the pod's filters, with the pod booked.
    pub loads: Vec<(usize, CardLoad)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shortage<'a> {
    Filtered,
    TooFewCards(&'a Need, usize),
    TooSmall(&'a Need, Bytes),
    Uncharged(&'a Need),
    /// The cards that suit have no room. The load is that of the roomiest.
    Full(&'a Need, CardLoad),
}

impl Shortage<'_> {
    /// Whether other pods' leaving could help.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Full(..))
    }
}

impl fmt::Display for Shortage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Filtered => write!(f, "no card passes the pod's model and UUID filters"),
            Self::TooFewCards(need, cards) => {
                write!(f, "container {} asks for {need}, and the node has {cards} that suit", need.container)
            }
            Self::TooSmall(need, largest) => {
                write!(
                    f,
                    "container {} asks for {need}, and the largest card offers {largest}",
                    need.container
                )
            }
            Self::Uncharged(need) => write!(
                f,
                "container {} was charged {} blocks of the namespace's quota, less than it would get here; name the model in {MODELS}",
                need.container, need.charged_blocks
            ),
            Self::Full(need, load) if load.occupancy == Occupancy::Claims => {
                write!(
                    f,
                    "container {} asks for {need}, and card {} serves claims",
                    need.container, load.index
                )
            }
            Self::Full(need, load) if need.want.is_exclusive() => {
                write!(f, "container {} asks for {need}, and too few cards are empty: {load}", need.container)
            }
            Self::Full(need, load) => {
                write!(f, "container {} asks for {need}, and at best {load}", need.container)
            }
        }
    }
}

fn memory_on(need: &Need, load: &CardLoad) -> Bytes {
    if need.want == Want::Whole { load.bookable } else { Bytes::mib(need.want.size().mib_on(load.bookable)) }
}

fn occupancy_of(need: &Need) -> Occupancy {
    if need.want.is_exclusive() { Occupancy::Whole } else { Occupancy::Pods }
}

fn is_suspendable_on(demand: &Demand, need: &Need, load: &CardLoad) -> bool {
    load.overbook.is_some() && demand.wishes_suspendable(need, memory_on(need, load))
}

/// How much memory would not fit on the card at once, with `more` booked.
fn excess(load: &CardLoad, more: Bytes) -> Bytes {
    Bytes(load.booked.memory.0 + load.foreign.0 + more.0).saturating_sub(load.bookable)
}

fn has_room(need: &Need, suspendable: bool, load: &CardLoad) -> bool {
    load.fits(Memory::Amount(memory_on(need, load)), need.want.core(), suspendable)
        && load.is_open_to(occupancy_of(need))
}

/// By how many kinds of link the `chosen` cards fall short of the best set of as many among `loads`.
fn link_shortfall(chosen: &[&CardLoad], loads: &[(usize, CardLoad)]) -> u8 {
    if chosen.len() < 2 {
        return 0;
    }
    let all = Vec::from_iter(loads.iter().map(|(_, load)| ((), load)));
    let best = Closeness::of(best_linked(&all, chosen.len()).unwrap_or_default());
    let own = Closeness::of(chosen.iter().copied());
    (best.weakest as u8).saturating_sub(own.weakest as u8)
}

/// One attempt to fit a pod. In its methods, `number` is the position of a need in the demand, and `loads`
/// has the position and load of each card that passes the pod's filters.
struct Packer<'a, 'b> {
    demand: &'a Demand,
    cards: &'b [Card],
    preferences: Preferences<'b>,
    spread: bool,
    grants: Vec<Grant>,
    link_shortfall: u8,
}

impl<'a> Packer<'a, '_> {
    fn is_charged_for(&self, need: &Need, load: &CardLoad) -> bool {
        !self.preferences.within_charge
            || need.want.size().blocks_on(load.bookable) * u64::from(need.cards) <= need.charged_blocks
    }

    fn has_granted(&self, number: usize, card: usize) -> bool {
        self.grants.iter().any(|grant| grant.need == number && grant.card == card)
    }

    fn uses_card(&self, card: usize) -> bool {
        self.grants.iter().any(|grant| grant.card == card)
    }

    /// Whether the card can be the need's next one.
    fn is_open(&self, number: usize, (card, load): &(usize, CardLoad)) -> bool {
        let need = &self.demand.needs[number];
        has_room(need, is_suspendable_on(self.demand, need, load), load)
            && need.hardware.includes(&self.cards[*card])
            && self.is_charged_for(need, load)
            && !self.has_granted(number, *card)
    }

    /// Ranks a card for the need, the best lowest. Links and fullness only decide between equal ranks.
    fn drawback(&self, need: &Need, (card, load): &(usize, CardLoad)) -> impl Ord + Copy + use<> {
        let suggested =
            self.preferences.suggested.and_then(|placement| placement.of_container(&need.container));
        let is_suggested = suggested
            .is_some_and(|placed| placed.cards.iter().any(|grant| grant.uuid == self.cards[*card].uuid));
        // An init container costs nothing on a card that its pod has anyway.
        let is_shared = need.role == Role::Init && self.uses_card(*card);
        // A plain slice takes an instance last, and an isolated one takes the smallest.
        let instance_size = match need.hardware {
            Hardware::Instance => load.bookable,
            _ => Bytes(load.is_instance.into()),
        };
        (
            !is_suggested,
            !is_shared,
            instance_size,
            excess(load, memory_on(need, load)),
            !is_suspendable_on(self.demand, need, load),
            load.core_free() == 0,
        )
    }

    /// The indices of the best-linked cards that have room, or None where too few have room.
    fn choose_by_links(&mut self, number: usize, loads: &[(usize, CardLoad)]) -> Option<Vec<u32>> {
        let need = &self.demand.needs[number];
        let empty = EmptyCards::among(loads.iter().map(|(_, load)| load));
        let open = loads.iter().filter(|entry| self.is_open(number, entry));
        let mut ranked = Vec::from_iter(open.map(|entry| (self.drawback(need, entry), &entry.1)));
        ranked.sort_by_key(|&(drawback, load)| {
            let emptiness = self.spread.then(|| Reverse(load.free()));
            (drawback, emptiness, empty.broken_by(load), load.free())
        });
        let chosen = best_linked(&ranked, need.cards as usize)?;
        self.link_shortfall = self.link_shortfall.max(link_shortfall(&chosen, loads));
        Some(chosen.iter().map(|load| load.index).collect())
    }

    /// Chooses the need's cards, and books them in `loads`.
    fn place(&mut self, number: usize, loads: &mut [(usize, CardLoad)]) -> Result<(), Shortage<'a>> {
        let need = &self.demand.needs[number];
        let is_linked = has_links(loads.iter().map(|(_, load)| load));
        let chosen = if is_linked { self.choose_by_links(number, loads) } else { None };
        for _ in 0..need.cards {
            let is_open = |entry: &&mut (usize, CardLoad)| {
                self.is_open(number, entry)
                    && chosen.as_ref().is_none_or(|chosen| chosen.contains(&entry.1.index))
            };
            let rank = |entry: &&mut (usize, CardLoad)| {
                let free = entry.1.free().0 as i64;
                (self.drawback(need, entry), if self.spread { -free } else { free })
            };
            let Some((card, load)) = loads.iter_mut().filter(is_open).min_by_key(rank) else {
                return Err(self.shortage(number, loads));
            };
            let memory = memory_on(need, load);
            self.grants.push(Grant { need: number, card: *card, memory });
            let is_suspendable = is_suspendable_on(self.demand, need, load);
            load.add(
                occupancy_of(need),
                Amount::slice(memory, need.want.core()).suspendable_if(is_suspendable),
            );
        }
        Ok(())
    }

    /// Says why the need got too few cards.
    fn shortage(&self, number: usize, loads: &[(usize, CardLoad)]) -> Shortage<'a> {
        let need = &self.demand.needs[number];
        let of_kind = || loads.iter().filter(|(card, _)| need.hardware.includes(&self.cards[*card]));
        let large = || of_kind().filter(|(_, load)| memory_on(need, load) <= load.bookable);
        let suited = || large().filter(|(_, load)| self.is_charged_for(need, load));
        let unused = suited().filter(|(card, _)| !self.has_granted(number, *card));
        let roomiest = unused.map(|(_, load)| *load).max_by_key(|load| {
            (load.slots_free() > 0 && load.is_open_to(Occupancy::Pods), load.free(), load.core_free())
        });
        match (of_kind().map(|(_, load)| load.bookable).max(), roomiest) {
            (None, _) if loads.is_empty() => Shortage::Filtered,
            (None, _) => Shortage::TooFewCards(need, 0),
            (Some(largest), _) if large().next().is_none() => Shortage::TooSmall(need, largest),
            _ if suited().next().is_none() => Shortage::Uncharged(need),
            (_, Some(load)) if suited().count() >= need.cards as usize => Shortage::Full(need, load),
            _ => Shortage::TooFewCards(need, suited().count()),
        }
    }

    fn place_all(&mut self, role: Role, loads: &mut [(usize, CardLoad)]) -> Result<(), Shortage<'a>> {
        let mut numbers: Vec<usize> =
            (0..self.demand.needs.len()).filter(|&number| self.demand.needs[number].role == role).collect();
        // The largest need goes first, since small ones fill the gaps.
        let largest_card = || {
            loads
                .iter()
                .map(|(_, load)| *load)
                .max_by_key(|load| load.bookable)
                .unwrap_or(CardLoad::empty(0, Bytes(0)))
        };
        numbers.sort_by_key(|&number| Reverse(memory_on(&self.demand.needs[number], &largest_card())));
        for number in numbers {
            if role == Role::Init {
                // Init containers run one at a time, so each is booked on its own copy of the loads.
                self.place(number, &mut loads.to_vec())?;
            } else {
                self.place(number, loads)?;
            }
        }
        Ok(())
    }

    fn pack(mut self) -> Result<Fit, Shortage<'a>> {
        let accepted = self
            .cards
            .iter()
            .enumerate()
            .filter(|(_, card)| self.demand.filters.accept(&card.model, &card.uuid));
        let mut loads = Vec::with_capacity(self.cards.len());
        loads.extend(accepted.map(|(position, card)| (position, card.load)));
        self.place_all(Role::Sidecar, &mut loads)?;
        // Init containers run beside the sidecars, and end before the main containers start.
        let has_init = self.demand.needs.iter().any(|need| need.role == Role::Init);
        let mut before_main = if has_init { loads.clone() } else { Vec::new() };
        self.place_all(Role::Main, &mut loads)?;
        self.place_all(Role::Init, &mut before_main)?;
        let used = |(_, load): &(usize, CardLoad)| 1.0 - load.free().0 as f64 / load.bookable.0.max(1) as f64;
        let is_chosen = |(card, _): &&(usize, CardLoad)| self.uses_card(*card);
        let of_fullest_card = loads.iter().filter(is_chosen).map(used).fold(0.0, f64::max);
        let of_node = loads.iter().map(used).sum::<f64>() / loads.len() as f64;
        let fullness = of_fullest_card.midpoint(of_node);
        let spread = self.demand.spread_nodes.unwrap_or(self.preferences.spread);
        let score = if spread { 1.0 - fullness } else { fullness };
        let overbooked = loads.iter().filter(is_chosen).map(|(_, load)| excess(load, Bytes(0))).max();
        Ok(Fit {
            grants: self.grants,
            score,
            overbooked: overbooked.unwrap_or_default(),
            link_shortfall: self.link_shortfall,
            loads,
        })
    }
}

pub fn fit<'a>(demand: &'a Demand, cards: &[Card], preferences: Preferences) -> Result<Fit, Shortage<'a>> {
    let pack = |spread, suggested| {
        Packer {
            demand,
            cards,
            preferences: Preferences { suggested, ..preferences },
            spread,
            grants: Vec::new(),
            link_shortfall: 0,
        }
        .pack()
    };
    let spread = demand.spread_cards.unwrap_or(preferences.spread);
    // With several containers, the first one's preference can leave no room for the next.
    let has_other_way = demand.needs.len() > 1 && (spread || preferences.suggested.is_some());
    match pack(spread, preferences.suggested) {
        Err(_) if has_other_way => pack(false, None),
        outcome => outcome,
    }
}

impl Fit {
    /// The fit as a placement. `demand` and `cards` must be those that the fit was made from.
    pub fn placement(&self, demand: &Demand, cards: &[Card]) -> Placement {
        let place = |(number, need): (usize, &Need)| {
            let mut own: Vec<_> = self.grants.iter().filter(|grant| grant.need == number).collect();
            own.sort();
            let card_grant = |grant: &Grant| CardGrant {
                uuid: cards[grant.card].uuid.clone(),
                mib: (grant.memory.0 >> 20) as u32,
            };
            Placed {
                container: need.container.clone(),
                role: need.role,
                suspendable: own.iter().all(|grant| is_suspendable_on(demand, need, &cards[grant.card].load)),
                cards: own.into_iter().map(card_grant).collect(),
                core: need.want.core(),
                whole: need.want == Want::Whole,
            }
        };
        Placement {
            version: ANNOTATION_VERSION,
            containers: demand.needs.iter().enumerate().map(place).collect(),
        }
    }
}
