//! The sizes of the board's tables.

/// How many real cards and MIG instances a board has room for. The real cards come first.
pub const MAX_CARDS: usize = 16;
/// How many processes can use the cards at once.
pub const SEATS: usize = 512;
/// How many pieces of exported memory a card can have at once.
pub const EXPORTS: usize = 64;

/// The number of a process's seat on the board, below `SEATS`.
pub type Client = usize;
