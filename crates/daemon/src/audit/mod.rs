//! Compares the ledgers with NVML, which also sees what never passed the shim.

pub mod auditor;
pub mod findings;
pub mod identify;
pub mod memory;
pub mod outsiders;
pub mod survey;
pub mod time;
pub mod violations;
