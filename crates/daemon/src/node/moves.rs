//! The node's part in suspension: moves by hand, tenants that become resident, and the news of moves.

use super::admission::Caller;
use super::allocations::Allocations;
use crate::error::Error;
use crate::gpu::cards::Cards;
use crate::notices::Notices;
use crate::suspension::{mover::Command, proofs::Proofs, tracker::Report};
use crate::tenants::{record::Record, registry::Tenants, tenant::Tenant};
use gpuslice_admin::api::Moves;
use gpuslice_allocation::TenantName;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A card that is out of service may still move memory.
const FAULT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

/// A move that somebody has asked for.
#[derive(Clone)]
pub struct Order {
    direction: Direction,
    name: TenantName,
    folder: PathBuf,
    before: Report,
    given_at: Instant,
}

fn count(moves: &Option<Moves>) -> u64 {
    moves.map_or(0, |moves| moves.count)
}

impl Order {
    pub fn give(name: &str, direction: Direction, caller: Caller, tenants: &Tenants) -> Result<Self, Error> {
        let in_pod = tenants.find(|record| caller.is_operator() && record.name.to_string() == name);
        let tenant = in_pod.map_or_else(|| caller.authorize(name, tenants), Ok)?;
        let (record, folder) = (tenant.record(), tenant.path().to_owned());
        match (record.suspendable, &record.pinned_because) {
            (false, None) if record.without_shim && direction == Direction::In => {}
            (false, None) => return Err(Error::NotSuspendable(record.name.clone())),
            (false, Some(reason)) if direction == Direction::Out => {
                return Err(Error::Immovable(record.name.clone(), reason.clone()));
            }
            _ => {}
        }
        let before = tenants.mover().report(&folder).unwrap_or_default();
        let command = if direction == Direction::Out { Command::Suspend } else { Command::Resume };
        tenants.mover().order(|taken| command(folder.clone(), taken));
        Ok(Self { direction, name: record.name.clone(), folder, before, given_at: Instant::now() })
    }

    pub fn is_done(&self, tenants: &Tenants) -> Result<bool, Error> {
        if let Some(tenant) = tenants.find(|record| record.without_shim && record.name == self.name) {
            return Ok(!tenant.must_not_start());
        }
        let report = tenants.mover().report(&self.folder);
        let fault = tenants.iter().find(|tenant| tenant.path() == self.folder).and_then(Tenant::fault);
        let is_stuck = |report: &Report| {
            !report.shown.state.starts_with("moving") && self.given_at.elapsed() >= FAULT_PATIENCE
        };
        if let Some(fault) = fault.filter(|_| report.as_ref().is_none_or(is_stuck)) {
            return Err(Error::Immovable(self.name.clone(), format!("cannot move, as {fault}")));
        }
        let report = report.ok_or_else(|| Error::NoSuchTenant(self.name.to_string()))?;
        match self.direction {
            Direction::In if report.shown.state == "lost" => {
                Err(Error::Immovable(self.name.clone(), "could not be brought back by the driver".into()))
            }
            Direction::In if report.failed_returns > self.before.failed_returns => {
                Err(Error::Immovable(self.name.clone(), report.shown.obstacle.unwrap_or_default()))
            }
            Direction::In => Ok(report.is_all_in),
            Direction::Out if report.failed_exits > self.before.failed_exits => {
                Err(Error::Immovable(self.name.clone(), report.shown.obstacle.unwrap_or_default()))
            }
            // A busy one is back at once.
            Direction::Out => {
                Ok(report.is_all_out || count(&report.shown.moves_out) > count(&self.before.shown.moves_out))
            }
        }
    }
}

/// Makes resident the tenants that have asked for it, where the others could still come back.
pub fn pin(tenants: &mut Tenants, allocations: &mut Allocations, cards: &Cards, notices: &Notices) {
    let asking = tenants.iter().filter(|tenant| tenant.record().suspendable).filter_map(|tenant| {
        Some((tenant.path().to_owned(), tenants.mover().report(tenant.path())?.lasting_obstacle?.in_words()))
    });
    for (path, reason) in Vec::from_iter(asking) {
        let Some(tenant) = tenants.at(&path) else { continue };
        let pinned =
            Record { suspendable: false, pinned_because: Some(reason.into()), ..tenant.record().clone() };
        allocations.restore(&pinned);
        let mut own_cards =
            allocations.table().cards().into_iter().filter(|card| pinned.slice_on(&card.uuid).is_some());
        if own_cards.all(|card| card.load.has_room_for_turns()) && tenant.rewrite(pinned).is_ok() {
            notices.of_tenant(
                tenant.record(),
                "GPUKeptResident",
                format!("is resident from now on: it {reason}"),
            );
        } else {
            allocations.restore(tenant.record());
            tenant.folder().limits.orders.pin_refusals.fetch_add(1, SeqCst);
            tenant.folder().signal();
        }
        tenants.tell_mover(cards);
    }
}

/// For a tenant that asked to be suspendable.
pub fn why_resident(record: &Record, proofs: &Proofs) -> Option<String> {
    let reason = match &record.slices[..] {
        _ if record.suspendable => return None,
        _ if record.without_shim => "it runs without the shim".into(),
        [slice] => format!("card {} cannot suspend: {}", slice.card, proofs.failure(&slice.card_uuid)?),
        _ => "only a tenant with one card can be suspended".into(),
    };
    Some(format!("the slice is resident, as {reason}"))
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
