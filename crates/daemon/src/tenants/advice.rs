//! The advice that the shim adds to its message when a tenant's memory runs out.

use super::record::{Kind, Record};
use gpuslice_abi::SIZE_MARK as SIZE;
use gpuslice_admin::api::SLURM_REQUEST;

/// The text of `gpuslice_abi::ADVICE_FILE`.
pub fn advice(record: &Record) -> String {
    let is_slurms = record.request_id.as_ref().is_some_and(|id| id.starts_with(SLURM_REQUEST));
    let limit = record.slices.iter().filter_map(|slice| slice.limit).min();
    let option = if limit.is_some() { "--memory-limit" } else { "--memory" };
    let way = match &record.kind {
        Kind::Command if is_slurms => "ask Slurm for a larger part of the card, with --gres".into(),
        Kind::Command => format!("start the job with `gpuslice run {option} {SIZE} -- COMMAND`"),
        Kind::Device { device } if record.is_size_fixed => format!("ask root to resize {device} to {SIZE}"),
        Kind::Device { device } => format!("use `gpuslice resize {device} --memory {SIZE}`"),
        Kind::Container { .. } => format!("ask for {SIZE} in the pod's resources"),
        Kind::Claim { .. } => format!("ask for {SIZE} in the claim"),
    };
    let most = record.most_memory.map(|most| (most.0 >> 20).to_string()).unwrap_or_default();
    let growth = limit.map(|limit| format!("it may grow to {limit}; ")).unwrap_or_default();
    format!("{most}\n{growth}for more, {way}")
}
