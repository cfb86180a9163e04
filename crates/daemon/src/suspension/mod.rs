//! Overbooking: the proof that a card can suspend a process, and the thread that moves tenants.

pub mod announcer;
pub mod mover;
pub mod proofs;
pub mod tracker;
pub mod trial;
