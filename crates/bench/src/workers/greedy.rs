//! A program that asks for more memory than it has, and carries on.

use crate::gpu::{self, Gpu, MIB};
use anyhow::Result;
use serde::{Deserialize, Serialize};

const PIECE_MIB: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub held_mib: usize,
    /// The driver's error code, or None if the program got all that it asked for.
    pub error: Option<i32>,
}

pub fn run(gpu: &Gpu, mib: usize) -> Result<Refusal> {
    let mut refusal = Refusal { held_mib: 0, error: None };
    while refusal.held_mib < mib && refusal.error.is_none() {
        match gpu::allocate(PIECE_MIB * MIB) {
            Ok(_) => refusal.held_mib += PIECE_MIB,
            Err(failure) => refusal.error = Some(failure.code),
        }
    }
    gpu.burn(1, 10, None)?;
    gpu.synchronize()?;
    Ok(refusal)
}
