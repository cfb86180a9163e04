//! Who has the turn on a card, and who is to have it next.

use super::contender::Rank;
use gpuslice_abi::Nanos;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pub contender: usize,
    pub rank: Rank,
    pub until: Nanos,
    /// The turn is lost at this time, unless it has been started.
    pub lapses_at: Option<Nanos>,
}

/// A turn that starts on several cards at once.
#[derive(Debug, Clone, Copy)]
pub struct Booked {
    pub contender: usize,
    /// Others may use the card until then.
    pub at: Nanos,
    /// `at` moves when a neighbour's kernel runs on, but not past this time.
    pub latest: Nanos,
    /// The turn's time has come, and all of the tenant's cards are free.
    pub is_due: bool,
}
