//! The driver's linker. Its image is its inputs one after the other, which is enough since modules are only skimmed.

use crate::driver::driver;
use crate::ffi::{Handle, Outcome, Ptr};
use crate::state::modules::Link;

const PTX: u32 = 1;

api! {
    fn cuLinkCreate | cuLinkCreate_v2(_count: u32, _options: usize, _values: usize, made: Ptr<Handle>) {
        made.set(driver()?.links.add(Link::default()))
    }
    fn cuLinkAddData | cuLinkAddData_v2(link: Handle, kind: u32, data: Ptr<u8>, bytes: usize) {
        let mut driver = driver()?;
        let image = &mut driver.links.get(link)?.image;
        if kind == PTX {
            let text: Outcome<Vec<u8>> = (0..bytes).map(|index| data.at(index).get()).collect();
            image.extend(text?.into_iter().take_while(|&byte| byte != 0));
        }
        Ok(())
    }
    fn cuLinkComplete(link: Handle, start: Ptr<*const u8>, bytes: Ptr<usize>) {
        let mut driver = driver()?;
        let image = &mut driver.links.get(link)?.image;
        image.push(0);
        start.set(image.as_ptr()).and(bytes.offer(image.len()))
    }
    fn cuLinkDestroy(link: Handle) {
        driver()?.links.remove(link).map(drop)
    }
}
