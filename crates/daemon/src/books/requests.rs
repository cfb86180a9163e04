//! Whether a caller may have what they ask for. Nothing here changes the books.

use super::bookkeeper::Books;
use super::limits::{holdings, with_defaults};
use super::queue::{MOST_PER_USER, Waiter};
use crate::error::Error;
use crate::gpu::cards::{least_context, place_in};
use crate::os::processes::ProcessId;
use crate::tenants::record::{Kind, Record};
use gpuslice_admin::{Application, Tenure};
use gpuslice_allocation::{Amount, Candidate, Card, CardLoad, Priority, Request, TenantName, place};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub pid: i32,
    /// Root, or the daemon's user.
    pub is_operator: bool,
}

impl Caller {
    pub fn may_change(self, record: &Record) -> Result<(), Error> {
        match record.kind.container() {
            Some(_) => Err(Error::InPod(record.name.clone())),
            None if self.is_operator || self.uid == record.uid => Ok(()),
            None => Err(Error::NotOwner(record.name.clone(), record.uid)),
        }
    }
}

fn device_name(name: &TenantName) -> Result<String, Error> {
    let is_valid = |text: &String| text.is_ascii() && text.ends_with(char::is_alphanumeric);
    Some(name.to_string()).filter(is_valid).ok_or_else(|| Error::UnfitDeviceName(name.clone()))
}

/// A record with no slices yet. `first_process` is asked for only where the tenant ends with its processes.
pub fn draft(
    books: &Books,
    application: &Application,
    caller: Caller,
    tenure: Tenure,
    first_process: impl FnOnce() -> Result<ProcessId, Error>,
) -> Result<Record, Error> {
    let users = books.users();
    if application.without_shim && !caller.is_operator {
        return Err(Error::NotOperator("run a tenant without the shim"));
    }
    let uid = application.owners_uid().filter(|_| tenure == Tenure::UntilDeleted).unwrap_or(caller.uid);
    if uid != caller.uid && !caller.is_operator {
        return Err(Error::NotOperator("make a slice for another user"));
    }
    users.check_known(uid)?;
    if application.priority == Priority::High && !caller.is_operator && !users.may_have_high_priority(uid) {
        return Err(Error::NoHighPriority(users.name(uid)));
    }
    let first_process = if tenure == Tenure::Process { first_process()? } else { ProcessId::NONE };
    let name = match &application.name {
        Some(name) if books.is_free(name) && books.queue().iter().all(|job| job.record.name != *name) => {
            name.clone()
        }
        Some(name) => return Err(Error::NameTaken(name.clone())),
        // A nested `run` keeps its pid.
        None => books.free_name(TenantName::derived(&application.program, caller.pid))?,
    };
    let kind =
        if tenure == Tenure::Process { Kind::Command } else { Kind::Device { device: device_name(&name)? } };
    Ok(Record {
        uid,
        first_process,
        priority: application.priority,
        without_shim: application.without_shim,
        request_id: application.request_id.clone(),
        command: application.command.clone(),
        time_limit_seconds: application.time_limit_seconds.filter(|_| tenure == Tenure::Process),
        ..Record::new(name, kind)
    })
}

/// Fails for a request that would not fit even on an empty machine.
pub fn candidate(
    books: &Books,
    application: &Application,
    uid: u32,
    caller: Caller,
    now: u64,
) -> Result<Candidate, Error> {
    let mut cards: Vec<&Card> = books.table().offers().iter().collect();
    if let Some(list) = &application.candidates {
        cards.retain(|card| place_in(list, card.load.index, &card.uuid).is_some());
        cards.first().ok_or_else(|| Error::NoCandidates(list.clone()))?;
    }
    let largest = cards.iter().map(|card| card.load.bookable).max().unwrap_or_default();
    let request @ Request { memory, .. } = with_defaults(application, uid, books.users(), largest);
    let least = cards.iter().map(|card| least_context(&card.model)).min().unwrap_or_default();
    cards.retain(|card| memory.on_card(card.load.bookable) > least_context(&card.model));
    if cards.is_empty() {
        return Err(Error::NeverFits(format!(
            "{memory} of memory is too little: a CUDA context alone takes over {least} here; ask for 1Gi or more"
        )));
    }
    let empty = Vec::from_iter(cards.iter().map(|card| CardLoad::empty(card.load.index, card.load.bookable)));
    place(&request, &empty, books.judge(now).placement())?;
    let eligible = empty.iter().fold(0, |bits, card| bits | 1u64.checked_shl(card.index).unwrap_or(0));
    let candidate = Candidate { uid, request, eligible, queued_at: now };
    let alone = books.users().check_limits(uid, Amount::default(), candidate.least(&empty), &BTreeMap::new());
    let advice = if caller.uid == uid { "ask for less" } else { "raise that limit, or ask for less" };
    alone.map(|()| candidate).map_err(|limit| Error::NeverFits(format!("{}; {advice}", limit.words)))
}

/// `above` are the tenants that the job was started from, which do not end before it does.
pub fn check_may_wait(books: &Books, job: &Waiter, above: &[&Record]) -> Result<(), Error> {
    let Waiter { candidate, .. } = job;
    if books.queue().of_user(candidate.uid).nth(MOST_PER_USER - 1).is_some() {
        return Err(Error::NoRoomNow(format!(
            "user {} has {MOST_PER_USER} jobs in the queue, which is the most; try again later",
            books.users().name(candidate.uid)
        )));
    }
    let Some(nearest) = above.first() else { return Ok(()) };
    let judge = books.judge(candidate.queued_at);
    let mut loads = Vec::from_iter(candidate.eligible(&judge.loads()).map(CardLoad::emptied));
    for (card, amount) in above.iter().flat_map(|record| judge.slices_of(record)) {
        for load in loads.iter_mut().filter(|load| load.index == card.index) {
            load.booked = load.booked.plus(amount);
        }
    }
    let held = holdings(above.iter().copied());
    let allowed =
        books.users().check_limits(candidate.uid, Amount::default(), candidate.least(&loads), &held);
    if allowed.is_ok() && place(&candidate.request, &loads, judge.placement()).is_ok() {
        return Ok(());
    }
    Err(Error::NoRoomNow(format!(
        "it was started from tenant {}, which holds what it would wait for; give that one less, or start this one outside it",
        nearest.name
    )))
}

/// An owner stays within their limits, and within what an operator has set.
pub fn check_owners_resize(books: &Books, old: &Record, new: &Record) -> Result<(), Error> {
    let gains_time =
        new.core != old.core && new.core.zip(old.core).is_none_or(|(new, old)| new.percent() > old.percent());
    if old.is_size_fixed && (gains_time || new.amount().memory > old.amount().memory) {
        return Err(Error::SizeFixed(old.name.clone()));
    }
    let allowed = books.users().check_limits(old.uid, old.amount(), new.amount(), &holdings(books.records()));
    allowed.map_err(|limit| Error::NeverFits(limit.words))?;
    if new.core.is_none() && old.core.is_some() && books.users().tightest(old.uid).core.is_some() {
        return Err(Error::NeverFits("your time is limited, so each of your slices needs a share".into()));
    }
    Ok(())
}
