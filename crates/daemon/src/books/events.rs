//! The events that the books are told of, and the effects that they ask for. A waiting job is given by its id.

use super::queue::Waiter;
use crate::config::{directory::Accounts, file::Config};
use crate::error::Error;
use crate::tenants::record::Record;
use gpuslice_allocation::{Card, TenantName};
use std::collections::{BTreeMap, BTreeSet};

pub enum Event {
    /// The cards as they are now, with nothing booked.
    Offered(Vec<Card>),
    Configured(Box<Config>),
    LookedUp(Accounts),
    /// Time has passed.
    Tick,

    /// A new job. It gets one `Effect::Answer`. Without `waits`, it starts at once or not at all.
    Applied {
        job: Box<Waiter>,
        waits: bool,
    },
    /// A job that was waiting under the last daemon.
    StillWaiting(Box<Waiter>),
    /// These waiting jobs have ended, or have been taken out of the queue.
    Left(BTreeSet<String>),
    /// An operator has moved the job to the head of the queue.
    Promoted(String),
    /// The cards that waiting jobs may have from now on, by each job's id.
    Eligible(BTreeMap<String, u64>),
    /// The cards have just been looked at, so waiting jobs may start.
    RoomChecked,
    /// The tenant's folder is made. This event and the next two are the answers to `Effect::Open`.
    Opened(String),
    NotOpened(String, Error),
    /// The job's process has ended.
    Abandoned(String),

    /// A tenant as its folder has it: one that is taken over, is a pod's, or has changed.
    Recorded(Box<Record>),
    Used {
        uid: u32,
        card_seconds: f64,
    },
    /// The tenant has run no kernel for so many seconds.
    Idle {
        tenant: TenantName,
        seconds: u64,
    },
    Ended(TenantName),

    /// The tenants are to be ended. `why` is the rest of a sentence that begins with a tenant's name.
    Stopped {
        tenants: Vec<TenantName>,
        why: String,
    },
    /// A tenant that the last daemon has sent SIGTERM.
    StillEnding {
        tenant: TenantName,
        began: u64,
    },
    /// A tenant that is ending waits for its memory.
    ComingBack(TenantName),
    /// A tenant that outlasts its processes has none left to end.
    Emptied(TenantName),
}

pub enum Effect {
    /// Make the tenant's folder. Its room is booked.
    Open {
        job: String,
        record: Box<Record>,
    },
    Answer {
        job: String,
        answer: Answer,
    },
    /// The job has left the queue, and its process is to ask again.
    Wake(String),
    /// Write a line to the tenant's stderr. `news` is the rest of a sentence that begins with the tenant's name.
    Tell {
        tenant: TenantName,
        news: String,
    },
    Suspend(TenantName),
    /// Send SIGTERM. Each tenant comes with the time at which its ending began.
    Terminate {
        tenants: BTreeMap<TenantName, u64>,
        why: String,
    },
    /// Send SIGKILL. A process may fork just before the signal, so this effect comes again at each tick.
    Kill(Vec<TenantName>),
}

pub enum Answer {
    Started(TenantName),
    Waits {
        reason: String,
    },
    Refused(Error),
    /// The job would fit but for memory that programs outside gpuslice hold.
    Hindered(Error),
}
