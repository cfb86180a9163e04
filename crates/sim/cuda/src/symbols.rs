//! `cuGetProcAddress`, and the texts of errors.

use crate::driver::release;
use crate::ffi::{ERROR_TEXTS, Error, Export, Outcome, Ptr, require};
use crate::{
    arrays, blocks, capture, checkpoint, contexts, copies, devices, graphs, green, kernels, modules, pools,
    streams, vmm,
};
use std::ffi::{CStr, c_char};

const PER_THREAD_DEFAULT_STREAM: u64 = 2;
const FOUND: u32 = 0;
const UNKNOWN_NAME: u32 = 1;
const VERSION_TOO_OLD: u32 = 2;

const ALL: &[&[Export]] = &[
    EXPORTS,
    arrays::EXPORTS,
    blocks::EXPORTS,
    capture::EXPORTS,
    checkpoint::EXPORTS,
    contexts::EXPORTS,
    copies::EXPORTS,
    devices::EXPORTS,
    graphs::EXPORTS,
    green::EXPORTS,
    kernels::EXPORTS,
    modules::EXPORTS,
    pools::EXPORTS,
    streams::EXPORTS,
    vmm::EXPORTS,
];

/// Measured: a miss is a success with a null pointer, and too new a version writes nothing.
fn look_up(name: Ptr<c_char>, found: Ptr<usize>, version: i32, flags: u64) -> Outcome<u32> {
    require(version <= release().cuda)?;
    let name = name.text()?;
    let cuda = release().cuda;
    let exports = || ALL.iter().copied().flatten().filter(|export| export.since <= cuda);
    let forms = || exports().filter(|export| export.name.split('_').next() == Some(&name));
    let Some(export) = forms().filter(|export| export.since <= version).max_by_key(|export| export.since)
    else {
        found.set(0)?;
        return Ok(if forms().next().is_some() { VERSION_TOO_OLD } else { UNKNOWN_NAME });
    };
    found.set(export.per_thread.filter(|_| flags == PER_THREAD_DEFAULT_STREAM).unwrap_or(export.address)())?;
    Ok(FOUND)
}

fn texts(code: i32) -> Outcome<&'static (i32, &'static CStr, &'static CStr)> {
    ERROR_TEXTS.iter().find(|entry| entry.0 == code).ok_or(Error::InvalidValue)
}

api! {
    11030 fn cuGetProcAddress(name: Ptr<c_char>, found: Ptr<usize>, version: i32, flags: u64) {
        look_up(name, found, version, flags).map(drop)
    }
    12000 fn cuGetProcAddress_v2(name: Ptr<c_char>, found: Ptr<usize>, version: i32, flags: u64, status: Ptr<u32>) {
        let answer = look_up(name, found, version, flags)?;
        if status.is_null() { Ok(()) } else { status.set(answer) }
    }
    2020 fn cuDriverGetVersion(version: Ptr<i32>) {
        version.set(release().cuda)
    }
    6000 fn cuGetErrorName(code: i32, name: Ptr<*const c_char>) {
        name.set(texts(code)?.1.as_ptr())
    }
    6000 fn cuGetErrorString(code: i32, text: Ptr<*const c_char>) {
        text.set(texts(code)?.2.as_ptr())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn each_driver_lacks_the_exports_that_came_after_it() {
        for driver in &gpuslice_sim::DRIVERS {
            let later = super::ALL.iter().copied().flatten().filter(|export| export.since > driver.cuda);
            let lacking: BTreeSet<_> = driver.lacking().filter(|name| name.starts_with("cu")).collect();
            assert_eq!(lacking, later.map(|export| export.name).collect(), "{driver:?}");
        }
    }
}
