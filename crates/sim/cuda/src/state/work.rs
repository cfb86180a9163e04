//! The work that streams carry, and the effects that it has once the card has served it.

use crate::device::Device;
use crate::ffi::{Address, Handle};
use gpuslice_sim::Nanos;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

/// A point in a stream.
pub struct Fence {
    pub device: &'static Device,
    pub position: OnceLock<Nanos>,
    pub timed: bool,
    pub reached_at: OnceLock<Nanos>,
}

impl Fence {
    pub fn on(device: &'static Device, timed: bool) -> Arc<Self> {
        Arc::new(Self { device, position: OnceLock::new(), timed, reached_at: OnceLock::new() })
    }
}

#[derive(Clone)]
pub enum Effect {
    None,
    Count { total: Address, mirror: Address, rounds: u64 },
    Fill { address: Address, bytes: u64, pattern: [u8; 4] },
    Copy { to: Address, from: Address, bytes: u64, pageable: [bool; 2] },
    Stamp(Arc<Fence>),
}

#[derive(Clone)]
pub enum Op {
    Work(Nanos, Effect),
    Signal(Arc<Fence>),
    Await(Arc<Fence>),
    AwaitValue {
        address: Address,
        at_least: u32,
    },
    /// Holds up its stream until this time.
    Until(Nanos),
    Call(extern "C" fn(usize), usize),
}

/// Effects with their positions in the card's queue, in the order of those positions.
pub type Effects = VecDeque<(Nanos, Effect)>;

#[derive(Default)]
pub struct Engine {
    /// The effects still to come on each device, by its ordinal.
    pub effects: BTreeMap<usize, (&'static Device, Effects)>,
    /// The last timed event in each hardware queue of each context.
    pub holding_events: BTreeMap<(Handle, usize), Arc<Fence>>,
    pub thread: Option<Thread>,
    pub parked: bool,
}
