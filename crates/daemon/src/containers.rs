//! The door for an orchestrator. It books whole pods, and opens a tenant for each container.

use crate::admin::Service;
use crate::admission::Admitted;
use crate::api::{Container, StatusResponse};
use crate::error::Error;
use crate::node::Node;
use crate::notices::Notice;
use crate::processes::ProcessId;
use crate::tenant::{Booking, Record, Tenant};
use crate::{devices, libraries};
use gpuslice_allocation::{
    Bytes, CardCount, CardLoad, Change, Memory, Priority, Request, SLICES_PER_CARD, Share, TenantName, place,
};
use gpuslice_timeshare::Rules;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use tokio::sync::broadcast;

#[derive(Debug, Clone)]
pub struct CardFacts {
    pub uuid: String,
    pub name: String,
    /// The number in its device node's name.
    pub minor: u32,
    pub total: Bytes,
    /// Without the reservations.
    pub book: CardLoad,
    /// The part of that which claims hold. A card that has any is withheld.
    pub claimed: CardLoad,
}

#[derive(Debug, Clone, Default)]
pub struct Inventory {
    pub driver_version: String,
    pub simulator: Option<PathBuf>,
    pub cards: Vec<CardFacts>,
}

/// All that the orchestrator holds.
#[derive(Debug, Default)]
pub struct Reservations {
    /// By UUID, each with only what is booked filled in.
    pub cards: BTreeMap<String, CardLoad>,
    /// The keys of the containers that may still run. The tenants of others end with their processes.
    pub containers: BTreeSet<String>,
    /// Who has a card whole, by UUID.
    pub holders: BTreeMap<String, Container>,
}

impl Container {
    pub fn key(&self) -> String {
        format!("{}/{}", self.pod_uid, self.name)
    }
}

pub struct Opening {
    pub container: Container,
    pub name: TenantName,
    /// By UUID.
    pub slices: Vec<(String, Bytes)>,
    pub core: Option<Share>,
    pub priority: Priority,
    pub without_shim: bool,
}

#[derive(Clone)]
pub struct Door(pub(crate) Service);

impl Door {
    /// Nothing else is admitted between the look at the cards and the new reservations.
    pub async fn reserve<T: Send + 'static>(
        &self,
        rules: Rules,
        decide: impl FnOnce(Inventory) -> (Reservations, T) + Send + 'static,
    ) -> T {
        let reserve = move |node: &mut Node| {
            node.set_default_rules(rules);
            node.reserved.get_or_insert_default();
            let (reservations, answer) = decide(node.inventory());
            for tenant in node.tenants.iter_mut().filter(|tenant| tenant.record.is_of_reservation()) {
                tenant.is_released = tenant
                    .record
                    .container
                    .as_ref()
                    .is_some_and(|container| !reservations.containers.contains(&container.key()));
            }
            (node.reserved, node.holders) = (Some(reservations.cards), reservations.holders);
            if node.tenants.iter().any(|tenant| tenant.is_released) {
                node.reap();
            }
            answer
        };
        self.0.with_node(reserve).await
    }

    /// For a container that has a reservation. One that restarts gets its tenant again.
    pub async fn open(&self, opening: Opening) -> Result<Admitted, Error> {
        self.0.with_node(move |node| node.open_container(opening)).await
    }

    /// Gives the container these slices in place of its own. False where it has not started yet.
    pub async fn resize(
        &self,
        container: Container,
        slices: Vec<(String, Bytes)>,
        core: Option<Share>,
    ) -> Result<bool, Error> {
        let change_on = move |card: &str| {
            let memory =
                slices.iter().find(|(uuid, _)| uuid == card).map(|(_, bytes)| Memory::Amount(*bytes));
            Change { memory, core: Some(core) }
        };
        let resize = move |node: &mut Node| {
            let position =
                node.tenants.iter().position(|tenant| tenant.record.container.as_ref() == Some(&container));
            position.map_or(Ok(false), |position| node.resize_at(position, change_on).map(|()| true))
        };
        self.0.with_node(resize).await
    }

    /// For slices that have no reservation, as the CDI device `device`. Returns its full name. It may be asked again.
    pub async fn claim(&self, device: String, opening: Opening) -> Result<String, Error> {
        self.0.with_node(move |node| node.claim(&device, opening).map(|()| devices::qualified(&device))).await
    }

    /// Frees the claimed devices whose names start with `prefix`.
    pub async fn give_up(&self, prefix: String) -> Result<(), Error> {
        let is_meant = move |tenant: &Tenant| {
            tenant.is_kept()
                && tenant.record.is_of_claim()
                && tenant.record.device.as_ref().is_some_and(|device| device.starts_with(&prefix))
        };
        let give_up = move |node: &mut Node| {
            while let Some(position) = node.tenants.iter().position(&is_meant) {
                node.delete_at(position)?;
            }
            Ok(())
        };
        self.0.with_node(give_up).await
    }

    pub async fn status(&self) -> StatusResponse {
        self.0.with_node(Node::status).await
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.0.0.lock().notices.subscribe()
    }
}

