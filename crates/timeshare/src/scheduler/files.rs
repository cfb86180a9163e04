//! What the scheduler needs of the daemon, and tells it.

use core::sync::atomic::{AtomicU32, AtomicU64};
use gpuslice_abi::{Limits, Usage};

/// A handle on a tenant's files. Handles on the same tenant are equal.
pub trait Files: Clone + PartialEq {
    fn limits(&self) -> &Limits;
    /// Nothing in it is trusted.
    fn read_usage<T>(&self, read: impl FnOnce(&Usage) -> T) -> T;
    fn has_gpu_processes(&self) -> bool;
    fn gauge(&self, slice: usize) -> &Gauge;
    /// Wakes all threads that sleep on a gate.
    fn wake(&self, gate: &AtomicU32);
}

/// What the scheduler tells the rest of the daemon about a slice.
#[derive(Default)]
pub struct Gauge {
    /// What the policy gives it, in millionths of the card.
    pub rate: AtomicU64,
    /// For how many nanoseconds its work has gone on behind a closed gate.
    pub overrun: AtomicU64,
    /// Nanoseconds, while it was paced.
    pub busy: AtomicU64,
    pub throttled: AtomicU64,
    pub idle: AtomicU64,
}
