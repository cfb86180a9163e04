//! Loads modules into contexts.

use crate::device::{PAGE, round_up};
use crate::driver::Driver;
use crate::ffi::{Handle, Outcome};
use crate::ptx::globals;
use crate::state::contexts;

impl Driver {
    pub fn load_module(&mut self, handle: Handle) -> Outcome {
        let device = self.contexts.current()?.device;
        let module = self.modules.modules.get(handle)?;
        if module.globals.is_none() {
            let bytes = round_up(globals(&module.text).map(|(_, size)| size).sum(), PAGE)?;
            let holding = device.hold(bytes)?;
            let address = self.regions.add(bytes, false)?;
            module.context = contexts::current();
            module.globals = Some((address, holding));
        }
        Ok(())
    }
}
