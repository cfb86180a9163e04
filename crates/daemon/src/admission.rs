//! Takes in a new tenant.

use crate::cards::{Card, place_in};
use crate::error::Error;
use crate::folder::Folder;
use crate::node::{Caller, Node, TENANTS};
use crate::processes::ProcessId;
use crate::tenant::{Booking, Record, Tenant};
use crate::{api, devices, libraries};
use gpuslice_allocation::{Bytes, CardLoad, Priority, Request, TenantName, place};
use gpuslice_timeshare::MOST_CONTENDERS;
use std::{fs, path::PathBuf};

/// What a would-be tenant asks for.
#[derive(Debug, Clone)]
pub struct Application {
    pub name: Option<TenantName>,
    pub program: String,
    pub request: Request,
    pub priority: Priority,
    /// The cards to choose from, written as `CUDA_VISIBLE_DEVICES` is.
    pub candidates: Option<String>,
    pub without_shim: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tenure {
    /// Until the caller and its descendants have ended.
    Process,
    UntilDeleted,
}

pub struct Admitted {
    pub folder: PathBuf,
    /// None for a tenant that runs without it.
    pub shim: Option<PathBuf>,
}

pub fn starvation_notice(card: u32) -> String {
    format!("all the time of card {card} is booked, so slices without --core share 1% of it")
}

fn device_name(name: &TenantName) -> Result<String, Error> {
    let is_valid = |text: &String| text.is_ascii() && text.ends_with(char::is_alphanumeric);
    Some(name.to_string()).filter(is_valid).ok_or_else(|| Error::UnfitDeviceName(name.clone()))
}

fn without_foreign(books: &[CardLoad]) -> Vec<CardLoad> {
    books.iter().map(|book| CardLoad { foreign: Bytes(0), ..*book }).collect()
}

impl Node {
    /// With `patient`, gives None where memory that is about to come free may be all that is missing.
    pub fn admit(
        &mut self,
        application: &Application,
        caller: Caller,
        tenure: Tenure,
        patient: bool,
    ) -> Result<Option<api::AdmitResponse>, Error> {
        if self.closing {
            return Err(Error::Closing);
        }
        if application.without_shim && !caller.is_operator() {
            return Err(Error::NotOperator("run a tenant without the shim"));
        }
        self.reap();
        let name = self.name_for(application, caller)?;
        let (first_process, device) = match tenure {
            Tenure::Process => (ProcessId::running(caller.pid).ok_or(Error::UnseenCaller)?, None),
            Tenure::UntilDeleted => (ProcessId::NONE, Some(device_name(&name)?)),
        };
        let (mut books, lingering) = self.books();
        if let Some(list) = &application.candidates {
            books.retain(|book| {
                self.cards.list.iter().any(|card| card.index == book.index && card.is_named_in(list))
            });
            books.first().ok_or_else(|| Error::NoCandidates(list.clone()))?;
        }
        let grants = match place(&application.request, &books) {
            Ok(grants) => grants,
            Err(_)
                if patient && lingering && place(&application.request, &without_foreign(&books)).is_ok() =>
            {
                return Ok(None);
            }
            Err(refusal) => return Err(refusal.into()),
        };
        let granted =
            |card: &Card| grants.iter().find(|grant| grant.card == card.index).map(|grant| grant.memory);
        let mut slices: Vec<(&Card, Bytes)> =
            self.cards.list.iter().filter_map(|card| Some((card, granted(card)?))).collect();
        // The program numbers its cards as it would on the bare machine.
        slices.sort_by_key(|(card, _)| place_in(application.candidates.as_ref()?, card.index, &card.uuid));
        let starves = |book: &CardLoad, card: &Card| {
            card.index == book.index && book.core_free() == 0 && self.policies.of(&card.uuid).heeds_shares()
        };
        let starved = books.iter().find(|book| slices.iter().any(|(card, _)| starves(book, card)));
        let card_uuids = slices.iter().map(|(card, _)| card.uuid.clone()).collect();
        let slices = slices.iter().map(|(card, memory)| Booking::new(card.uuid.clone(), *memory));
        let (core, priority) = (application.request.core, application.priority);
        let record = Record::new(name.clone(), caller.uid, first_process, core, priority, slices.collect());
        let Admitted { folder, shim } = self.take_in(Record {
            without_shim: application.without_shim,
            device: device.clone(),
            ..record
        })?;
        let response = api::AdmitResponse {
            name: name.to_string(),
            folder: folder.display().to_string(),
            shim: shim.unwrap_or_default().display().to_string(),
            card_uuids,
            device: device.as_deref().map(devices::qualified),
            simulator: self.simulator.as_ref().map(|folder| folder.display().to_string()),
            notice: starved.map(|book| starvation_notice(book.index)),
        };
        Ok(Some(response))
    }

    /// Every door leads here, once the tenant's room is certain.
    pub(crate) fn take_in(&mut self, mut record: Record) -> Result<Admitted, Error> {
        for Booking { card_uuid, number, card, .. } in &mut record.slices {
            *card = self.cards.with_uuid(card_uuid).map_or(*card, |card| card.index);
            let others = self.tenants.iter().filter_map(|tenant| tenant.slice_on(card_uuid));
            *number =
                (0..).find(|number| others.clone().all(|(_, other)| other.number != *number)).unwrap_or(0);
        }
        let on_card = |Booking { card_uuid, memory, .. }: &Booking| {
            if self.tenants.iter().filter_map(|tenant| tenant.slice_on(card_uuid)).count() >= MOST_CONTENDERS
            {
                return Err(Error::Crowded(card_uuid.clone()));
            }
            Ok((
                self.cards.with_uuid(card_uuid).ok_or_else(|| Error::NoSuchCard(card_uuid.clone()))?,
                *memory,
            ))
        };
        let slices = record.slices.iter().map(on_card).collect::<Result<Vec<_>, _>>()?;
        self.keep_shims(false);
        let shim = Some(libraries::install_shim(&self.home)?).filter(|_| !record.without_shim);
        let tenant = Tenant::new(record, Folder::create(&self.home.subfolder(TENANTS)?, &slices)?);
        let folder = tenant.folder.path.clone();
        libraries::restore_shim(&self.home, &folder);
        tenant
            .save()
            .and_then(|()| self.write_spec(&tenant))
            .inspect_err(|_| _ = fs::remove_dir_all(&folder))?;
        self.seat(&tenant);
        let Record { name, uid, core, .. } = &tenant.record;
        for (card, memory) in slices {
            let share = core.map_or("no share".into(), |core| core.to_string());
            tracing::info!(tenant = %name, uid, "admitted to card {} with {memory} and {share}", card.index);
        }
        self.tenants.push(tenant);
        Ok(Admitted { folder, shim })
    }

    fn is_free(&self, name: &TenantName) -> bool {
        self.tenants.iter().all(|tenant| tenant.record.name != *name)
    }

    /// `first`, with a number after it if it is taken.
    pub(crate) fn free_name(&self, first: TenantName) -> Result<TenantName, Error> {
        let later = (2..).map_while(|count| format!("{first}.{count}").parse().ok());
        let free = [first.clone()].into_iter().chain(later).find(|name| self.is_free(name));
        free.ok_or(Error::NameTaken(first))
    }

    fn name_for(&self, application: &Application, caller: Caller) -> Result<TenantName, Error> {
        match &application.name {
            Some(name) if self.is_free(name) => Ok(name.clone()),
            Some(name) => Err(Error::NameTaken(name.clone())),
            // A nested `run` keeps its pid.
            None => self.free_name(TenantName::derived(&application.program, caller.pid)),
        }
    }
}
