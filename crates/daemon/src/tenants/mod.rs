//! The tenants: their records, their shared files, their processes and their turns on the cards.

mod advice;
pub mod arbiter;
pub mod ending;
pub mod folder;
pub mod keeper;
pub mod lasting;
pub mod members;
pub mod membership;
pub mod places;
pub mod record;
pub mod registry;
pub mod resize;
pub mod rings;
pub mod takeover;
pub mod tenant;
