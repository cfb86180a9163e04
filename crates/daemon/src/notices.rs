//! What an operator or a pod's owner should hear of. Each goes to the log, and to the orchestrator.

use crate::api::Container;
use crate::folder::UsageCopy;
use crate::health::{Blame, blame};
use crate::node::Node;
use crate::tenant::Tenant;
use gpuslice_allocation::Bytes;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::sync::broadcast;

/// A program may be refused thousands of times a second, and go on.
const REFUSAL_SILENCE: Duration = Duration::from_secs(300);
const LONGEST_QUEUE: usize = 256;

#[derive(Debug, Clone)]
pub struct Notice {
    /// None where it is about the node.
    pub container: Option<Container>,
    pub reason: &'static str,
    pub message: String,
    pub is_warning: bool,
}

pub struct Notices(broadcast::Sender<Notice>);

impl Default for Notices {
    fn default() -> Self {
        Self(broadcast::Sender::new(LONGEST_QUEUE))
    }
}

impl Notices {
    pub fn subscribe(&self) -> broadcast::Receiver<Notice> {
        self.0.subscribe()
    }

    /// `message` goes on from the tenant's name.
    pub fn of_tenant(&self, tenant: &Tenant, reason: &'static str, message: String) {
        tracing::warn!(tenant = %tenant.record.name, reason, "{message}");
        tenant.record.container.iter().for_each(|container| self.of_container(container, reason, &message));
    }

    fn of_container(&self, container: &Container, reason: &'static str, message: &str) {
        let message = format!("container {} {message}", container.name);
        let _ = self.0.send(Notice { container: Some(container.clone()), reason, message, is_warning: true });
    }

    fn of_node(&self, reason: &'static str, message: String, is_warning: bool) {
        match is_warning {
            true => tracing::warn!(reason, "{message}"),
            false => tracing::info!(reason, "{message}"),
        }
        let _ = self.0.send(Notice { container: None, reason, message, is_warning });
    }

    pub fn tell_refusals(&self, tenant: &mut Tenant, snapshot: &mut UsageCopy) {
        if tenant.told_of_refusals.1.is_some_and(|at| at.elapsed() < REFUSAL_SILENCE) {
            return;
        }
        let count = tenant.refusals(snapshot);
        if count > tenant.told_of_refusals.0 {
            tenant.told_of_refusals = (count, Some(Instant::now()));
            let mut slices = tenant.folder.usage(snapshot).slices.iter().zip(&tenant.record.slices);
            let Some((usage, booking)) = slices.find(|(usage, _)| usage.refusals.load(Relaxed) > 0) else {
                return;
            };
            let asked = Bytes::mib(usage.last_refused.load(Relaxed).div_ceil(1 << 20).min(1 << 30));
            let message = format!(
                "was refused {asked} of GPU memory under its quota of {}; refusals so far: {count}",
                booking.memory
            );
            self.of_tenant(tenant, "GPUMemoryRefused", message);
        }
    }
}

impl Node {
    /// Takes cards out of service and back in.
    pub fn check_health(&mut self) {
        let now = Duration::from_nanos(crate::os::now());
        for position in 0..self.cards.list.len() {
            let probe = self.cards.probe(&self.cards.list[position]);
            let (xids, (reading, silence)) = (probe.take_xids(), probe.reading());
            let card = &mut self.cards.list[position];
            let index = card.index;
            for xid in xids {
                card.health.note_xid(xid, now);
                let count = card.xids.entry(xid).or_default();
                *count += 1;
                let kind = match blame(xid) {
                    Blame::Application => "a program's error",
                    Blame::Contained => "a memory error that it has dealt with",
                    Blame::Device => continue,
                };
                // A program in a crash loop would flood the log.
                if count.is_power_of_two() {
                    self.notices.of_node(
                        "GPUXidError",
                        format!("card {index} stays in service after Xid {xid}, {kind}"),
                        false,
                    );
                }
            }
            if card.unwatched != reading.unwatched {
                for what in reading.unwatched.iter().filter(|what| !card.unwatched.contains(what)) {
                    self.notices.of_node(
                        "GPUUnwatched",
                        format!("card {index} may have a fault that goes unseen: {what}"),
                        true,
                    );
                }
                card.unwatched = reading.unwatched;
            }
            if !card.health.update(&reading.sign, silence, now) {
                continue;
            }
            let Some(fault) = card.health.fault() else {
                self.notices.of_node("GPURecovered", format!("card {index} is in service again"), false);
                continue;
            };
            self.notices.of_node(
                "GPUFault",
                format!("card {index} ({}) is out of service: {fault}", card.uuid),
                true,
            );
            let message = format!("is on card {index}, which is out of service: {fault}");
            for tenant in self.tenants.iter().filter(|tenant| tenant.slice_on(&card.uuid).is_some()) {
                self.notices.of_tenant(tenant, "GPULost", message.clone());
            }
            self.holders
                .get(&card.uuid)
                .inspect(|holder| self.notices.of_container(holder, "GPULost", &message));
        }
    }

    /// For cards that were left out at the start.
    pub fn look_for_cards(&mut self) {
        let new = self.cards.look_again();
        if new.is_empty() {
            return;
        }
        self.announce_rules();
        for card in self.cards.list.iter().filter(|card| new.contains(&card.index)) {
            self.notices.of_node("GPURecovered", format!("card {} is in service again", card.index), false);
            for tenant in self.tenants.iter().filter(|tenant| tenant.slice_on(&card.uuid).is_some()) {
                self.arbitration.leave(tenant.folder.clone());
                self.seat(tenant);
            }
        }
    }
}
