//! Asks NVML for the topology. A question about two cards hangs with either, so it has a thread of its own.

use super::library::{Library, Session};
use super::reading::optional;
use super::topology::{Position, Topology};
use crate::os::pci::{DEVICES_FOLDER, bus_place};
use gpuslice_allocation::Link;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::{Device, error::NvmlError};
use parking_lot::{Condvar, Mutex};
use std::ffi::c_ulong;
use std::sync::{Arc, mpsc};
use std::{io, thread, time::Duration};

/// `NVML_AFFINITY_SCOPE_NODE`.
const NODE_SCOPE: u32 = 0;
/// Linux allows no more nodes than this.
const MOST_NUMA_NODES: u32 = 1024;

/// The card's NUMA node, if it is near exactly one. `nvmlDeviceGetNumaNodeId` is no use here: it is for cards that are
/// NUMA nodes themselves.
fn numa_node(device: &Device) -> Option<u32> {
    let words = device.memory_affinity((MOST_NUMA_NODES / c_ulong::BITS) as usize, NODE_SCOPE).ok()?;
    let is_near = |node: &u32| words[(node / c_ulong::BITS) as usize] >> (node % c_ulong::BITS) & 1 == 1;
    let mut nodes = (0..MOST_NUMA_NODES).filter(is_near);
    let first = nodes.next()?;
    let is_only_one = nodes.next().is_none();
    is_only_one.then_some(first)
}

fn link(device: &Device, peer: Device) -> Result<Link, NvmlError> {
    // Unlike the far ends of a card's own NVLinks, this also shows a path through an NVSwitch.
    if optional(device.p2p_status(&peer, P2pCapabilitiesIndex::NvLink))? == Some(P2pStatus::Ok) {
        return Ok(Link::NvLink);
    }
    Ok(match device.topology_common_ancestor(peer)? {
        TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple => Link::PcieSwitch,
        TopologyLevel::HostBridge | TopologyLevel::Node => Link::NumaNode,
        TopologyLevel::System => Link::System,
    })
}

/// A MIG instance has no path to another card, so only whole cards are given, each with its index and UUID.
fn read(session: Session, cards: &[(u32, String)]) -> Topology {
    let mut topology = Topology::default();
    for (position, (index, uuid)) in cards.iter().enumerate() {
        let Ok(device) = session.real_card(*index) else { continue };
        let on_bus = device.pci_info().ok().and_then(|pci| bus_place(DEVICES_FOLDER.as_ref(), &pci.bus_id));
        let mut own = Position { numa_node: numa_node(&device), on_bus, ..Position::default() };
        for (peer, other) in &cards[..position] {
            if let Some(known) = topology.0.get_mut(other)
                && let Ok(link) = session.real_card(*peer).and_then(|peer| link(&device, peer))
            {
                own.links.insert(other.clone(), link);
                known.links.insert(uuid.clone(), link);
            }
        }
        topology.0.insert(uuid.clone(), own);
    }
    topology
}

#[derive(Default)]
struct Latest {
    /// The topology is None until the first reading.
    topology: Mutex<Option<Arc<Topology>>>,
    has_come: Condvar,
}

pub struct TopologyReader {
    requests: mpsc::Sender<Vec<(u32, String)>>,
    latest: Arc<Latest>,
}

impl TopologyReader {
    pub fn start(library: Arc<Library>) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel::<Vec<(u32, String)>>();
        let latest = Arc::<Latest>::default();
        let shared = latest.clone();
        thread::Builder::new().name("topology".into()).spawn(move || {
            for cards in inbox {
                let topology = library.ask(|session| Ok(read(session, &cards))).unwrap_or_default();
                *shared.topology.lock() = Some(Arc::new(topology));
                shared.has_come.notify_all();
            }
        })?;
        Ok(Self { requests, latest })
    }

    /// Starts a new reading for a changed list of cards, and returns at once.
    /// The last reading stands until this one is done.
    pub fn read_again(&self, cards: Vec<(u32, String)>) {
        // The thread lasts as long as the reader does.
        let _ = self.requests.send(cards);
    }

    pub fn await_first(&self, patience: Duration) {
        let mut topology = self.latest.topology.lock();
        self.latest.has_come.wait_while_for(&mut topology, |topology| topology.is_none(), patience);
    }

    pub fn latest(&self) -> Arc<Topology> {
        self.latest.topology.lock().clone().unwrap_or_default()
    }
}
