//! Experiments with the kernel driver's own pause and time-slice controls, on this process's channels.
//!
//! They are no documented interface. The layouts are those of NVIDIA's open kernel modules, and the
//! handles are learnt by watching the `ioctl` calls with which libcuda makes its objects.

use super::neighbour::Neighbour;
use super::{Fact, UNMEASURED, fact};
use anyhow::{Context, Result, ensure};
use gpuslice_bench::gpu::{Gpu, sys};
use nix::libc::{self, c_int, c_ulong, c_void};
use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// The low half of the request, which leaves out the size of its argument.
const ALLOCATE: c_ulong = 0x462b;
const CONTROL: c_ulong = 0xc020_462a;
const SUBDEVICE: u32 = 0x2080;
const CHANNEL_GROUP: u32 = 0xa06c;
/// The class of a channel has this low byte on every generation of card.
const CHANNEL: u32 = 0x6f;
const DISABLE_CHANNELS: u32 = 0x2080_110b;
const SET_TIMESLICE: u32 = 0xa06c_0103;
const MOST_CHANNELS: usize = 64;

#[derive(Clone, Copy)]
struct Allocation {
    descriptor: c_int,
    client: u32,
    handle: u32,
    class: u32,
}

#[repr(C)]
struct Control {
    client: u32,
    handle: u32,
    command: u32,
    flags: u32,
    parameters: *mut c_void,
    size: u32,
    status: u32,
}

#[repr(C)]
struct DisableChannels {
    disable: bool,
    count: u32,
    only_scheduling: bool,
    rewind: bool,
    preempt_event: u64,
    clients: [u32; MOST_CHANNELS],
    channels: [u32; MOST_CHANNELS],
}

static ALLOCATIONS: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

unsafe extern "C" fn watching_ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the arguments are the driver library's own.
    let result = unsafe { libc::ioctl(descriptor, request as _, argument) };
    if result == 0 && request & 0xffff == ALLOCATE {
        // SAFETY: every form of the request begins with these four words.
        let [client, _parent, handle, class] = unsafe { argument.cast::<[u32; 4]>().read() };
        ALLOCATIONS.lock().expect("no holder panics").push(Allocation { descriptor, client, handle, class });
    }
    result
}

/// Points libcuda's import of `ioctl` at ours. Call this before `cuInit`.
fn watch_allocations() -> Result<()> {
    // SAFETY: the address is only looked up, and `dladdr` fills in the structure when it succeeds.
    let (path, base) = unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        let symbol = *sys::culib().get::<*const c_void>(b"cuInit")?;
        let is_found = libc::dladdr(symbol, &mut library) != 0;
        ensure!(is_found, "libcuda is not loaded");
        (CStr::from_ptr(library.dli_fname).to_str()?, library.dli_fbase as usize)
    };
    let bytes = std::fs::read(path)?;
    let file = object::File::parse(&*bytes)?;
    let symbols = file.dynamic_symbol_table().context("libcuda has no symbols")?;
    let is_ioctl = |target| {
        let RelocationTarget::Symbol(index) = target else { return false };
        symbols.symbol_by_index(index).is_ok_and(|symbol| symbol.name() == Ok("ioctl"))
    };
    let relocations = file.dynamic_relocations().into_iter().flatten();
    for (offset, _) in relocations.filter(|(_, relocation)| is_ioctl(relocation.target())) {
        let slot = base + offset as usize;
        // SAFETY: the slot is where the loader put the address of `ioctl`, and no thread is in the library yet.
        unsafe {
            let page = slot & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
            let result = libc::mprotect(page as *mut c_void, 1, libc::PROT_READ | libc::PROT_WRITE);
            ensure!(result == 0, "libcuda's imports are sealed");
            (slot as *mut usize).write(watching_ioctl as *const () as usize);
        }
    }
    Ok(())
}

fn allocated(is_wanted: impl Fn(&Allocation) -> bool) -> Vec<Allocation> {
    ALLOCATIONS.lock().expect("no holder panics").iter().copied().filter(is_wanted).collect()
}

fn control<T>(object: Allocation, command: u32, parameters: &mut T) -> Result<()> {
    let Allocation { descriptor, client, handle, .. } = object;
    let parameters = std::ptr::from_mut(parameters).cast();
    let size = size_of::<T>() as u32;
    let mut call = Control { client, handle, command, flags: 0, parameters, size, status: 0 };
    // SAFETY: the kernel driver checks the size against the command, and touches only these two structures.
    let result = unsafe { libc::ioctl(descriptor, CONTROL as _, &raw mut call) };
    ensure!(result == 0 && call.status == 0, "refused with status {:#x}", call.status);
    Ok(())
}

fn pause(gpu: &Gpu) -> Result<String> {
    let channels = allocated(|object| object.class > 0xa000 && object.class & 0xff == CHANNEL);
    let client = channels.last().context("no channel was seen: there is no kernel driver")?.client;
    let subdevices = allocated(|object| object.class == SUBDEVICE && object.client == client);
    let subdevice = *subdevices.last().context("no subdevice was seen")?;
    let set = |disable| {
        let began = Instant::now();
        let clients = [client; MOST_CHANNELS];
        let mut list = DisableChannels {
            disable,
            count: 0,
            only_scheduling: false,
            rewind: false,
            preempt_event: 0,
            clients,
            channels: [0; _],
        };
        let own_channels = channels.iter().filter(|channel| channel.client == client);
        for (entry, channel) in list.channels.iter_mut().zip(own_channels) {
            *entry = channel.handle;
            list.count += 1;
        }
        control(subdevice, DISABLE_CHANNELS, &mut list)?;
        anyhow::Ok(began.elapsed().as_micros())
    };
    let tally = gpu.tally()?;
    gpu.burn(1, 100_000, Some(tally))?;
    std::thread::sleep(Duration::from_millis(10));
    let pausing = set(true)?;
    std::thread::sleep(Duration::from_millis(300));
    let outcome = if tally.seen.load(SeqCst) == 0 { "stopped" } else { "ran on" };
    let resuming = set(false)?;
    gpu.synchronize()?;
    Ok(format!("the kernel {outcome}; {pausing} us to pause, {resuming} us to resume"))
}

fn longer_slice(gpu: &Gpu) -> Result<String> {
    let groups = allocated(|object| object.class == CHANNEL_GROUP);
    ensure!(!groups.is_empty(), "no channel group was seen: there is no kernel driver");
    groups.into_iter().try_for_each(|group| control(group, SET_TIMESLICE, &mut (3 * 2048u64)))?;
    let (kept, _) = Neighbour::start()?.beside(|| {
        gpu.burn(5, 20_000, None)?;
        gpu.synchronize()
    })?;
    Ok(format!("{:.1}", kept * 100.0))
}

/// This needs a process of its own, which has not yet initialised the driver.
pub fn measure_here() -> Result<Vec<Fact>> {
    watch_allocations()?;
    let gpu = Gpu::open()?;
    let shown = |outcome: Result<String>| outcome.unwrap_or_else(|error| error.to_string());
    Ok(vec![
        fact("Experiment, the driver's pause, in mid-kernel", shown(pause(&gpu)), UNMEASURED),
        fact(
            "Experiment, a time slice of three times the usual: a neighbour's speed, percent",
            shown(longer_slice(&gpu)),
            UNMEASURED,
        ),
    ])
}
