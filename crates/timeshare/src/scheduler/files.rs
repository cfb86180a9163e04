//! The scheduler's access to a tenant's files, and the figures that it gives the daemon.

use core::sync::atomic::{AtomicU32, AtomicU64};
use gpuslice_abi::{Limits, Usage};

/// A handle on a tenant's files. Handles on the same tenant are equal.
pub trait Files: Clone + PartialEq {
    fn limits(&self) -> &Limits;
    /// The tenant can write anything into its usage, so `read` must trust none of it.
    fn read_usage<T>(&self, read: impl FnOnce(&Usage) -> T) -> T;
    fn has_gpu_processes(&self) -> bool;
    fn gauge(&self, slice: usize) -> &Gauge;
    /// Wakes all threads that sleep on a gate.
    fn wake(&self, gate: &AtomicU32);
}

/// The figures about a slice that the scheduler gives the rest of the daemon.
#[derive(Default)]
pub struct Gauge {
    /// The rate that the policy gives the slice, in millionths of the card.
    pub rate: AtomicU64,
    /// For how many nanoseconds its work has gone on behind a closed gate.
    pub overrun: AtomicU64,
    /// This and the next two fields divide up the nanoseconds in which the slice was paced.
    pub busy: AtomicU64,
    pub throttled: AtomicU64,
    pub idle: AtomicU64,
}
