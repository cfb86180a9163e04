//! Tells the log and the orchestrator of tenants' moves.

use super::tracker::Report;
use crate::notices::Notices;
use crate::tenants::registry::Tenants;
use gpuslice_admin::api::Moves;
use std::{collections::BTreeMap, path::PathBuf};

pub fn count(moves: &Option<Moves>) -> u64 {
    moves.map_or(0, |moves| moves.count)
}

/// By folder: the moves out and in that have been told of, and whether a loss has.
#[derive(Default)]
pub struct Announcer(BTreeMap<PathBuf, (u64, u64, bool)>);

impl Announcer {
    pub fn announce(&mut self, tenants: &Tenants, notices: &Notices) {
        let earlier = std::mem::take(&mut self.0);
        for tenant in tenants.iter() {
            let Some(Report { shown, .. }) = tenants.mover().report(tenant.path()) else { continue };
            let (outs, ins, was_lost) = earlier.get(tenant.path()).copied().unwrap_or_default();
            let news = [
                (shown.moves_out, outs, "GPUSuspended", "to the host"),
                (shown.moves_in, ins, "GPUResumed", "back to its card"),
            ];
            for (moves, told, reason, whither) in news {
                if let Some(moves) = moves.filter(|moves| moves.count > told) {
                    notices.routine(
                        tenant.record(),
                        reason,
                        &format!("has moved {whither}, in {:.1} s", moves.last_seconds),
                    );
                }
            }
            let is_lost = shown.state == "lost";
            if is_lost && !was_lost {
                notices.of_tenant(
                    tenant.record(),
                    "GPUResumeFailed",
                    "has a process that the driver could not bring back".into(),
                );
            }
            self.0.insert(tenant.path().into(), (count(&shown.moves_out), count(&shown.moves_in), is_lost));
        }
    }
}
