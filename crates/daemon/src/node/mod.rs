//! The node: the books, and all that they are about. It runs on one thread, which waits for no disk, card or process.
//!
//! `coordinator.rs` carries out what the books decide. Each kind of request has a file of its own.

pub mod card_changes;
pub mod choices;
pub mod coordinator;
pub mod drains;
pub mod enrolment;
pub mod growth;
pub mod hardware;
pub mod holds;
pub mod jobs;
pub mod moves;
pub mod operation;
pub mod orchestration;
pub mod pods;
pub mod policies;
pub mod resizing;
pub mod rounds;
pub mod settings;
pub mod startup;
pub mod status;
pub mod stopping;
pub mod watch;
