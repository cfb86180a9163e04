//! The cards as DRA devices, and the slices that a claim's allocation stands for. No I/O.

use super::position::with_position;
use crate::reconcile::view::NodeView;
use gpuslice_allocation::{Allocation, AllocationTable, Bytes, Card, Factor, Occupancy, Share, Slices};
use gpuslice_kubernetes::{State, names::DRA_DRIVER, profile_of};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// An overbooked card has a second device for suspendable claims, whose name has this ending.
const SUSPENDABLE: &str = "-suspendable";

fn device_name(card: &Card) -> String {
    card.uuid.to_lowercase()
}

/// The cards with everything booked except the claims of one kind, suspendable or not. The scheduler counts
/// those claims by itself.
pub fn cards_for_claims(table: &AllocationTable, suspendable: bool) -> Vec<Card> {
    table.cards_with(
        |_, allocation| !matches!(allocation, Allocation::Claim(slices) if slices.suspendable == suspendable),
    )
}

/// The card as a device for claims of one kind, suspendable or not. None where it has no room for one.
fn device(card: &Card, suspendable: bool, view: &NodeView) -> Option<Value> {
    let load = &card.load;
    let free = if suspendable { load.suspendable_free() } else { load.free() };
    let mib = free.0 >> 20;
    let most = load.free_for(suspendable).0 >> 20;
    let cores = load.core_free();
    let slots = load.slots_free();
    // The API server wants the range of memory to have room for one step above its least.
    if !load.is_open_to(Occupancy::Claims) || most <= 1 || slots == 0 {
        return None;
    }
    let mut attributes = json!({
        "uuid": {"string": card.uuid},
        "model": {"string": format!("{:.64}", card.model)},
        "index": {"int": load.index},
        "suspendable": {"bool": suspendable},
    });
    if load.is_instance
        && let Some(profile) = profile_of(&card.model)
    {
        attributes["profile"] = json!({"string": profile});
    }
    let memory_range = json!({"min": "1Mi", "max": format!("{most}Mi"), "step": "1Mi"});
    let compute_range = json!({"min": "0", "step": (cores > 0).then_some("1")});
    Some(json!({
        "name": device_name(card) + if suspendable { SUSPENDABLE } else { "" },
        "allowMultipleAllocations": true,
        "attributes": with_position(attributes, &view.inventory, &card.uuid),
        "capacity": {
            "memory": {
                "value": format!("{mib}Mi"),
                "requestPolicy": {"default": format!("{most}Mi"), "validRange": memory_range},
            },
            "compute": {"value": cores.to_string(), "requestPolicy": {"default": "0", "validRange": compute_range}},
            "slots": {"value": slots.to_string(), "requestPolicy": {"default": "1", "validValues": ["1"]}},
        },
    }))
}

/// The devices that the node offers. None where it neither offers devices nor has claims.
pub fn devices(view: &NodeView) -> Option<Vec<Value>> {
    if view.state != State::Claims || view.is_paused {
        return (view.claimed_slices() > 0).then(Vec::new);
    }
    let resident = cards_for_claims(&view.inventory.table, false);
    let suspendable = cards_for_claims(&view.inventory.table, true);
    let overbooked = suspendable.iter().filter(|card| card.load.overbook > Some(Factor::ONE));
    let mut devices = Vec::from_iter(resident.iter().filter_map(|card| device(card, false, view)));
    devices.extend(overbooked.filter_map(|card| device(card, true, view)));
    Some(devices)
}

/// Whether the request's parameters say `suspendable: true`. The claim's own parameters come after its
/// class's, and so override them.
pub fn wishes_suspendable(claim: &ResourceClaim, request: &str) -> Result<bool, String> {
    let all = claim
        .status
        .as_ref()
        .and_then(|status| status.allocation.as_ref()?.devices.as_ref()?.config.as_ref());
    let covering = all.into_iter().flatten().filter(|config| {
        config.requests.as_ref().is_none_or(|names| {
            names.is_empty() || names.iter().any(|name| name.split('/').next() == Some(request))
        })
    });
    let own =
        covering.filter_map(|config| config.opaque.as_ref()).filter(|opaque| opaque.driver == DRA_DRIVER);
    let mut wish = false;
    for opaque in own {
        let given = &opaque.parameters.0["suspendable"];
        if !given.is_null() {
            // The value may be a boolean or a string.
            let text = given.to_string().trim_matches('"').to_lowercase();
            wish = text.parse().map_err(|_| "suspendable: give true or false")?;
        }
    }
    Ok(wish)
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

/// The slices that the `results` of one request stand for. `wish` says whether the request wants them
/// suspendable.
pub fn claimed(
    results: &[&DeviceRequestAllocationResult],
    cards: &[Card],
    wish: bool,
) -> Result<Slices, String> {
    let mut taken = BTreeMap::<&str, [u64; 2]>::new();
    for result in results {
        let card = cards
            .iter()
            .find(|card| device_name(card) == result.device.trim_end_matches(SUSPENDABLE))
            .ok_or_else(|| format!("the node has no card {}", result.device))?;
        if result.admin_access == Some(true) {
            return Err("adminAccess is not offered; remove it".into());
        }
        let consumed = |name: &str| {
            gpuslice_kubernetes::thousandths(&result.consumed_capacity.as_ref()?.get(name)?.0)
                .map(|amount| amount.div_ceil(1000))
        };
        // Where the cluster has no consumable capacity, a claim has its card to itself.
        let memory = consumed("memory").unwrap_or(card.load.free().0);
        let cores = consumed("compute").unwrap_or(0);
        // Without a constraint, a count of two may be met by one card twice.
        let [all_memory, all_cores] = taken.entry(&card.uuid).or_default();
        *all_memory = all_memory.saturating_add(memory);
        *all_cores = all_cores.saturating_add(cores);
    }
    let cores = taken.values().map(|[_, cores]| *cores).max().unwrap_or(0);
    if cores > 100 || taken.values().any(|[_, own]| *own != cores) {
        return Err(
            "its cards have unequal shares; add the constraint distinctAttribute: gpuslice.io/uuid".into()
        );
    }
    if taken.len() > 1 && cards.iter().any(|card| card.load.is_instance && taken.contains_key(&*card.uuid)) {
        return Err("a container can use only one MIG instance; ask for a count of 1".into());
    }
    let is_honoured = |card: &Card| taken.contains_key(&*card.uuid) && card.load.honours(wish);
    let suspendable = taken.len() == 1 && cards.iter().any(is_honoured);
    let slices =
        taken.into_iter().map(|(uuid, [memory, _])| (uuid.into(), Bytes(memory).whole_mib())).collect();
    Ok(Slices { memory: slices, core: Share::try_from(cores as u32).ok(), suspendable })
}
