//! Retains, releases and destroys contexts.

use crate::driver::{Driver, driver};
use crate::ffi::{Error, Handle, Outcome};
use crate::process::device;
use crate::state::contexts::Primary;

impl Driver {
    /// Documented: pools and VMM handles belong to the device, and outlive a context.
    pub fn destroy_context(&mut self, handle: Handle) {
        self.contexts.live.remove(&handle);
        let own = self.streams.0.iter().filter(|(_, stream)| stream.context == handle);
        let streams: Vec<Handle> = own.map(|(&stream, _)| stream).collect();
        for stream in streams {
            self.abandon_capture(stream);
        }
        self.streams.0.retain(|_, stream| stream.context != handle);
        self.events.0.retain(|_, event| event.context != handle);
        self.modules.forget_context(handle);
        self.free_blocks_of(handle);
    }
}

pub fn retain_primary(ordinal: i32) -> Outcome<Handle> {
    let device = device(ordinal)?;
    let contexts = &mut driver()?.contexts;
    let handle = contexts.primary(device).handle;
    contexts.activate(handle, device)?;
    contexts.primary(device).retained += 1;
    Ok(handle)
}

pub fn release_primary(ordinal: i32) -> Outcome {
    let mut driver = driver()?;
    let primary = driver.contexts.primary(device(ordinal)?);
    primary.retained = primary.retained.checked_sub(1).ok_or(Error::InvalidContext)?;
    if let Primary { handle, retained: 0 } = *primary {
        driver.destroy_context(handle);
    }
    Ok(())
}
