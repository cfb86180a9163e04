//! Decides whether a slice may change its size.

use crate::card::{Amount, CardLoad};
use crate::quantity::{Bytes, InvalidValue, Memory, Share};

/// A field of None stays as it is. A `core` of `Some(None)` takes the share away.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Change {
    pub memory: Option<Memory>,
    pub core: Option<Option<Share>>,
}

impl Change {
    pub fn new(memory: Option<Memory>, core: Option<Option<Share>>) -> Result<Self, InvalidValue> {
        if memory.is_none() && core.is_none() {
            return Err(InvalidValue("nothing to change; give --memory, --core or both"));
        }
        Ok(Self { memory, core })
    }
}

/// A slice as it is.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    pub memory: Bytes,
    pub core: Option<Share>,
    pub used: Bytes,
    pub suspendable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ResizeRefusal {
    #[error(
        "the tenant holds {used} on card {card}, more than {asked}; free some first, or ask for {used} or more"
    )]
    BelowUse { card: u32, asked: Bytes, used: Bytes },
    #[error("card {card} has {free} free, so the slice can grow to {most} but not to {asked}; ask for less")]
    NoMemory { card: u32, asked: Bytes, free: Bytes, most: Bytes },
    #[error(
        "card {card} has {free}% of its time free, so the share can be {most}% but not {asked}%; shrink another tenant first"
    )]
    NoTime { card: u32, asked: u32, free: u32, most: u32 },
}

/// Returns the new memory quota. `load` includes the slice as it is.
pub fn resize(load: &CardLoad, held: Held, change: Change) -> Result<Bytes, ResizeRefusal> {
    let card = load.index;
    let asked = change.memory.map_or(held.memory, |memory| memory.on_card(load.bookable));
    let own = Amount::slice(held.memory, held.core).suspendable_if(held.suspendable);
    let without_own = CardLoad { booked: load.booked.minus(own), ..*load };
    let most = without_own.free_for(held.suspendable).max(held.memory);
    if asked > most {
        return Err(ResizeRefusal::NoMemory { card, asked, free: most.saturating_sub(held.memory), most });
    }
    if asked < held.memory && asked < held.used {
        return Err(ResizeRefusal::BelowUse { card, asked, used: Bytes::mib(held.used.0.div_ceil(1 << 20)) });
    }
    let asked_core = change.core.unwrap_or(held.core).map_or(0, Share::percent);
    let free = load.core_free();
    let most_core = held.core.map_or(0, Share::percent) + free;
    if asked_core > most_core {
        return Err(ResizeRefusal::NoTime { card, asked: asked_core, free, most: most_core });
    }
    Ok(asked)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::card::Occupancy;
    use proptest::{prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_change_is_granted_just_when_the_card_and_the_use_allow_it(
            [others, own, asked] in [0..500u64, 1..500u64, 1..1200u64],
            [others_core, own_core, asked_core] in [0..=50u32, 0..=50u32, 0..=100u32],
            used_percent in 0..=100u64,
        ) {
            let share = |percent: u32| Share::try_from(percent).ok();
            let mut load = CardLoad::empty(0, Bytes::mib(1000));
            load.add(Occupancy::Open, Amount::slice(Bytes::mib(others), share(others_core)));
            load.add(Occupancy::Open, Amount::slice(Bytes::mib(own), share(own_core)));
            let used = own * used_percent / 100;
            let held = Held { memory: Bytes::mib(own), core: share(own_core), used: Bytes::mib(used), suspendable: false };
            let change = Change { memory: Some(Memory::Amount(Bytes::mib(asked))), core: Some(share(asked_core)) };
            let fits = others + asked <= 1000 && asked >= used && others_core + asked_core <= 100;
            prop_assert_eq!(resize(&load, held, change).ok(), fits.then_some(Bytes::mib(asked)));
        }
    }
}
