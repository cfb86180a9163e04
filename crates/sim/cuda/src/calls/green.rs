//! Green contexts. Documented: each holds its card's primary context. The division of the card is not simulated.

use crate::driver::driver;
use crate::ffi::{Handle, Ptr, require};
use crate::operations::contexts;
use crate::process::device;
use crate::state::contexts::Green;
use crate::state::streams::{Kind, NON_BLOCKING};

api! {
    // A resource begins with its kind.
    fn cuDeviceGetDevResource(ordinal: i32, resource: Ptr<u32>, kind: u32) {
        device(ordinal)?;
        resource.set(kind)
    }
    fn cuDevResourceGenerateDesc(made: Ptr<Handle>, resources: Ptr<u32>, count: u32) {
        require(count > 0)?;
        made.set(resources.get()? as Handle)
    }
    fn cuGreenCtxCreate(made: Ptr<Handle>, _resources: Handle, ordinal: i32, _flags: u32) {
        let primary = contexts::retain_primary(ordinal)?;
        made.set(driver()?.greens.add(Green { ordinal, primary }))
    }
    fn cuGreenCtxDestroy(green: Handle) {
        let Green { ordinal, .. } = driver()?.greens.remove(green)?;
        contexts::release_primary(ordinal)
    }
    fn cuGreenCtxStreamCreate(made: Ptr<Handle>, green: Handle, flags: u32, _priority: i32) {
        require(flags == NON_BLOCKING)?;
        let mut driver = driver()?;
        let primary = driver.greens.get(green)?.primary;
        let stream = driver.add_stream(primary, Kind::Created { blocking: false })?;
        driver.streams.get(stream)?.green = Some(green);
        made.set(stream)
    }
}
