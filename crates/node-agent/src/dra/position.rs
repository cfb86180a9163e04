//! The attributes by which a claim can ask for cards that are near each other, or near another driver's device. No I/O.

use gpuslice_daemon::Inventory;
use serde_json::{Value, json};

const NUMA_NODE: &str = "resource.kubernetes.io/numaNode";
const PCIE_ROOT: &str = "resource.kubernetes.io/pcieRoot";
const NVLINK_GROUP: &str = "nvlinkGroup";

/// Adds to a device's attributes whatever is known of its card's position.
pub fn with_position(mut attributes: Value, inventory: &Inventory, uuid: &str) -> Value {
    let topology = &inventory.topology;
    // At a simulated card's address, the kernel has some other device.
    let on_bus = topology.on_bus(uuid).filter(|_| inventory.simulator.is_none());
    // Other drivers take the NUMA node from the kernel, so the kernel's answer overrides NVML's.
    if let Some(node) = on_bus.map_or(topology.numa_node(uuid), |place| place.numa_node) {
        attributes[NUMA_NODE] = json!({"int": node});
    }
    if let Some(root) = on_bus.and_then(|place| place.root.as_ref()) {
        attributes[PCIE_ROOT] = json!({"string": root});
    }
    if let Some(group) = topology.nvlink_group(uuid) {
        attributes[NVLINK_GROUP] = json!({"string": group});
    }
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_daemon::{BusPlace, Position, Topology};

    #[test]
    fn the_kernel_speaks_for_a_real_card_and_nvml_for_a_simulated_one() {
        let on_bus = Some(BusPlace { root: Some("pci0000:16".into()), numa_node: None });
        let position = Position { numa_node: Some(0), on_bus, ..Position::default() };
        let topology = Topology([("GPU-0".into(), position)].into()).into();
        let real = Inventory { topology, ..Inventory::default() };
        assert_eq!(with_position(json!({}), &real, "GPU-0"), json!({PCIE_ROOT: {"string": "pci0000:16"}}));
        assert_eq!(with_position(json!({}), &real, "GPU-1"), json!({}));
        let simulated = Inventory { simulator: Some("/sim".into()), ..real };
        assert_eq!(with_position(json!({}), &simulated, "GPU-0"), json!({NUMA_NODE: {"int": 0}}));
    }
}
