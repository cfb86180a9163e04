//! `cuGetProcAddress`, and the texts of errors.

use super::{
    arrays, blocks, capture, checkpoint, contexts, copies, devices, functions, graphs, green, kernels,
    linking, modules, pointers, pools, streams, unmodelled, vmm,
};
use crate::ffi::{ERROR_TEXTS, Error, Export, Outcome, Ptr, is_per_thread, require};
use crate::process::release;
use gpuslice_sim::{interface, notices};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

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
    functions::EXPORTS,
    graphs::EXPORTS,
    green::EXPORTS,
    kernels::EXPORTS,
    linking::EXPORTS,
    modules::EXPORTS,
    pointers::EXPORTS,
    pools::EXPORTS,
    streams::EXPORTS,
    unmodelled::EXPORTS,
    vmm::EXPORTS,
];

/// One of the exports behind a name.
struct Form {
    export: &'static Export,
    since: i32,
}

/// The forms of each function, by its name without suffixes.
static FORMS: LazyLock<BTreeMap<&str, Vec<Form>>> = LazyLock::new(|| {
    let versions: BTreeMap<_, _> = interface::cuda().collect();
    let mut forms = BTreeMap::<_, Vec<_>>::new();
    for export in ALL.iter().copied().flatten() {
        let name = export.name.split('_').next().unwrap_or_default();
        forms.entry(name).or_default().push(Form { export, since: versions[export.name] });
    }
    forms
});

/// Measured: a miss is a success with a null pointer, and too new a version writes nothing.
fn look_up(name: Ptr<c_char>, found: Ptr<usize>, version: i32, flags: u64) -> Outcome<u32> {
    let driver = release();
    require(driver.has(version))?;
    let mut known = FORMS.get(&*name.text()?).into_iter().flatten().filter(|form| driver.has(form.since));
    let is_meant = |form: &&Form| {
        form.since <= version && (flags == PER_THREAD_DEFAULT_STREAM || !is_per_thread(form.export.name))
    };
    let best =
        known.clone().filter(is_meant).max_by_key(|form| (is_per_thread(form.export.name), form.since));
    let Some(form) = best else {
        found.set(0)?;
        return Ok(if known.next().is_some() { VERSION_TOO_OLD } else { UNKNOWN_NAME });
    };
    found.set((form.export.address)())?;
    Ok(FOUND)
}

fn texts(code: i32) -> Outcome<&'static (i32, &'static CStr, &'static CStr)> {
    ERROR_TEXTS.iter().find(|entry| entry.0 == code).ok_or(Error::InvalidValue)
}

api! {
    fn cuGetProcAddress(name: Ptr<c_char>, found: Ptr<usize>, version: i32, flags: u64) {
        look_up(name, found, version, flags).map(drop)
    }
    fn cuGetProcAddress_v2(name: Ptr<c_char>, found: Ptr<usize>, version: i32, flags: u64, status: Ptr<u32>) {
        let answer = look_up(name, found, version, flags)?;
        status.offer(answer)
    }
    // Some programs only try this call, so the line must not alarm their users.
    fn cuGetExportTable(_table: usize, _id: usize) {
        let line = "simulated cards lack NVIDIA's private interface; if this program needs the CUDA runtime, \
                    as PyTorch and CuPy do, it takes a real card";
        notices::say_once(line.into());
        Err(Error::NotSupported)
    }
    fn cuDriverGetVersion(version: Ptr<i32>) {
        version.set(release().cuda)
    }
    fn cuGetErrorName(code: i32, name: Ptr<*const c_char>) {
        name.set(texts(code)?.1.as_ptr())
    }
    fn cuGetErrorString(code: i32, text: Ptr<*const c_char>) {
        text.set(texts(code)?.2.as_ptr())
    }
}
