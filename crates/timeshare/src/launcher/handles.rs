//! The driver's objects and calls, as the launcher knows them.

pub type Context = usize;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Event {
    pub handle: usize,
    /// The card records when it reaches a timed event. Of an untimed one, it only says whether it has been reached.
    pub is_timed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub context: Context,
    pub handle: usize,
    /// Tells per-thread streams apart, which share a handle. Zero for others.
    pub thread: usize,
}

/// Why a stream's launches stop for now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Break {
    /// The program records an event, or is held back.
    Event,
    /// The program waits for the stream.
    Synchronisation,
    /// No launch will follow.
    Destruction,
    /// The stream is about to wait for something that takes no card time, such as an event or a copy over the bus.
    Dependency,
}
