//! What the shim adds when a tenant's memory runs out.

use super::record::{Kind, Record};
use gpuslice_abi::SIZE_MARK as SIZE;

pub fn advice(record: &Record) -> String {
    let is_slurms = record.request_id.as_ref().is_some_and(|id| id.starts_with("slurm "));
    let way = match &record.kind {
        Kind::Command if is_slurms => "ask Slurm for a larger part of the card, with --gres".into(),
        Kind::Command => format!("start the job with `gpuslice run --memory {SIZE} -- COMMAND`"),
        Kind::Device { device } => format!("use `gpuslice resize {device} --memory {SIZE}`"),
        Kind::Container { .. } => format!("ask for {SIZE} in the pod's resources"),
        Kind::Claim { .. } => format!("ask for {SIZE} in the claim"),
    };
    format!("for more, {way}")
}
