//! Arrays take room and hold no data. Textures are only handles.

use crate::device::{PAGE, round_up};
use crate::driver::driver;
use crate::ffi::{Error, Handle, Outcome, Ptr, require};

#[repr(C)]
#[derive(Clone, Copy)]
struct Shape<const DIMENSIONS: usize> {
    extent: [u64; DIMENSIONS],
    format: u32,
    channels: u32,
}

fn create<const DIMENSIONS: usize>(made: Ptr<Handle>, shape: Ptr<Shape<DIMENSIONS>>, levels: u32) -> Outcome {
    let Shape { extent, format, channels } = shape.get()?;
    require(extent[0] > 0 && (1..32).contains(&levels))?;
    let channel_bytes = match format {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => return Err(Error::NotSupported),
    };
    let element = channel_bytes * u64::from(channels);
    let level_bytes =
        |level: u32| extent.iter().fold(element, |bytes, side| bytes.saturating_mul((side >> level).max(1)));
    let bytes = (0..levels).map(level_bytes).fold(0, u64::saturating_add);
    let mut driver = driver()?;
    let context = driver.contexts.current()?;
    let holding = context.device.hold(round_up(bytes, PAGE)?)?;
    made.set(context.arrays.add(holding))
}

fn destroy(array: Handle) -> Outcome {
    driver()?.contexts.current()?.arrays.remove(array).map(drop)
}

api! {
    fn cuArrayCreate_v2(made: Ptr<Handle>, shape: Ptr<Shape<2>>) {
        create(made, shape, 1)
    }
    fn cuArray3DCreate_v2(made: Ptr<Handle>, shape: Ptr<Shape<3>>) {
        create(made, shape, 1)
    }
    fn cuMipmappedArrayCreate(made: Ptr<Handle>, shape: Ptr<Shape<3>>, levels: u32) {
        create(made, shape, levels)
    }
    fn cuTexObjectCreate(made: Ptr<Handle>, _resource: usize, _texture: usize, _view: usize) {
        made.set(driver()?.textures.add(()))
    }
    fn cuTexObjectDestroy(texture: Handle) {
        driver()?.textures.remove(texture)
    }
    fn cuArrayDestroy(array: Handle) {
        destroy(array)
    }
    fn cuMipmappedArrayDestroy(array: Handle) {
        destroy(array)
    }
}
