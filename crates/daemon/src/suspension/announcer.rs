//! Tells the log and the orchestrator of tenants' moves.

use super::tracker::Report;
use crate::notices::Notices;
use crate::tenants::registry::Tenants;
use gpuslice_admin::api::Moves;
use std::{collections::BTreeMap, path::PathBuf};

pub fn count(moves: &Option<Moves>) -> u64 {
    moves.map_or(0, |moves| moves.count)
}

/// The news of one tenant that has been told already.
#[derive(Clone, Copy, Default)]
struct Told {
    moves_out: u64,
    moves_in: u64,
    is_lost: bool,
}

/// Keeps what has been told of each tenant, by folder.
#[derive(Default)]
pub struct Announcer(BTreeMap<PathBuf, Told>);

impl Announcer {
    pub fn announce(&mut self, tenants: &Tenants, notices: &Notices) {
        let earlier = std::mem::take(&mut self.0);
        for tenant in tenants.iter() {
            let Some(Report { shown, .. }) = tenants.mover().report(tenant.path()) else { continue };
            let told = earlier.get(tenant.path()).copied().unwrap_or_default();
            let news = [
                (shown.moves_out, told.moves_out, "GPUSuspended", "to the host"),
                (shown.moves_in, told.moves_in, "GPUResumed", "back to its card"),
            ];
            for (moves, told_count, reason, destination) in news {
                if let Some(moves) = moves
                    && moves.count > told_count
                {
                    let message = format!("has moved {destination}, in {:.1} s", moves.last_seconds);
                    notices.routine(tenant.record(), reason, &message);
                }
            }
            let is_lost = shown.state == "lost";
            if is_lost && !told.is_lost {
                let message = "has a process that the driver could not bring back";
                notices.of_tenant(tenant.record(), "GPUResumeFailed", message.into());
            }
            let told = Told { moves_out: count(&shown.moves_out), moves_in: count(&shown.moves_in), is_lost };
            self.0.insert(tenant.path().into(), told);
        }
    }
}
