//! Copies and fills. Those on the card take its time; those over the bus take none.

use crate::driver::driver;
use crate::ffi::{Address, Error, Handle, Outcome, Ptr};
use crate::operations::engine;
use crate::state::work::{Effect, Op};

/// Assumed: a terabyte a second.
const BYTES_PER_NANOSECOND: u64 = 1000;

fn fill(address: Address, bytes: u64, pattern: [u8; 4], stream: Handle) -> Outcome {
    // Assumed, since Taichi relies on it: a fill of no bytes succeeds at any address.
    if bytes == 0 {
        return Ok(());
    }
    driver()?.regions.containing(address, bytes)?;
    engine::submit(stream, Op::Work(bytes / BYTES_PER_NANOSECOND, Effect::Fill { address, bytes, pattern }))
}

/// Documented: a copy with ordinary host memory may wait for the stream.
fn copy(to: Address, from: Address, bytes: u64, stream: Handle, waits: bool) -> Outcome {
    // For each end, this says whether it is pinned on the host. An end that the driver does not know is an error.
    let [to_on_host, from_on_host] = {
        let regions = &driver()?.regions;
        [to, from].map(|address| regions.containing(address, bytes).map(|region| region.on_host))
    };
    // The driver must know at least one end. The other may be ordinary host memory.
    to_on_host.or(from_on_host)?;
    let on_card = to_on_host == Ok(false) && from_on_host == Ok(false);
    let time = if on_card { bytes / BYTES_PER_NANOSECOND } else { 0 };
    let pageable = [to_on_host.is_err(), from_on_host.is_err()];
    engine::submit(stream, Op::Work(time, Effect::Copy { to, from, bytes, pageable }))?;
    if (waits && !on_card) || pageable.contains(&true) { engine::synchronize_stream(stream) } else { Ok(()) }
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Side {
    x: u64,
    y: u64,
    memory_type: u32,
    host: Address,
    device: Address,
    array: Handle,
    pitch: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Area {
    from: Side,
    to: Side,
    width: u64,
    height: u64,
}

impl Side {
    fn row(&self, number: u64) -> Outcome<Address> {
        const HOST: u32 = 1;
        const ARRAY: u32 = 3;
        let start = match self.memory_type {
            HOST => self.host,
            ARRAY => return Err(Error::NotSupported),
            _ => self.device,
        };
        Ok(start + (self.y + number) * self.pitch + self.x)
    }
}

fn copy_area(area: Ptr<Area>, stream: Handle, waits: bool) -> Outcome {
    let Area { from, to, width, height } = area.get()?;
    (0..height).try_for_each(|row| copy(to.row(row)?, from.row(row)?, width, stream, waits))
}

api! {
    fn cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(area: Ptr<Area>) {
        copy_area(area, 0, true)
    }
    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(area: Ptr<Area>, stream: Handle) {
        copy_area(area, stream, false)
    }
    fn cuMemsetD16_v2 | cuMemsetD16_v2_ptds(address: Address, value: u16, count: u64) {
        fill(address, count.saturating_mul(2), (u32::from(value) * 0x1_0001).to_ne_bytes(), 0)
    }
    fn cuMemsetD16Async | cuMemsetD16Async_ptsz(address: Address, value: u16, count: u64, stream: Handle) {
        fill(address, count.saturating_mul(2), (u32::from(value) * 0x1_0001).to_ne_bytes(), stream)
    }
    fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(address: Address, value: u8, count: u64) {
        fill(address, count, [value; 4], 0)
    }
    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(address: Address, value: u8, count: u64, stream: Handle) {
        fill(address, count, [value; 4], stream)
    }
    fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(address: Address, value: u32, count: u64) {
        fill(address, count.saturating_mul(4), value.to_ne_bytes(), 0)
    }
    fn cuMemsetD32Async | cuMemsetD32Async_ptsz(address: Address, value: u32, count: u64, stream: Handle) {
        fill(address, count.saturating_mul(4), value.to_ne_bytes(), stream)
    }
    fn cuMemcpy | cuMemcpy_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    fn cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    fn cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    fn cuMemcpyAsync | cuMemcpyAsync_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
    fn cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
    fn cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
    fn cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
}
