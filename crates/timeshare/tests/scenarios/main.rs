//! Launchers and the scheduler together, on the simulator's timeline, in virtual time.

mod bursts;
mod cards;
mod hosts;
mod meter;
mod mixes;
mod policies;
mod priority;
mod programs;
mod shares;
mod simulation;
mod stalls;
