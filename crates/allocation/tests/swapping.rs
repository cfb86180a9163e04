//! Overbooking's rule, and a card of suspendable tenants in virtual time.

use gpuslice_allocation::swapping::{Member, Mobility, Situation, Step, expected_move, next_step};
use gpuslice_allocation::{Amount, Bytes, CardLoad, Factor, Memory, Occupancy};
use proptest::{prelude::*, test_runner::RngSeed};

const GIB: u64 = 1 << 30;
const CARD: u64 = 79 * GIB;
const TICK: u64 = 250_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Card,
    Host,
    /// Until when.
    Out(u64),
    In(u64),
}

/// Plays tenants that are always busy for four hours. Returns each one's time on the card, and its time moving.
fn play(sizes: &[u64]) -> Vec<[u64; 2]> {
    let member =
        |&gib: &u64| Member { is_suspendable: true, quota: gib * GIB, need: gib * GIB, ..Member::default() };
    let mut members = Vec::from_iter(sizes.iter().map(member));
    let (mut places, mut times) = (vec![Place::Host; sizes.len()], vec![[0; 2]; sizes.len()]);
    for now in (0..4 * 3600 * 4).map(|tick| tick * TICK) {
        for ((member, place), time) in members.iter_mut().zip(&mut places).zip(&mut times) {
            match *place {
                Place::Out(until) if until <= now => {
                    (*place, member.ceiling, member.on_card, member.waiting_since) = (Place::Host, 0, 0, now)
                }
                Place::In(until) if until <= now => {
                    (*place, member.on_card, member.arrived_at, member.active_at) =
                        (Place::Card, member.need, now, now)
                }
                Place::Card => (time[0], member.active_at) = (time[0] + TICK, now),
                Place::Out(_) | Place::In(_) => time[1] += TICK,
                Place::Host => {}
            }
            member.wants_restore = *place == Place::Host;
            member.mobility = if matches!(place, Place::Out(_)) { Mobility::Leaving } else { Mobility::Free };
        }
        let free = CARD - members.iter().map(|member| member.on_card).sum::<u64>();
        let is_restoring = places.iter().any(|place| matches!(place, Place::In(_)));
        let situation = Situation {
            now,
            bookable: CARD,
            free,
            host_free: u64::MAX / 4,
            is_restoring,
            is_settled: false,
            pace: 1.0,
        };
        match next_step(&members, &situation) {
            Step::Raise { member, ceiling } => members[member].ceiling = ceiling,
            Step::Evict(at) => places[at] = Place::Out(now + expected_move(members[at].need)),
            Step::Restore(at) => {
                assert!(!is_restoring && members[at].need <= free.min(members[at].ceiling));
                places[at] = Place::In(now + expected_move(members[at].need));
            }
            step => assert_eq!(step, Step::Wait { hopeless: Vec::new() }),
        }
        assert!(members.iter().map(|member| member.ceiling).sum::<u64>() <= CARD);
    }
    times
}

#[test]
fn equal_tenants_get_equal_time_and_fill_the_card() {
    let on_card = Vec::from_iter(play(&[20; 7]).iter().map(|time| time[0] as f64 / (4.0 * 3600e9)));
    assert!(on_card.iter().all(|part| (0.37..0.43).contains(part)), "{on_card:?}");
}

#[test]
fn a_factor_of_5_gives_an_h100_twenty_slices_of_20_gib_and_a_factor_of_1_gives_nothing_more() {
    let fitting = |factor: &str| {
        let mut card = CardLoad {
            overbook: factor.parse().ok(),
            max_slices: 99,
            ..CardLoad::empty(0, Bytes::mib(80_880))
        };
        let next = |_: &u32| {
            let fits = card.fits(Memory::Amount(Bytes(20 * GIB)), None, true);
            card.add(
                Occupancy::Open,
                Amount::slice(Bytes(20 * GIB), None).suspendable_if(card.honours(true)),
            );
            fits
        };
        (0..).take_while(next).count()
    };
    assert_eq!(["5", "1", "none"].map(fitting), [20, 3, 3]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

    #[test]
    fn nobody_starves_and_a_tenth_of_the_time_at_most_goes_on_moving(sizes in prop::collection::vec(2..=79u64, 2..10)) {
        for [on_card, moving] in play(&sizes) {
            prop_assert!(on_card > 4 * 3_600_000_000_000 / (8 * sizes.len() as u64), "{on_card}");
            prop_assert!(moving * 10 <= on_card + moving, "{moving} of {on_card}");
        }
    }

    #[test]
    fn whatever_is_admitted_leaves_residents_their_memory_and_each_other_slice_a_way_back(
        factor in 1.0..20.0f64,
        requests in prop::collection::vec((1..40_000u64, any::<bool>()), 0..40),
    ) {
        let mut card = CardLoad { overbook: Factor::try_from(factor).ok(), ..CardLoad::empty(0, Bytes(CARD)) };
        let (mut resident, mut suspendable) = (0, vec![0]);
        for (bytes, wish) in requests.into_iter().map(|(mib, wish)| (Bytes::mib(mib), wish)) {
            if card.fits(Memory::Amount(bytes), None, wish) {
                card.add(Occupancy::Open, Amount::slice(bytes, None).suspendable_if(wish));
                if wish { suspendable.push(bytes.0) } else { resident += bytes.0 }
            }
            prop_assert!(resident + suspendable.iter().max().unwrap() <= CARD && card.committed(card.booked).0 <= CARD);
            prop_assert!(suspendable.iter().sum::<u64>() as f64 <= (factor + 0.005) * 1.02 * (CARD - resident) as f64);
        }
    }
}
