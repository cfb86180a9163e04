//! The size and share that a container wants of a card, and the error for a bad request.

use crate::names::BLOCK_MIB;
use gpuslice_allocation::{Bytes, Share};

/// The field at fault, and the advice for the user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct BadRequest {
    pub field: String,
    pub problem: String,
}

impl BadRequest {
    pub fn in_annotation(name: &str, problem: impl ToString) -> Self {
        Self { field: format!("metadata.annotations[{name}]"), problem: problem.to_string() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Mib(u64),
    Thousandths(u64),
}

impl Size {
    /// A fraction is of what the card offers, in whole blocks, so that two halves fit.
    pub fn mib_on(self, bookable: Bytes) -> u64 {
        match self {
            Self::Mib(mib) => mib,
            Self::Thousandths(part) => ((bookable.0 >> 20) * part / 1000 / BLOCK_MIB).max(1) * BLOCK_MIB,
        }
    }

    pub fn blocks_on(self, bookable: Bytes) -> u64 {
        self.mib_on(bookable).div_ceil(BLOCK_MIB)
    }
}

/// A container's request for each of its cards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Slice { size: Size, core: Option<Share> },
    Whole,
}

impl Want {
    pub fn size(self) -> Size {
        if let Self::Slice { size, .. } = self { size } else { Size::Thousandths(1000) }
    }

    pub fn core(self) -> Option<Share> {
        if let Self::Slice { core, .. } = self { core } else { None }
    }

    /// As in xGPU, all of a card's time takes the card.
    pub fn is_exclusive(self) -> bool {
        self == Self::Whole || self.core().map(Share::percent) == Some(100)
    }
}
