//! Copies and fills. Those on the card take its time; those over the bus take none.

use crate::driver::driver;
use crate::engine::{self, Effect, Op};
use crate::ffi::{Address, Handle, Outcome};

/// Assumed: a terabyte a second.
const BYTES_PER_NANOSECOND: u64 = 1000;

fn fill(address: Address, bytes: u64, pattern: [u8; 4], stream: Handle) -> Outcome {
    driver()?.regions.containing(address, bytes)?;
    engine::submit(stream, Op::Work(bytes / BYTES_PER_NANOSECOND, Effect::Fill { address, bytes, pattern }))
}

/// Documented: a copy with ordinary host memory may wait for the stream.
fn copy(to: Address, from: Address, bytes: u64, stream: Handle, waits: bool) -> Outcome {
    let [to_known, from_known] = {
        let regions = &driver()?.regions;
        [to, from].map(|address| regions.containing(address, bytes).map(|region| region.on_host))
    };
    to_known.or(from_known)?;
    let on_card = to_known == Ok(false) && from_known == Ok(false);
    let time = if on_card { bytes / BYTES_PER_NANOSECOND } else { 0 };
    let pageable = [to_known.is_err(), from_known.is_err()];
    engine::submit(stream, Op::Work(time, Effect::Copy { to, from, bytes, pageable }))?;
    if (waits && !on_card) || pageable.contains(&true) { engine::synchronize_stream(stream) } else { Ok(()) }
}

api! {
    3020 fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(address: Address, value: u8, count: u64) {
        fill(address, count, [value; 4], 0)
    }
    3020 fn cuMemsetD8Async | cuMemsetD8Async_ptsz(address: Address, value: u8, count: u64, stream: Handle) {
        fill(address, count, [value; 4], stream)
    }
    3020 fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(address: Address, value: u32, count: u64) {
        fill(address, count.saturating_mul(4), value.to_ne_bytes(), 0)
    }
    3020 fn cuMemsetD32Async | cuMemsetD32Async_ptsz(address: Address, value: u32, count: u64, stream: Handle) {
        fill(address, count.saturating_mul(4), value.to_ne_bytes(), stream)
    }
    4000 fn cuMemcpy | cuMemcpy_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    3020 fn cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    3020 fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    3020 fn cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: Address, from: Address, bytes: u64) {
        copy(to, from, bytes, 0, true)
    }
    4000 fn cuMemcpyAsync | cuMemcpyAsync_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
    3020 fn cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
    3020 fn cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
    3020 fn cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle) {
        copy(to, from, bytes, stream, false)
    }
}
