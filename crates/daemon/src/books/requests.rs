//! Checks that a caller may have what they ask for. Nothing here changes the books.

use super::bookkeeper::Books;
use super::limits::{HeldByUsers, allowed_cards, holdings, time_limit, with_defaults};
use super::queue::{MOST_PER_USER, Waiter};
use super::suitability::{CardNeeds, bits_of};
use super::users::Users;
use crate::error::Error;
use crate::gpu::cards::{least_context, place_in};
use crate::os::processes::ProcessId;
use crate::tenants::record::{Kind, Record};
use gpuslice_admin::{Application, Tenure};
use gpuslice_allocation::{
    Amount, Candidate, Card, CardLoad, Memory, Priority, Scheduler, TenantName, Verdict, place,
};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub pid: i32,
    /// The caller is root, or the daemon's user.
    pub is_operator: bool,
}

impl Caller {
    pub fn may_change(self, record: &Record, users: &Users) -> Result<(), Error> {
        match record.kind.container() {
            Some(_) => Err(Error::InPod(record.name.clone())),
            None if self.is_operator || self.uid == record.uid => Ok(()),
            None => Err(Error::NotOwner(record.name.clone(), users.name(record.uid))),
        }
    }
}

fn device_name(name: &TenantName) -> Result<String, Error> {
    let text = name.to_string();
    let is_valid = text.is_ascii() && text.ends_with(char::is_alphanumeric);
    if is_valid { Ok(text) } else { Err(Error::UnfitDeviceName(name.clone())) }
}

/// Checks the caller's rights, and makes a record with no slices yet. `first_process` is called only where the
/// tenant ends with its processes, or may wait.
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
    let is_lasting = tenure == Tenure::UntilDeleted;
    let uid = match application.owners_uid() {
        Some(owner) if is_lasting => owner,
        _ => caller.uid,
    };
    if uid != caller.uid && !caller.is_operator {
        return Err(Error::NotOperator("make a slice for another user"));
    }
    users.check_known(uid)?;
    if application.priority == Priority::High && !caller.is_operator && !users.may_have_high_priority(uid) {
        return Err(Error::NoHighPriority(users.name(uid)));
    }
    if is_lasting && !caller.is_operator && !users.may_create(uid) {
        return Err(Error::MayNotCreate(users.name(uid)));
    }
    let time_limit_seconds = if is_lasting && caller.is_operator {
        application.time_limit_seconds
    } else {
        time_limit(application.time_limit_seconds, uid, users)?
    };
    let first_process =
        if tenure == Tenure::Process || application.wait { first_process()? } else { ProcessId::NONE };
    let name = match &application.name {
        Some(name) if books.is_free(name) && books.queue().iter().all(|job| job.record.name != *name) => {
            name.clone()
        }
        Some(name) => return Err(Error::NameTaken(name.clone())),
        // A nested `run` keeps its pid, so the name that is derived from the pid may be taken.
        None => books.free_name(TenantName::derived(&application.program, caller.pid))?,
    };
    let kind =
        if tenure == Tenure::Process { Kind::Command } else { Kind::Device { device: device_name(&name)? } };
    Ok(Record {
        uid,
        first_process,
        priority: application.priority,
        without_shim: application.without_shim,
        is_isolated: application.isolated,
        request_id: application.request_id.clone(),
        command: application.command.clone(),
        time_limit_seconds,
        memory_limit: application.memory_limit.filter(|_| !application.without_shim),
        ..Record::new(name, kind)
    })
}

/// The cards that a request may go to.
fn open_cards<'a>(books: &'a Books, application: &Application, uid: u32) -> Result<Vec<&'a Card>, Error> {
    let users = books.users();
    let count = application.cards.get();
    let mut cards: Vec<&Card> = books.table().offers().iter().collect();
    if cards.is_empty() {
        return Err(Error::NoRoomNow("no card is in service; see `gpuslice status`".into()));
    }
    if let Some(list) = application.candidates.as_ref().or(application.chosen_card.as_ref()) {
        cards.retain(|card| place_in(list, card.load.index, &card.uuid).is_some());
        if cards.is_empty() {
            return Err(Error::NoCandidates(list.clone()));
        }
    }
    if let Some(most) = users.max_cards(uid)
        && count > most
    {
        let name = users.name(uid);
        return Err(Error::NeverFits(format!("user {name} may be on {most} card(s) at once; ask for fewer")));
    }
    let present = cards.len();
    let allowed = allowed_cards(uid, users);
    cards.retain(|card| allowed.checked_shr(card.load.index).unwrap_or(0) & 1 == 1);
    if cards.len() < present.min(count as usize) {
        let own = Vec::from_iter(users.cards(uid).iter().flatten().map(u32::to_string)).join(",");
        let which = if own.is_empty() { "no card".into() } else { format!("only card(s) {own}") };
        return Err(Error::NeverFits(format!("user {} may use {which}", users.name(uid))));
    }
    Ok(cards)
}

