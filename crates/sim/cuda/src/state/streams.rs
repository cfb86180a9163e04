//! Streams and events.

use super::work::{Fence, Op};
use crate::device::Device;
use crate::ffi::Handle;
use gpuslice_sim::Nanos;
use std::{collections::VecDeque, sync::Arc};

pub const NON_BLOCKING: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    OfThread(libc::pthread_t),
    Created {
        blocking: bool,
    },
    /// Documented: a destroyed stream's work runs on.
    Destroyed,
}

pub struct Stream {
    pub context: Handle,
    pub device: &'static Device,
    pub kind: Kind,
    /// Its hardware queue, among those of its context.
    pub queue: usize,
    /// The work that the card has not been given yet, because its first part waits for something.
    pub held: VecDeque<Op>,
    /// Where its last work ends in the card's queue.
    pub tail: Nanos,
    pub capture: Option<Handle>,
    pub green: Option<Handle>,
}

pub struct Event {
    pub context: Handle,
    pub timed: bool,
    pub fence: Option<Arc<Fence>>,
    pub capture: Option<Handle>,
}
