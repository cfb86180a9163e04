//! The jobs that wait for room.

use super::suitability::CardNeeds;
use crate::tenants::record::Record;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_allocation::Candidate;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

pub const MOST_PER_USER: usize = 10_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Waiter {
    version: u32,
    /// The id is a secret, which keeps other users from the job's FIFO.
    pub id: String,
    /// The record of the future tenant, which has no slices yet.
    pub record: Record,
    pub candidate: Candidate,
    /// The cards as the job names them, which gives them their order.
    pub named_cards: Option<String>,
    /// When an operator moved the job to the head of the queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promoted_at: Option<u64>,
    /// A job without these keeps the cards that it was eligible for when it came.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<CardNeeds>,
}

impl Waiter {
    pub fn new(id: String, record: Record, candidate: Candidate, named_cards: Option<String>) -> Self {
        Self { version: FORMAT_VERSION, id, record, candidate, named_cards, promoted_at: None, needs: None }
    }
}

#[derive(Default)]
pub struct Queue {
    /// Each user's jobs, the oldest first. A user without jobs has no entry.
    by_user: BTreeMap<u32, VecDeque<Waiter>>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.by_user.is_empty()
    }

    pub fn users(&self) -> impl Iterator<Item = (u32, &VecDeque<Waiter>)> {
        self.by_user.iter().map(|(uid, waiters)| (*uid, waiters))
    }

    pub fn of_user(&self, uid: u32) -> impl DoubleEndedIterator<Item = &Waiter> {
        self.by_user.get(&uid).into_iter().flatten()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.by_user.values().flatten()
    }

    pub fn push(&mut self, waiter: Waiter) {
        self.by_user.entry(waiter.record.uid).or_default().push_back(waiter);
    }

    /// Gives a job that could not be started after all its old place.
    pub fn put_back(&mut self, waiter: Waiter) {
        let waiters = self.by_user.entry(waiter.record.uid).or_default();
        let place = waiters.partition_point(|other| other.candidate.queued_at < waiter.candidate.queued_at);
        waiters.insert(place, waiter);
    }

    pub fn remove(&mut self, uid: u32, id: &str) -> Option<Waiter> {
        let waiters = self.by_user.get_mut(&uid)?;
        let position = waiters.iter().position(|waiter| waiter.id == id)?;
        let waiter = waiters.remove(position);
        self.by_user.retain(|_, waiters| !waiters.is_empty());
        waiter
    }

    pub fn promote(&mut self, id: &str, now: u64) {
        if let Some(waiter) = self.by_user.values_mut().flatten().find(|waiter| waiter.id == id) {
            waiter.promoted_at = Some(now);
        }
    }

    /// `eligible` has the jobs' new cards, by id. Other jobs keep their cards.
    pub fn set_eligible(&mut self, eligible: &BTreeMap<String, u64>) {
        for waiter in self.by_user.values_mut().flatten() {
            if let Some(&cards) = eligible.get(&waiter.id) {
                waiter.candidate.eligible = cards;
            }
        }
    }

    pub fn retain(&mut self, stays: impl Fn(&Waiter) -> bool) {
        for waiters in self.by_user.values_mut() {
            waiters.retain(&stays);
        }
        self.by_user.retain(|_, waiters| !waiters.is_empty());
    }
}
