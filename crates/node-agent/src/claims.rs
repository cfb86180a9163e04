//! The cards as DRA devices, and the slices that a claim's allocation stands for. No I/O.

use crate::bookings::Books;
use gpuslice_allocation::{Bytes, Share};
use gpuslice_daemon::CardFacts;
use gpuslice_kubernetes::names::DRA_DRIVER;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use serde_json::{Value, json};
use std::collections::BTreeMap;

fn device_name(card: &CardFacts) -> String {
    card.uuid.to_lowercase()
}

/// A card that pods hold by resources is left out, so that none is booked through both doors.
pub fn devices(books: &Books, most_slices: u32) -> Vec<Value> {
    let reserved = books.reserved();
    let device = |card @ CardFacts { book, claimed, .. }: &CardFacts| {
        let mib = (book.free().0 + claimed.booked.0) >> 20;
        let (cores, slots) = (
            book.core_free() + claimed.core_booked,
            (most_slices + claimed.slices).saturating_sub(book.slices),
        );
        let is_reserved = reserved.get(&card.uuid).is_some_and(|book| book.slices + book.withheld > 0);
        // The API server wants room for one step above the least.
        (!is_reserved && !book.faulty && mib > 1 && slots > 0).then(|| json!({
            "name": device_name(card),
            "allowMultipleAllocations": true,
            "attributes": {"uuid": {"string": card.uuid}, "model": {"string": format!("{:.64}", card.name)}, "index": {"int": book.index}},
            "capacity": {
                "memory": {"value": format!("{mib}Mi"), "requestPolicy": {"default": format!("{mib}Mi"), "validRange": {"min": "1Mi", "step": "1Mi"}}},
                "compute": {"value": cores.to_string(), "requestPolicy": {"default": "0", "validRange": {"min": "0", "step": (cores > 0).then_some("1")}}},
                "slots": {"value": slots.to_string(), "requestPolicy": {"default": "1", "validValues": ["1"]}},
            },
        }))
    };
    books.inventory.cards.iter().filter_map(device).collect()
}

/// One request of a claim, which becomes one tenant.
#[derive(Debug, PartialEq)]
pub struct Claimed {
    /// By UUID.
    pub slices: Vec<(String, Bytes)>,
    pub core: Option<Share>,
}

pub fn is_ours(result: &DeviceRequestAllocationResult, node: &str) -> bool {
    result.driver == DRA_DRIVER && result.pool == node
}

/// `results` are those of one request.
pub fn claimed(results: &[&DeviceRequestAllocationResult], cards: &[CardFacts]) -> Result<Claimed, String> {
    let mut taken = BTreeMap::<&str, [u64; 2]>::new();
    for result in results {
        let card = cards
            .iter()
            .find(|card| device_name(card) == result.device)
            .ok_or_else(|| format!("the node has no card {}", result.device))?;
        if result.admin_access == Some(true) {
            return Err("adminAccess is not offered; remove it".into());
        }
        let consumed = |name: &str| {
            gpuslice_kubernetes::thousandths(&result.consumed_capacity.as_ref()?.get(name)?.0)
                .map(|amount| amount.div_ceil(1000))
        };
        // Where the cluster has no consumable capacity, a claim has its card to itself.
        let (memory, cores) =
            (consumed("memory").unwrap_or(card.book.free().0), consumed("compute").unwrap_or(0));
        // Without a constraint, a count of two may be met by one card twice.
        let [all_memory, all_cores] = taken.entry(&card.uuid).or_default();
        (*all_memory, *all_cores) = (all_memory.saturating_add(memory), all_cores.saturating_add(cores));
    }
    let cores = taken.values().map(|[_, cores]| *cores).max().unwrap_or(0);
    if cores > 100 || taken.values().any(|[_, own]| *own != cores) {
        return Err(
            "its cards have unequal shares; add the constraint distinctAttribute: gpuslice.io/uuid".into()
        );
    }
    let slices =
        taken.into_iter().map(|(uuid, [memory, _])| (uuid.into(), Bytes(memory).whole_mib())).collect();
    Ok(Claimed { slices, core: Share::try_from(cores as u32).ok() })
}
