//! Makes and destroys MIG instances, by the rules that NVIDIA documents.

use crate::capacity::MAX_CARDS;
use crate::card::SimulatedCard;
use crate::mig::{Division, Instance, MOST_INSTANCES};

fn is_in_use(card: &SimulatedCard) -> bool {
    card.memory.iter().any(|process| process.contexts > 0)
}

/// Documented: the mode changes only while nothing has the card open, not even a monitor.
fn check_mode_may_change(card: &SimulatedCard) -> Result<(), String> {
    if !card.model().has_mig() {
        return Err("that card has no MIG; simulate an a100 or h100".into());
    }
    if is_in_use(card) {
        return Err("a program uses the card".into());
    }
    match card.monitors().next() {
        Some(pid) => Err(format!(
            "process {pid} has the card open in NVML; for the daemon, see `gpuslice drain --release`"
        )),
        None => Ok(()),
    }
}

/// Gives the card `parent` the instances of `division`. An existing instance stays as it is if the division
/// still has its profile. `made` counts the instances ever made.
pub fn divide(
    cards: &mut [SimulatedCard; MAX_CARDS],
    real_count: usize,
    parent: usize,
    division: Option<Division>,
    made: &mut u8,
) -> Result<(), String> {
    if cards[parent].condition.is_in_mig_mode != division.is_some() {
        check_mode_may_change(&cards[parent])?;
    }
    let is_own = |card: &SimulatedCard| card.instance().is_some_and(|instance| instance.parent == parent);
    let mut wanted = Vec::from_iter(division.iter().flat_map(Division::profiles));
    let mut unwanted = Vec::new();
    for (place, card) in cards.iter().enumerate().filter(|(_, card)| is_own(card)) {
        match wanted.iter().position(|&profile| profile == card.instance.profile) {
            Some(position) => {
                wanted.remove(position);
            }
            None => unwanted.push(place),
        }
    }
    if unwanted.iter().any(|&place| is_in_use(&cards[place])) {
        return Err("a program uses an instance that would go".into());
    }
    let is_free = |place: &usize| cards[*place].instance().is_none() || unwanted.contains(place);
    let free = Vec::from_iter((real_count..MAX_CARDS).filter(is_free));
    if free.len() < wanted.len() {
        return Err(format!("at most {MAX_CARDS} cards and instances can be simulated; name fewer"));
    }
    for &place in &unwanted {
        cards[place].instance = Instance::default();
    }
    for (profile, place) in wanted.into_iter().zip(free) {
        let is_taken = |position| cards.iter().any(|card| is_own(card) && card.instance.position == position);
        let position = (0..MOST_INSTANCES).find(|&position| !is_taken(position)).unwrap_or(0);
        *made = made.wrapping_add(1);
        cards[place].instance = Instance { exists: true, parent, profile, position, serial: *made };
        cards[place].index = place;
        cards[place].model = cards[parent].model;
        cards[place].timeline.behaviour = cards[parent].timeline.behaviour;
    }
    cards[parent].condition.is_in_mig_mode = division.is_some();
    Ok(())
}