impl Node {
    fn inventory(&mut self) -> Inventory {
        let (books, _) = self.unreserved_books();
        let facts = |(card, book): (&crate::cards::Card, CardLoad)| {
            // What the holder of a whole card uses is not foreign.
            let is_held = self.reservation(card).is_some_and(|reserved| reserved.withheld > 0);
            let mut claimed = CardLoad::default();
            for tenant in self.tenants.iter().filter(|tenant| tenant.record.is_of_claim()) {
                tenant
                    .slice_on(&card.uuid)
                    .inspect(|(_, booking)| claimed.book(booking.memory, tenant.record.core));
            }
            let withheld = if claimed.slices > 0 { SLICES_PER_CARD } else { book.withheld };
            let book = CardLoad { foreign: if is_held { Bytes(0) } else { book.foreign }, withheld, ..book };
            CardFacts {
                uuid: card.uuid.clone(),
                name: card.name.clone(),
                minor: card.minor,
                total: card.total,
                book,
                claimed,
            }
        };
        let cards = self.cards.list.iter().zip(books).map(facts).collect();
        Inventory {
            driver_version: self.cards.driver_version.clone(),
            simulator: self.simulator.clone(),
            cards,
        }
    }

    fn claim(
        &mut self,
        device: &str,
        Opening { container, name, slices, core, priority, without_shim }: Opening,
    ) -> Result<(), Error> {
        if let Some(tenant) =
            self.tenants.iter().find(|tenant| tenant.record.device.as_deref() == Some(device))
        {
            return self.write_spec(tenant);
        }
        let (books, _) = self.books();
        for (uuid, memory) in &slices {
            let (card, book) = self
                .cards
                .list
                .iter()
                .zip(&books)
                .find(|(card, _)| card.uuid == *uuid)
                .ok_or_else(|| Error::NoSuchCard(uuid.clone()))?;
            if self.reservation(card).is_some_and(|reserved| reserved.slices + reserved.withheld > 0) {
                return Err(Error::OtherDoor(card.index));
            }
            place(&Request { memory: Memory::Amount(*memory), core, cards: CardCount::ONE }, &[*book])?;
        }
        let slices = slices.into_iter().map(|(card_uuid, memory)| Booking::new(card_uuid, memory)).collect();
        let record = Record::new(self.free_name(name)?, 0, ProcessId::NONE, core, priority, slices);
        self.take_in(Record {
            container: Some(container),
            without_shim,
            device: Some(device.into()),
            ..record
        })
        .map(drop)
    }

    fn open_container(&mut self, opening: Opening) -> Result<Admitted, Error> {
        let Opening { container, name, slices, core, priority, without_shim } = opening;
        let container = Some(container);
        if let Some(tenant) = self.tenants.iter_mut().find(|tenant| tenant.record.container == container) {
            tenant.is_released = false;
            if std::mem::replace(&mut tenant.record.without_shim, without_shim) != without_shim {
                tenant.save()?;
            }
            let shim = (!without_shim).then(|| libraries::install_shim(&self.home)).transpose()?;
            return Ok(Admitted { folder: tenant.folder.path.clone(), shim });
        }
        let slices = slices.into_iter().map(|(card_uuid, memory)| Booking::new(card_uuid, memory)).collect();
        let record = Record::new(self.free_name(name)?, 0, ProcessId::NONE, core, priority, slices);
        self.take_in(Record { container, without_shim, ..record })
    }
}
