//! Questions about an address.

use crate::driver::driver;
use crate::ffi::{Address, Error, Outcome, Ptr};
use crate::process::devices;
use crate::state::contexts;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;

/// All fields are zero for an address that the driver does not know.
#[derive(Default)]
struct Facts {
    context: usize,
    memory_type: u32,
    address: Address,
    is_managed: bool,
    ordinal: u32,
}

fn facts(address: Address) -> Outcome<Facts> {
    let mut driver = driver()?;
    let memory_type = if driver.regions.containing(address, 1)?.on_host { 1 } else { 2 };
    let block = driver.blocks.containing(address);
    let context = block.as_ref().map_or_else(contexts::current, |block| block.context);
    let ordinal = driver.contexts.get(context).map_or(0, |context| context.device.ordinal as u32);
    Ok(Facts {
        context,
        memory_type,
        address,
        is_managed: block.is_some_and(|block| block.is_managed),
        ordinal,
    })
}

fn give(facts: &Facts, attribute: u32, value: Ptr<u32>) -> Outcome {
    match attribute {
        CONTEXT => value.cast().set(facts.context),
        MEMORY_TYPE => value.set(facts.memory_type),
        DEVICE_POINTER => value.cast().set(facts.address),
        IS_MANAGED => value.cast().set(facts.is_managed),
        DEVICE_ORDINAL => value.set(facts.ordinal),
        _ => Err(Error::NotSupported),
    }
}

api! {
    fn cuPointerGetAttribute(value: Ptr<u32>, attribute: u32, address: Address) {
        give(&facts(address)?, attribute, value)
    }
    // Documented: this form does not fail for an address that is not the driver's.
    fn cuPointerGetAttributes(count: u32, attributes: Ptr<u32>, values: Ptr<Ptr<u32>>, address: Address) {
        devices()?;
        let facts = facts(address).unwrap_or_default();
        for index in 0..count as usize {
            give(&facts, attributes.at(index).get()?, values.at(index).get()?)?;
        }
        Ok(())
    }
    fn cuMemGetAddressRange_v2(start: Ptr<Address>, bytes: Ptr<u64>, address: Address) {
        let block = driver()?.blocks.containing(address).ok_or(Error::NotFound)?;
        start.offer(block.start)?;
        bytes.offer(block.bytes)
    }
}
