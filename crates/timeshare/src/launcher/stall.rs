//! The way out of deadlock. Work in flight may be waiting for a launch that is held back, as in a
//! collective. So for as long as work is overdue, as much again may be launched, and is charged.

use super::Shape;
use super::shared::Shared;
use crate::tuning::{FIRST_TRICKLE, TRICKLE, TURN};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::Nanos;

/// A batch of this process that has run far past its price.
pub(super) struct Stall {
    pub batch: u64,
    pub since: Nanos,
    pub shapes: Vec<Shape>,
}

impl Stall {
    pub fn looks_like_a_wait(&self) -> bool {
        self.shapes.iter().all(|shape| shape.is_of_one_block())
    }
}

/// What has been let through for the stall that began at `since`.
#[derive(Default)]
pub(super) struct Released {
    since: Nanos,
    price: Nanos,
    launches: u64,
    pub at: Nanos,
}

impl Released {
    /// Whether a launch that the rules hold back may go, for a stall here or on another of the tenant's cards.
    pub fn lets_pass(
        &mut self,
        own: Option<&Stall>,
        shared: &Shared,
        now: Nanos,
        shape: Shape,
        price: Nanos,
    ) -> bool {
        let of_peers = || shared.busy_peers(now).map(|peer| peer.stalled_since.load(Relaxed)).max();
        let Some(since) =
            own.map(|stall| stall.since).or_else(of_peers).filter(|&since| since != 0 && since <= now)
        else {
            return false;
        };
        if self.since != since {
            *self = Self { since, ..Self::default() };
        }
        let overdue = now.saturating_sub(since);
        let is_earned = match own {
            Some(stall) if stall.shapes.contains(&shape) => false,
            // Deep in debt it still helps a little, or two cards' waits would each deepen the other's debt.
            _ if shared.is_overdrawn() => self.price.saturating_add(price) <= overdue.min(TURN),
            _ => self.price <= overdue,
        };
        let passes = is_earned || (own.is_some() && overdue >= FIRST_TRICKLE + self.launches * TRICKLE);
        if passes {
            (self.price, self.at) = (self.price.saturating_add(price), now);
            self.launches += u64::from(!is_earned);
            if own.is_none() {
                shared.all_usage.coupled_at.store(now, Relaxed);
            }
        }
        passes
    }
}
