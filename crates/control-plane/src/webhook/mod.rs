//! The admission webhook: it checks requests, and rewrites them into the resources that nodes offer.

pub mod certificate;
pub mod leftovers;
pub mod lookups;
pub mod missed;
pub mod mutation;
pub mod ownership;
pub mod review;
pub mod updates;
