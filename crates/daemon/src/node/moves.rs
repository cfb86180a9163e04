//! The node's part in suspension: moves by hand, and tenants that become resident.

use super::coordinator::Node;
use crate::books::{events::Event, requests::Caller};
use crate::error::Error;
use crate::suspension::{announcer::count, mover::Command, proofs::Proofs, tracker::Report};
use crate::tenants::{record::Record, registry::Tenants, tenant::Tenant};
use gpuslice_allocation::TenantName;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// How long a move is awaited on a card that is out of service. Such a card may still be able to move memory.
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
    /// The mover's report from before the order, against which new moves and failures are counted.
    before: Report,
    given_at: Instant,
}

impl Order {
    /// Orders the move. `is_done` may be asked once the returned receiver has closed.
    pub fn give(
        node: &Node,
        name: &str,
        direction: Direction,
        caller: Caller,
    ) -> Result<(Self, oneshot::Receiver<()>), Error> {
        let tenants = &node.tenants;
        // An operator may also move the tenant of a pod, which `authorize` refuses.
        let tenant = match tenants.find(|record| record.name.to_string() == name) {
            Some(tenant) if caller.is_operator => tenant,
            _ => node.authorize(name, caller)?,
        };
        let record = tenant.record();
        let folder = tenant.path().to_owned();
        match (record.suspendable, &record.pinned_because) {
            // For a tenant without the shim, moving in means waiting until others have made room.
            (false, None) if record.without_shim && direction == Direction::In => {}
            (false, None) => return Err(Error::NotSuspendable(record.name.clone())),
            (false, Some(reason)) if direction == Direction::Out => {
                return Err(Error::Immovable(record.name.clone(), reason.clone()));
            }
            _ => {}
        }
        let before = tenants.mover().report(&folder).unwrap_or_default();
        let command = if direction == Direction::Out { Command::Suspend } else { Command::Resume };
        let receipt = tenants.mover().order(|receipt| command(folder.clone(), receipt));
        let order = Self { direction, name: record.name.clone(), folder, before, given_at: Instant::now() };
        Ok((order, receipt))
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
        if let Some(fault) = fault
            && report.as_ref().is_none_or(is_stuck)
        {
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
            // A busy tenant is back at once, so its move may show only in the count.
            Direction::Out => {
                Ok(report.is_all_out || count(&report.shown.moves_out) > count(&self.before.shown.moves_out))
            }
        }
    }
}

/// Makes resident the tenants that have asked for it, where the others could still come back.
pub fn pin(node: &mut Node) {
    let asking = node.tenants.iter().filter(|tenant| tenant.record().suspendable).filter_map(|tenant| {
        let reason = node.tenants.mover().report(tenant.path())?.lasting_obstacle?.in_words();
        Some((tenant.path().to_owned(), tenant.record().clone(), reason))
    });
    for (path, old, reason) in Vec::from_iter(asking) {
        let pinned = Record { suspendable: false, pinned_because: Some(reason.into()), ..old.clone() };
        // The books take the change on trial. If it is refused, `note_change` below gives them the old record back.
        node.apply(Event::Recorded(Box::new(pinned.clone())));
        let mut own_cards =
            node.books.table().cards().into_iter().filter(|card| old.slice_on(&card.uuid).is_some());
        let fits = own_cards.all(|card| card.load.has_room_for_turns());
        let Some(tenant) = node.tenants.at(&path) else { continue };
        let is_pinned = if fits { tenant.rewrite(pinned).is_ok() } else { false };
        if is_pinned {
            let message = format!("is resident from now on: it {reason}");
            node.watch.notices.of_tenant(&old, "GPUKeptResident", message);
        } else {
            tenant.folder().limits.orders.pin_refusals.fetch_add(1, SeqCst);
            tenant.folder().signal();
        }
        node.note_change(&path);
    }
}

/// Explains why a tenant that asked to be suspendable is resident. None if it is suspendable, or no reason is known.
pub fn why_resident(record: &Record, proofs: &Proofs) -> Option<String> {
    let reason = match &record.slices[..] {
        _ if record.suspendable => return None,
        _ if record.without_shim => "it runs without the shim".into(),
        [slice] => format!("card {} cannot suspend: {}", slice.card, proofs.failure(&slice.card_uuid)?),
        _ => "only a tenant with one card can be suspended".into(),
    };
    Some(format!("the slice is resident, as {reason}"))
}
