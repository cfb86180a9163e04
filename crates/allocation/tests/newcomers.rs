//! Tenants that come to an overbooked card one by one, take their memory a block at a time, and then stay busy.

use gpuslice_allocation::swapping::{Member, Mobility, Situation, Step, expected_move, next_step};
use proptest::{prelude::*, test_runner::RngSeed};

const GIB: u64 = 1 << 30;
const CARD: u64 = 79 * GIB;
const SECOND: u64 = 1_000_000_000;
const TICK: u64 = SECOND / 10;
const SECONDS_PLAYED: u64 = 4 * 3600;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Card,
    Host,
    /// Until when.
    Out(u64),
    In(u64),
}

struct Tenant {
    starts_at: u64,
    held: u64,
    place: Place,
    /// When it last came back, or got a block after a wait of a second.
    got_room_at: Option<u64>,
    /// The time on the card with all its memory.
    worked: u64,
}

impl Tenant {
    fn live(&mut self, member: &mut Member, now: u64) {
        let was_waiting = member.is_waiting();
        match self.place {
            Place::Out(until) if until <= now => {
                self.place = Place::Host;
                member.ceiling = 0;
            }
            Place::In(until) if until <= now => {
                self.place = Place::Card;
                self.got_room_at = Some(now);
                member.arrived_at = now;
                member.active_at = now;
            }
            Place::Card if now < self.starts_at => member.arrived_at = now,
            Place::Card if !was_waiting => {
                self.held = member.need;
                self.worked += if self.held == member.quota { TICK } else { 0 };
                member.need = (self.held + GIB).min(member.quota);
                member.active_at = now;
            }
            _ => {}
        }
        member.on_card = if matches!(self.place, Place::Card | Place::Out(_)) { self.held } else { 0 };
        member.wants_restore = self.place == Place::Host;
        member.mobility =
            if matches!(self.place, Place::Out(_)) { Mobility::Leaving } else { Mobility::Free };
        if !was_waiting {
            member.waiting_since = now;
        }
    }
}

/// Each is given as its GiB, and the second at which it starts.
fn play(arrivals: &[(u64, u64)]) -> Vec<Tenant> {
    let member =
        |&(gib, _): &(u64, u64)| Member { is_suspendable: true, quota: gib * GIB, ..Member::default() };
    let tenant = |&(_, second): &(u64, u64)| Tenant {
        starts_at: second * SECOND,
        held: 0,
        place: Place::Card,
        got_room_at: None,
        worked: 0,
    };
    let mut members = Vec::from_iter(arrivals.iter().map(member));
    let mut tenants = Vec::from_iter(arrivals.iter().map(tenant));
    for now in (0..SECONDS_PLAYED * SECOND).step_by(TICK as usize) {
        tenants.iter_mut().zip(&mut members).for_each(|(tenant, member)| tenant.live(member, now));
        while take_step(&mut tenants, &mut members, now) {
            assert!(members.iter().map(|member| member.ceiling).sum::<u64>() <= CARD);
        }
    }
    tenants
}

/// Returns whether there may be more to do.
fn take_step(tenants: &mut [Tenant], members: &mut [Member], now: u64) -> bool {
    let situation = Situation {
        now,
        bookable: CARD,
        free: CARD - members.iter().map(|member| member.on_card).sum::<u64>(),
        host_free: u64::MAX / 4,
        is_restoring: tenants.iter().any(|tenant| matches!(tenant.place, Place::In(_))),
        is_settled: false,
        pace: 1.0,
    };
    match next_step(members, &situation) {
        Step::Raise { member, ceiling } => {
            if tenants[member].place == Place::Card && now - members[member].waiting_since >= SECOND {
                tenants[member].got_room_at = Some(now);
            }
            members[member].note_raise(&situation);
            members[member].ceiling = ceiling;
        }
        Step::Trim => members.iter_mut().for_each(|member| member.ceiling = member.ceiling.min(member.need)),
        Step::Evict(at) => {
            let unneeded = CARD - members.iter().map(|member| member.ceiling.min(member.need)).sum::<u64>();
            let can_go_on = members[at].need <= members[at].ceiling + unneeded;
            let turn = situation.turn(members[at].need);
            let stayed = tenants[at].got_room_at.map_or(turn, |since| now - since);
            assert!(stayed >= turn || !can_go_on, "{at} left after {stayed} of {turn}");
            tenants[at].place = Place::Out(now + expected_move(tenants[at].held));
            members[at].mobility = Mobility::Leaving;
        }
        Step::Restore(at) => {
            tenants[at].place = Place::In(now + expected_move(tenants[at].held));
            members[at].wants_restore = false;
        }
        Step::Wait { hopeless } => {
            assert_eq!(hopeless, []);
            return false;
        }
    }
    true
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn whoever_has_waited_for_room_gets_a_whole_turn_and_all_get_to_work(
        arrivals in prop::collection::vec((2..=79u64, 0..300u64), 2..7),
    ) {
        let seconds = Vec::from_iter(play(&arrivals).iter().map(|tenant| tenant.worked / SECOND));
        let least = SECONDS_PLAYED / (10 * arrivals.len() as u64);
        prop_assert!(seconds.iter().all(|&worked| worked > least), "{arrivals:?}: {seconds:?}");
    }
}