/// Keeps the kinds of card that can serve the job. Fails if there were `count` cards before, and fewer are left.
fn keep_suited(cards: &mut Vec<&Card>, needs: &CardNeeds, count: usize) -> Result<(), Error> {
    let had_enough = cards.len() >= count;
    let first_objection = cards.iter().find_map(|card| needs.objection(&card.load));
    cards.retain(|card| needs.objection(&card.load).is_none());
    match first_objection {
        Some(words) if had_enough && cards.len() < count => Err(Error::NeverFits(words.into())),
        _ => Ok(()),
    }
}

/// Works out what a job asks of which cards. Fails for a request that would not fit even on an empty machine.
pub fn candidate(
    books: &Books,
    application: &Application,
    tenure: Tenure,
    uid: u32,
    caller: Caller,
    now: u64,
) -> Result<(Candidate, CardNeeds), Error> {
    let mut cards = open_cards(books, application, uid)?;
    keep_suited(
        &mut cards,
        &CardNeeds::of(application, tenure, Memory::ALL),
        application.cards.get() as usize,
    )?;
    let largest = cards.iter().map(|card| card.load.bookable).max().unwrap_or_default();
    let mut request = with_defaults(application, uid, books.users(), largest);
    let memory = request.memory;
    if memory.on_card(largest) > largest {
        let kind = if application.isolated { "MIG instance" } else { "card" };
        return Err(Error::NeverFits(format!(
            "{memory} is more than a {kind} offers, which is {largest}; for all of one, use --memory 100%"
        )));
    }
    if let Some(limit) = application.memory_limit
        && application.memory.is_some()
        && limit.on_card(largest) < memory.on_card(largest)
    {
        return Err(Error::NeverFits(format!(
            "the memory limit of {limit} is below the {memory} asked for; raise it"
        )));
    }
    let needs = CardNeeds::of(application, tenure, memory);
    if application.isolated {
        // All of an instance's memory keeps others off it. Of empty cards, either strategy takes the smallest.
        request.memory = Memory::ALL;
    }
    let memory = request.memory;
    let least = cards.iter().map(|card| least_context(&card.model)).min().unwrap_or_default();
    cards.retain(|card| needs.suits_size(memory, card));
    if cards.is_empty() {
        return Err(Error::NeverFits(format!(
            "{memory} of memory is too little: a CUDA context alone takes over {least} here; ask for 1Gi or more"
        )));
    }
    let empty = Vec::from_iter(cards.iter().map(|card| CardLoad::empty(card.load.index, card.load.bookable)));
    place(&request, &empty, books.judge(now).placement())?;
    let candidate = Candidate { uid, request, eligible: bits_of(&empty), queued_at: now };
    let least = candidate.least(&empty);
    let nothing_held = BTreeMap::new();
    if let Err(excess) = books.users().check_limits(uid, Amount::default(), least, &nothing_held) {
        let advice = if caller.uid == uid { "ask for less" } else { "raise that limit, or ask for less" };
        return Err(Error::NeverFits(format!("{}; {advice}", excess.words)));
    }
    Ok((candidate, needs))
}

/// Fails if the user's queue is full, or the job would wait for ever. `above` are the tenants that the job was
/// started from, which do not end before it does.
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
    // The job must fit on cards that hold only the tenants above it.
    let mut loads = Vec::from_iter(candidate.eligible(&judge.loads()).map(CardLoad::emptied));
    for (card, amount) in above.iter().flat_map(|record| judge.slices_of(record)) {
        for load in loads.iter_mut().filter(|load| load.index == card.index) {
            load.booked = load.booked.plus(amount);
        }
    }
    let limits = HeldByUsers::new(books.users(), above.iter().copied(), books.table().offers());
    if let Verdict::Start(_) = *Scheduler::new(&loads, &[], judge.placement(), limits).judge(candidate) {
        return Ok(());
    }
    Err(Error::WaitsForItself(nearest.name.clone()))
}

/// An owner stays within their limits, and within what an operator has set.
pub fn check_owners_resize(books: &Books, old: &Record, new: &Record) -> Result<(), Error> {
    let gains_time = match (old.core, new.core) {
        (Some(old), Some(new)) => new.percent() > old.percent(),
        (old, new) => old != new,
    };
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
