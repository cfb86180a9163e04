//! Describes what a real card offers: itself, its MIG instances, or nothing.

use super::library::Address;
use super::reading::{is_in_mig_mode, memory_of, optional};
use crate::os::nvml::instance_ids;
use gpuslice_abi::abbreviates;
use gpuslice_admin::api::remarks::{IN_MIG_MODE, NO_OWN_MEMORY};
use gpuslice_allocation::Bytes;
use nvml_wrapper::{Device, error::NvmlError};
use std::path::PathBuf;

/// This much of a card stays unbooked, for memory that is charged only after the driver has taken it.
pub const HEADROOM: Bytes = Bytes::mib(64);
/// Each real card has so many numbers for its instances, which come after those of the real cards.
const INSTANCES_PER_CARD: u32 = 7;
const UNNUMBERED: &str = "it is in MIG mode, and its instances would get numbers above 63";
const WITHOUT_NODES: &str = "it is in MIG mode, and the driver lists no device nodes for its instances";

/// A real card that is not in MIG mode, or a MIG instance.
#[derive(Debug, Clone)]
pub struct DriverCard {
    pub index: u32,
    pub address: Address,
    pub uuid: String,
    /// A MIG instance has its real card's UUID here.
    pub real_uuid: String,
    pub name: String,
    /// The minor number of the real card's device node.
    pub minor: u32,
    /// The nodes in `/dev` that a container needs for this card alone.
    pub device_nodes: Vec<String>,
    pub has_mig: bool,
    pub total: Bytes,
    pub bookable: Bytes,
    /// The size of a context, for a shim that cannot measure its own. It errs on the high side.
    pub context_estimate: Bytes,
}

/// The cards, or why there are none.
pub type Description = Result<Vec<DriverCard>, &'static str>;

/// The facts about the machine that a description needs.
#[derive(Clone)]
pub struct Machine {
    pub real_cards: u32,
    pub mig_minors: PathBuf,
}

/// The position of a card in a list that is written as `CUDA_VISIBLE_DEVICES` is.
pub fn place_in(list: &str, index: u32, uuid: &str) -> Option<usize> {
    list.split(',').map(str::trim).position(|entry| entry.parse() == Ok(index) || abbreviates(entry, uuid))
}

impl DriverCard {
    /// For a MIG instance, the index of its real card.
    pub fn parent(&self) -> Option<u32> {
        self.address.instance.as_ref().map(|_| self.address.card)
    }

    /// Tells whether this is a MIG instance whose real card is in the list.
    pub fn is_part_of(&self, list: &str) -> bool {
        self.parent().is_some_and(|parent| place_in(list, parent, &self.real_uuid).is_some())
    }

    /// Tells whether the list names this card, or its real card.
    pub fn is_named_in(&self, list: &str) -> bool {
        place_in(list, self.index, &self.uuid).is_some() || self.is_part_of(list)
    }
}

/// The total and the bookable bytes.
fn sizes_of(device: &Device) -> Result<(Bytes, Bytes), NvmlError> {
    let memory = memory_of(device)?;
    let usable = Bytes(memory.total).saturating_sub(Bytes(memory.reserved));
    Ok((Bytes(memory.total), usable.saturating_sub(HEADROOM).whole_mib()))
}

/// Describes a real card without its sizes, which a card in MIG mode tells only to root.
fn outline(index: u32, device: &Device) -> Result<DriverCard, NvmlError> {
    let context_mib = match device.cuda_compute_capability()?.major {
        ..=7 => 384,
        8 => 512,
        _ => 640,
    };
    let minor = optional(device.minor_number())?.unwrap_or(index);
    let uuid = device.uuid()?;
    Ok(DriverCard {
        index,
        address: Address { card: index, instance: None },
        real_uuid: uuid.clone(),
        uuid,
        name: device.name()?,
        minor,
        device_nodes: vec![format!("nvidia{minor}")],
        has_mig: optional(device.mig_mode())?.is_some(),
        total: Bytes(0),
        bookable: Bytes(0),
        context_estimate: Bytes::mib(context_mib),
    })
}

/// `minors` is the driver's list, with lines such as `gpu0/gi1/access 12`.
fn capability_node(minors: &str, capability: &str) -> Option<String> {
    let minor = minors.lines().find_map(|line| line.strip_prefix(capability)?.strip_prefix("/access "))?;
    Some(format!("nvidia-caps/nvidia-cap{}", minor.trim()))
}

fn instances_of(real: &DriverCard, device: &Device, machine: &Machine) -> Result<Description, NvmlError> {
    let minors = std::fs::read_to_string(&machine.mig_minors).unwrap_or_default();
    let mut instances = Vec::new();
    let mut gpu_instances = Vec::new();
    for position in 0..device.mig_device_count()?.min(INSTANCES_PER_CARD) {
        let instance = match device.mig_device_by_index(position) {
            Err(NvmlError::NotFound) => continue,
            found => found?,
        };
        let (gpu_instance, compute_instance) = instance_ids(&instance)?;
        // The compute instances of one GPU instance share its memory, which must be booked only once.
        if gpu_instances.contains(&gpu_instance) {
            continue;
        }
        gpu_instances.push(gpu_instance);
        let index = machine.real_cards + real.index * INSTANCES_PER_CARD + position;
        // A job's choice of cards is one bit for each.
        if index >= u64::BITS {
            return Ok(Err(UNNUMBERED));
        }
        let gpu_capability = format!("gpu{}/gi{gpu_instance}", real.minor);
        let compute_capability = format!("{gpu_capability}/ci{compute_instance}");
        let Some(gpu_node) = capability_node(&minors, &gpu_capability) else { return Ok(Err(WITHOUT_NODES)) };
        let Some(compute_node) = capability_node(&minors, &compute_capability) else {
            return Ok(Err(WITHOUT_NODES));
        };
        let uuid = instance.uuid()?;
        let (total, bookable) = sizes_of(&instance)?;
        instances.push(DriverCard {
            index,
            address: Address { card: real.index, instance: Some((position, uuid.clone())) },
            uuid,
            name: instance.name()?,
            device_nodes: [real.device_nodes.clone(), vec![gpu_node, compute_node]].concat(),
            total,
            bookable,
            ..real.clone()
        });
    }
    Ok(if instances.is_empty() { Err(IN_MIG_MODE) } else { Ok(instances) })
}

pub fn describe(index: u32, device: &Device, machine: &Machine) -> Result<Description, NvmlError> {
    let real = outline(index, device)?;
    if is_in_mig_mode(device)? {
        return instances_of(&real, device, machine);
    }
    let Some((total, bookable)) = optional(sizes_of(device))? else { return Ok(Err(NO_OWN_MEMORY)) };
    Ok(Ok(vec![DriverCard { total, bookable, ..real }]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capability_is_found_by_its_whole_name() {
        let minors = "config 1\ngpu0/gi1/ci0/access 13\ngpu0/gi10/access 93\ngpu0/gi1/access 12\n";
        assert_eq!(capability_node(minors, "gpu0/gi1").unwrap(), "nvidia-caps/nvidia-cap12");
        assert_eq!(capability_node(minors, "gpu0/gi1/ci0").unwrap(), "nvidia-caps/nvidia-cap13");
        assert_eq!(capability_node(minors, "gpu1/gi1"), None);
    }
}
