//! The cards as DRA devices, and the slices that a claim's allocation stands for. No I/O.

use crate::reconcile::view::NodeView;
use gpuslice_allocation::{Allocation, AllocationTable, Bytes, Card, Occupancy, Share, Slices};
use gpuslice_kubernetes::{State, names::DRA_DRIVER};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use serde_json::{Value, json};
use std::collections::BTreeMap;

fn device_name(card: &Card) -> String {
    card.uuid.to_lowercase()
}

/// With all booked but the claims, which the scheduler counts by itself.
pub fn cards_for_claims(table: &AllocationTable) -> Vec<Card> {
    table.cards_with(|_, allocation| !matches!(allocation, Allocation::Claim(_)))
}

/// None where the node neither offers devices nor has claims.
pub fn devices(view: &NodeView) -> Option<Vec<Value>> {
    if view.state != State::Claims || view.is_paused {
        return (view.claimed_slices() > 0).then(Vec::new);
    }
    let device = |card @ Card { load, .. }: &Card| {
        let (mib, cores, slots) = (load.free().0 >> 20, load.core_free(), load.slots_free());
        // The API server wants room for one step above the least.
        (load.is_open_to(Occupancy::Claims) && mib > 1 && slots > 0).then(|| json!({
            "name": device_name(card),
            "allowMultipleAllocations": true,
            "attributes": {"uuid": {"string": card.uuid}, "model": {"string": format!("{:.64}", card.model)}, "index": {"int": load.index}},
            "capacity": {
                "memory": {"value": format!("{mib}Mi"), "requestPolicy": {"default": format!("{mib}Mi"), "validRange": {"min": "1Mi", "step": "1Mi"}}},
                "compute": {"value": cores.to_string(), "requestPolicy": {"default": "0", "validRange": {"min": "0", "step": (cores > 0).then_some("1")}}},
                "slots": {"value": slots.to_string(), "requestPolicy": {"default": "1", "validValues": ["1"]}},
            },
        }))
    };
    Some(cards_for_claims(&view.inventory.table).iter().filter_map(device).collect())
}

/// This node's part of a claim's allocation, by request. Each request becomes one tenant.
pub fn own_requests<'a>(
    claim: &'a ResourceClaim,
    node: &str,
) -> BTreeMap<&'a str, Vec<&'a DeviceRequestAllocationResult>> {
    let results = claim
        .status
        .as_ref()
        .and_then(|status| status.allocation.as_ref()?.devices.as_ref()?.results.as_ref());
    let mut requests = BTreeMap::<_, Vec<_>>::new();
    for result in
        results.into_iter().flatten().filter(|result| result.driver == DRA_DRIVER && result.pool == node)
    {
        // An alternative is named `REQUEST/ALTERNATIVE`.
        requests.entry(result.request.split('/').next().unwrap_or_default()).or_default().push(result);
    }
    requests
}

/// `results` are those of one request.
pub fn claimed(results: &[&DeviceRequestAllocationResult], cards: &[Card]) -> Result<Slices, String> {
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
            (consumed("memory").unwrap_or(card.load.free().0), consumed("compute").unwrap_or(0));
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
    Ok(Slices { memory: slices, core: Share::try_from(cores as u32).ok() })
}
