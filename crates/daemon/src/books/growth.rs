//! Decides how far a tenant may grow, as the books stand. Each refusal is a clause that can follow "as".

use super::bookkeeper::Books;
use super::limits::holdings;
use crate::tenants::record::Record;
use gpuslice_allocation::{Allocation, Arrival, Bytes, Conflict, Owner};

/// The entry of the allocation table that holds the tenant's growth.
pub fn entry_of(record: &Record) -> (Owner, Allocation) {
    record.growth_apart().unwrap_or_else(|| (record.owner(), record.allocation()))
}

fn check(books: &Books, old: &Record, new: &Record, now: u64) -> Result<(), String> {
    if old.kind.container().is_none() {
        books.users().check_known(old.uid).map_err(|cause| cause.to_string())?;
        let held = holdings(books.records());
        books
            .users()
            .check_limits(old.uid, old.amount(), new.amount(), &held)
            .map_err(|limit| limit.words + "; see `gpuslice me`")?;
    }
    let (owner, allocation) = entry_of(new);
    let mut trial_table = books.table().clone();
    trial_table.admit(owner, allocation, Arrival::New).map_err(|conflict| match conflict {
        Conflict::NoRoom(card) => format!("card {} has no room for that; see `gpuslice status`", card.index),
        conflict => conflict.to_string(),
    })?;
    match books.judge(now).overtaken_by_growth(old, new) {
        Some(uid) => Err(format!("a job of user {} waits for that room", books.users().name(uid))),
        None => Ok(()),
    }
}

/// Returns the record with at least `need` on the slice at `position`, and with some room to spare where that fits.
pub fn plan(books: &Books, old: &Record, position: usize, need: Bytes, now: u64) -> Result<Record, String> {
    let slice = &old.slices[position];
    if need > slice.range().limit {
        return Err(format!("its limit is {}", slice.range().limit));
    }
    let sized = |memory: Bytes| {
        let mut new = old.clone();
        new.slices[position] = slice.sized(memory);
        check(books, old, &new, now)?;
        Ok::<_, String>(new)
    };
    sized(slice.range().roomy(need)).or_else(|_| sized(slice.range().tight(need)))
}
