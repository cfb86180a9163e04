//! The node as a whole: who is admitted, what is booked, and what is shown. It runs on one thread.

pub mod admission;
pub mod allocations;
pub mod coordinator;
pub mod enrolment;
pub mod jobs;
pub mod limits;
pub mod moves;
pub mod orchestration;
pub mod policies;
pub mod settings;
pub mod status;
pub mod stopping;
