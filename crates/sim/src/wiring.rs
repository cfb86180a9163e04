//! Where a card sits in its machine.

/// All-zero bytes are a card whose wiring NVML cannot tell.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Wiring {
    pub is_known: bool,
    pub numa_node: u32,
    /// One bit for each card, by index, that is behind the same PCIe switch.
    pub same_switch: u32,
    /// One bit for each card that NVLink reaches, directly or through an NVSwitch.
    pub by_nvlink: u32,
}
