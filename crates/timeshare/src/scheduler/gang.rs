//! A tenant's cards take their turns together, because a kernel may wait for its peer on another card.

use super::arbiter::Arbiter;
use super::contender::Standing;
use super::holder::Booked;
use crate::tuning::{LIGHT_DEPTH, LONGEST_TURN, SLOWEST_ROUND, TURN};
use alloc::vec::Vec;
use gpuslice_abi::Nanos;

/// Notes and returns whether the slices must pay off their debts together.
///
/// A kernel that waits for an overdrawn peer is charged for the wait, and so overdraws its own slice. If the peer then
/// went on alone, it would wait in turn, and at shares below 50 each wait would be longer than the last.
fn follow_joint_debt(slices: &mut [(&mut Arbiter, usize)]) -> bool {
    let mut overdrawn = 0;
    let mut has_late_work = false;
    let mut has_debt = false;
    let mut was_joint = false;
    for (card, contender) in slices.iter() {
        let seen = card.contenders[*contender].seen;
        let bucket = &card.buckets[*contender];
        overdrawn += usize::from(card.is_overdrawn(*contender));
        has_late_work |= seen.busy && seen.ends_at.is_none();
        has_debt |= bucket.credit < 0;
        was_joint |= bucket.has_joint_debt;
    }
    let is_joint = (overdrawn > 1 && has_late_work) || (has_debt && was_joint);
    for (card, contender) in slices {
        card.buckets[*contender].has_joint_debt = is_joint;
    }
    is_joint
}

/// Books one tenant's turns for the same moment on all its cards. Each slice is given as its card's arbiter and its
/// number there. Call this between `observe` and `decide`.
pub fn align(mut slices: Vec<(&mut Arbiter, usize)>, now: Nanos) {
    let has_joint_debt = follow_joint_debt(&mut slices);
    let is_coupled =
        has_joint_debt || slices.iter().any(|(card, contender)| card.contenders[*contender].seen.is_coupled);
    let is_busy = slices.iter().any(|(card, contender)| card.buckets[*contender].wants_card);
    for (card, contender) in &mut slices {
        card.buckets[*contender].is_awaited =
            is_busy && card.contenders[*contender].wanted_within(SLOWEST_ROUND, now);
    }
    let (mut gang, mut single): (Vec<_>, Vec<_>) = slices.into_iter().partition(|(card, contender)| {
        let own = &card.contenders[*contender];
        card.limits_anyone() && (own.wanted_within(LONGEST_TURN, now) || (is_coupled && own.is_active(now)))
    });
    if gang.len() < 2 {
        single.append(&mut gang);
    }
    for (card, contender) in single {
        card.contenders[contender].standing = Standing::Single;
        if card.booked.is_some_and(|booked| booked.contender == contender) {
            card.booked = None;
        }
    }
    let is_ready =
        gang.iter().all(|(card, contender)| card.booked.is_none() && card.is_solvent(*contender, now));
    for (card, contender) in &mut gang {
        // A slice with credit to spare runs by itself, unless its kernels would only wait for the other cards.
        let has_surplus = card.buckets[*contender].credit >= card.buckets[*contender].reserve() * 9 / 10;
        let is_booked = card.booked.is_some_and(|booked| booked.contender == *contender);
        card.contenders[*contender].standing = if is_ready {
            Standing::Ready
        } else if has_surplus && !is_coupled && !is_booked {
            Standing::Single
        } else {
            Standing::HeldBack
        };
    }
    let free_at = gang.iter().filter_map(|(card, contender)| card.free_at(*contender, now)).max();
    let is_unused = gang.iter().all(|(card, contender)| card.turn.is_none() || card.holds(*contender));
    let is_next = is_ready && gang.iter().any(|(card, contender)| card.next_holder(now) == Some(*contender));
    for (card, contender) in &mut gang {
        if is_next {
            let at = free_at.unwrap_or(now);
            card.booked = Some(Booked { contender: *contender, at, latest: at + TURN, is_due: false });
        }
        if let Some(booked) = card.booked.as_mut().filter(|booked| booked.contender == *contender) {
            booked.at = booked.at.max(free_at.unwrap_or(0)).min(booked.latest);
            booked.is_due = free_at.is_none() && (booked.at <= now + LIGHT_DEPTH / 2 || is_unused);
        }
    }
}
