//! Requests for slices, as the daemon takes them and as they travel.

use crate::api::{self, admit_request::Memory as WireMemory, resize_request::Memory as NewMemory};
use crate::error::Error;
use gpuslice_allocation::{Change, Memory, Priority, Request, TenantName};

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
    /// A repeat with the same one gets the first answer.
    pub request_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tenure {
    /// Until the caller and its descendants have ended.
    Process,
    UntilDeleted,
}

impl From<Application> for api::AdmitRequest {
    fn from(
        Application { name, program, request, priority, candidates, without_shim, request_id }: Application,
    ) -> Self {
        Self {
            name: name.map(|name| name.to_string()).unwrap_or_default(),
            program,
            memory: Some(match request.memory {
                Memory::Amount(bytes) => WireMemory::MemoryBytes(bytes.0),
                Memory::Millionths(part) => WireMemory::MemoryMillionths(part),
            }),
            core_percent: request.core.map(u32::from),
            cards: request.cards.get(),
            high_priority: priority == Priority::High,
            candidates,
            without_shim,
            request_id,
        }
    }
}

impl TryFrom<api::AdmitRequest> for Application {
    type Error = Error;

    fn try_from(wire: api::AdmitRequest) -> Result<Self, Error> {
        let memory = match wire.memory.unwrap_or(WireMemory::MemoryBytes(0)) {
            WireMemory::MemoryBytes(bytes) => Memory::amount(bytes)?,
            WireMemory::MemoryMillionths(part) => Memory::millionths(part)?,
        };
        let core = wire.core_percent.map(TryInto::try_into).transpose()?;
        Ok(Self {
            name: (!wire.name.is_empty()).then(|| wire.name.parse()).transpose()?,
            program: wire.program,
            request: Request { memory, core, cards: wire.cards.try_into()? },
            priority: if wire.high_priority { Priority::High } else { Priority::Normal },
            candidates: wire.candidates,
            without_shim: wire.without_shim,
            request_id: wire.request_id,
        })
    }
}

impl api::ResizeRequest {
    pub(crate) fn new(name: String, Change { memory, core }: Change) -> Self {
        let memory = memory.map(|memory| match memory {
            Memory::Amount(bytes) => NewMemory::MemoryBytes(bytes.0),
            Memory::Millionths(part) => NewMemory::MemoryMillionths(part),
        });
        Self { name, memory, core_percent: core.map(|share| share.map_or(0, u32::from)) }
    }

    pub(crate) fn change(&self) -> Result<Change, Error> {
        let memory = self.memory.map(|memory| match memory {
            NewMemory::MemoryBytes(bytes) => Memory::amount(bytes),
            NewMemory::MemoryMillionths(part) => Memory::millionths(part),
        });
        let core = self.core_percent.map(|percent| (percent > 0).then(|| percent.try_into()).transpose());
        Ok(Change::new(memory.transpose()?, core.transpose()?)?)
    }
}
