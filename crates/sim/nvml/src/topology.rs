//! The answers about links and NUMA nodes. All is as `nvml.h` documents it, unless marked.

use crate::handles::{card, index};
use crate::types::*;
use gpuslice_sim::Wiring;
use std::ffi::c_ulong;

/// Values of `nvmlGpuTopologyLevel_t`.
const SINGLE_SWITCH: u32 = 10;
const NUMA_NODE: u32 = 40;
const SYSTEM: u32 = 50;
/// Values of `nvmlGpuP2PCapsIndex_t`.
const NVLINK: u32 = 2;
const LAST_CAPABILITY: u32 = 4;
/// Values of `nvmlGpuP2PStatus_t`.
const P2P_OK: u32 = 0;
const P2P_NOT_SUPPORTED: u32 = 5;
/// A value of `nvmlAffinityScope_t`.
const SOCKET_SCOPE: u32 = 1;

fn wiring(device: Device) -> Outcome<Wiring> {
    card(device, |card| card.wiring)
}

fn known_wiring(device: Device) -> Outcome<Wiring> {
    let wiring = wiring(device)?;
    if wiring.is_known { Ok(wiring) } else { Err(NOT_SUPPORTED) }
}

fn is_among(cards: u32, device: Device) -> Outcome<bool> {
    Ok(cards >> index(device)? & 1 == 1)
}

pub fn common_ancestor(device: Device, peer: Device) -> Outcome<u32> {
    let own = known_wiring(device)?;
    let peers = known_wiring(peer)?;
    Ok(match is_among(own.same_switch, peer)? {
        true => SINGLE_SWITCH,
        false if own.numa_node == peers.numa_node => NUMA_NODE,
        false => SYSTEM,
    })
}

pub fn p2p_status(device: Device, peer: Device, capability: u32) -> Outcome<u32> {
    if capability > LAST_CAPABILITY {
        return Err(INVALID_ARGUMENT);
    }
    let is_linked = is_among(wiring(device)?.by_nvlink, peer)?;
    // Copies between cards are not simulated, so only the link itself is reported.
    Ok(if is_linked && capability == NVLINK { P2P_OK } else { P2P_NOT_SUPPORTED })
}

/// Each simulated socket has one NUMA node, so both scopes give the same.
pub fn memory_affinity(device: Device, words: u32, nodes: Out<c_ulong>, scope: u32) -> Outcome {
    if words == 0 || scope > SOCKET_SCOPE {
        return Err(INVALID_ARGUMENT);
    }
    // This refuses a null pointer.
    nodes.get()?;
    let node = known_wiring(device)?.numa_node;
    let bits = |word| if word == node / c_ulong::BITS { 1 << (node % c_ulong::BITS) } else { 0 };
    (0..words).try_for_each(|word| nodes.at(word as usize).set(bits(word)))
}
