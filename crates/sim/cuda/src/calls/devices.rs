//! Finding and describing cards.

use crate::device::Device;
use crate::ffi::{Error, Outcome, Ptr, require};
use crate::process::{self, device};
use std::ffi::c_char;

/// `number` is a value of `CUdevice_attribute`. A feature that is not simulated reads as absent.
fn attribute(device: &Device, number: u32) -> Outcome<u32> {
    Ok(match number {
        1..=3 => 1024,
        4 => 64,
        5 => i32::MAX as u32,
        6 | 7 => 65_535,
        8 => 49_152,
        9 | 12 | 82 => 65_536,
        10 | 51 => 32,
        11 => i32::MAX as u32,
        14 => 512,
        // Assumed for every model: clocks in kHz, the bus, the cache, shared memory, and blocks on a multiprocessor.
        13 | 36 => 1_500_000,
        37 => 4096,
        38 => 4 << 20,
        81 | 97 => 65_536,
        106 => 16,
        16 => device.multiprocessors,
        20 => device.card(|card| card.compute_mode as u32),
        133 => device.mps_server.is_some().into(),
        33 => device.card(|card| card.pci_bus()),
        39 => device.model.threads_per_multiprocessor,
        75 => device.model.capability.0,
        76 => device.model.capability.1,
        // Mapped host memory, a copy engine, unified addresses, managed memory, cooperative launch, VMM, pools.
        19 | 40 | 41 | 83 | 95 | 102 | 115 => 1,
        _ if (1..=148).contains(&number) => 0,
        _ => return Err(Error::InvalidValue),
    })
}

api! {
    fn cuInit(flags: u32) {
        require(flags == 0)?;
        process::initialize()
    }
    fn cuDeviceGetCount(count: Ptr<i32>) {
        count.set(process::devices()?.len() as i32)
    }
    fn cuDeviceGet(found: Ptr<i32>, ordinal: i32) {
        found.set(device(ordinal)?.ordinal as i32)
    }
    fn cuDeviceGetName(name: Ptr<c_char>, room: i32, ordinal: i32) {
        name.set_text(room, device(ordinal)?.model.name)
    }
    // Documented: only the second version tells a MIG instance from its card.
    fn cuDeviceGetUuid(uuid: Ptr<[u8; 16]>, ordinal: i32) {
        uuid.set(device(ordinal)?.card(|card| card.real_uuid()))
    }
    fn cuDeviceGetUuid_v2(uuid: Ptr<[u8; 16]>, ordinal: i32) {
        uuid.set(device(ordinal)?.card(|card| card.uuid()))
    }
    fn cuDeviceGetPCIBusId(id: Ptr<c_char>, room: i32, ordinal: i32) {
        id.set_text(room, &format!("0000:{:02X}:00.0", device(ordinal)?.card(|card| card.pci_bus())))
    }
    fn cuDeviceComputeCapability(major: Ptr<u32>, minor: Ptr<u32>, ordinal: i32) {
        let capability = device(ordinal)?.model.capability;
        major.set(capability.0).and(minor.set(capability.1))
    }
    fn cuDeviceCanAccessPeer(answer: Ptr<i32>, ordinal: i32, peer: i32) {
        device(ordinal)?;
        device(peer)?;
        answer.set(0)
    }
    fn cuDeviceTotalMem_v2(bytes: Ptr<u64>, ordinal: i32) {
        bytes.set(device(ordinal)?.model.usable())
    }
    fn cuDeviceGetAttribute(value: Ptr<u32>, number: u32, ordinal: i32) {
        value.set(attribute(device(ordinal)?, number)?)
    }
}
