//! The memory quota.

use super::slice::{QUOTA, checks, free, is_in_slice, promised, start_holder, used_on_card};
use crate::routes::{self, PIECE, Route};
use anyhow::{Result, bail, ensure};
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, MIB, OUT_OF_MEMORY, Outcome, sys};
use gpuslice_bench::process::Process;
use gpuslice_daemon::{memory_of, running_processes};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use nvml_wrapper::Nvml;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{process::Command, time::Duration};

checks![
    the_card_looks_like_the_slice,
    vllm_starts_with_the_setting_that_the_manual_gives,
    small_blocks_are_charged_by_the_page,
    failed_calls_cost_nothing,
    stream_ordered_loops_are_never_refused,
    host_memory_is_charged_to_no_card,
    siblings_share_one_quota,
    a_reset_refunds_the_context,
    a_forked_child_holds_nothing,
    what_a_forked_child_keeps_of_its_dead_parent_is_charged,
    the_heap_is_charged_from_its_limit_on,
    a_library_is_charged_when_it_is_loaded_late,
    racing_threads_are_never_refused_what_fits,
    other_threads_do_not_disturb_the_charge,
    nvml_agrees_with_cuda,
];

fn is_out_of_memory<T>(outcome: &Outcome<T>) -> bool {
    matches!(outcome, Err(failure) if failure.code == OUT_OF_MEMORY)
}

/// Takes memory by one route until it is refused, gives all back, and does both again.
pub fn quota_holds(gpu: &Gpu, route: &Route, used_before: usize) -> Result<()> {
    let free_at_start = free()?;
    let mut peak = 0;
    let mut counts = Vec::new();
    for _ in 0..2 {
        let mut taken = Vec::new();
        while is_in_slice() || taken.is_empty() {
            let outcome = (route.take)(gpu);
            peak = used_on_card()?.saturating_sub(used_before).max(peak);
            promised!(peak <= QUOTA, "the card shows {} MiB held", peak / MIB);
            promised!(taken.len() * PIECE <= 2 * QUOTA, "it was never refused");
            match outcome {
                Ok(undo) => taken.push(undo),
                refused if is_out_of_memory(&refused) => break,
                Err(failure) => bail!(failure),
            }
        }
        counts.push(taken.len());
        taken.into_iter().rev().try_for_each(|undo| undo())?;
        promised!(
            free()?.abs_diff(free_at_start) <= 8 * MIB,
            "{} MiB are free afterwards, not {}",
            free()? / MIB,
            free_at_start / MIB
        );
    }
    promised!(counts[0] > 0 && counts[0] == counts[1], "the two rounds got {counts:?} pieces");
    gpu.burn(1, 10, None)?;
    gpu.synchronize()?;
    print!("at most {} of {} MiB on the card", peak / MIB, QUOTA / MIB);
    Ok(())
}

fn the_card_looks_like_the_slice(_: &Gpu) -> Result<()> {
    let free = free()?;
    let total = gpu::memory_info()?.1;
    promised!(
        total == QUOTA && cu!(bytes => cuDeviceTotalMem_v2(bytes, 0))? == QUOTA,
        "the total is {total}"
    );
    promised!(cu!(count => cuDeviceGetCount(count))? == 1, "other cards are visible");
    let least = gpuslice_daemon::least_context(&nvml_wrapper::Nvml::init()?.device_by_index(0)?.name()?);
    promised!(
        (total - free) as u64 > least.0,
        "a context takes less than the {least} at which a slice is refused"
    );
    promised!(is_out_of_memory(&gpu::allocate(free + 2 * MIB)), "more than the free memory was granted");
    gpu::allocate(free / (2 * MIB) * (2 * MIB))?;
    Ok(())
}

/// Once it has its context, vLLM demands that its `--gpu-memory-utilization` of the total be free.
fn vllm_starts_with_the_setting_that_the_manual_gives(_: &Gpu) -> Result<()> {
    let (free, total) = gpu::memory_info()?;
    promised!(free >= total - 1024 * MIB, "only {} of {} MiB are free", free / MIB, total / MIB);
    print!("its default of 0.9 needs a slice of at least {} MiB here", (total - free) * 10 / MIB);
    Ok(())
}

fn small_blocks_are_charged_by_the_page(_: &Gpu) -> Result<()> {
    let free_before = free()?;
    let used_before = used_on_card()?;
    let blocks = (0..400).map(|_| gpu::allocate(MIB / 2)).collect::<Outcome<Vec<_>>>()?;
    // Every fourth block stays, which keeps every page alive.
    for (index, &block) in blocks.iter().enumerate() {
        if index % 4 != 0 {
            cu!(cuMemFree_v2(block))?;
        }
    }
    let charged = free_before - free()?;
    let taken = used_on_card()? - used_before;
    promised!(charged.abs_diff(taken) <= 2 * MIB, "{charged} bytes are charged for {taken}");
    gpu::allocate(free()? / (2 * MIB) * (2 * MIB))?;
    gpu::allocate(MIB / 2)?;
    promised!((0..1000).any(|_| is_out_of_memory(&gpu::allocate(MIB))), "small blocks were never refused");
    Ok(())
}

fn failed_calls_cost_nothing(_: &Gpu) -> Result<()> {
    let before = free()?;
    let block = gpu::allocate(64 * MIB)?;
    ensure!(is_out_of_memory(&gpu::allocate(usize::MAX - 100)), "a bad size was granted");
    ensure!(gpu::allocate(0).is_err(), "a bad size was granted");
    ensure!(cu!(cuMemAllocManaged(&mut 0, 64 * MIB, 99)).is_err(), "a bad call passed");
    ensure!(cu!(cuMemFree_v2(block + 512)).is_err(), "a bad call passed");
    promised!(free()? == before - 64 * MIB, "failed calls changed the ledger");
    cu!(cuMemFree_v2(block))?;
    promised!(cu!(cuMemFree_v2(block)).is_err() && free()? == before, "a second free changed the ledger");
    Ok(())
}

fn stream_ordered_loops_are_never_refused(gpu: &Gpu) -> Result<()> {
    let bytes = free()? / 4 * 3;
    let pools = [cu!(pool => cuDeviceGetDefaultMemPool(pool, 0))?, routes::keeping_pool()?];
    for round in 0..60 {
        let block = cu!(made => cuMemAllocFromPoolAsync(made, bytes, pools[round / 10 % 2], gpu.stream))?;
        gpu.burn(1, 50, None)?;
        cu!(cuMemFreeAsync(block, gpu.stream))?;
    }
    gpu.synchronize()?;
    gpu::allocate(bytes)?;
    Ok(())
}

fn host_memory_is_charged_to_no_card(_: &Gpu) -> Result<()> {
    let before = free()?;
    let mut properties = routes::handle_properties();
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
    if cu!(version => cuDriverGetVersion(version))? >= 12020 {
        cu!(made => cuMemCreate(made, 64 * MIB, &properties, 0))?;
    }
    cu!(made => cuMemHostAlloc(made, 64 * MIB, 0))?;
    promised!(free()? + 4 * MIB > before, "host memory was charged");
    Ok(())
}

fn siblings_share_one_quota(gpu: &Gpu) -> Result<()> {
    let before = free()?;
    // The memory that a pool has given back must be there for the sibling.
    let block = cu!(made => cuMemAllocAsync(made, before / 4 * 3, gpu.stream))?;
    cu!(cuMemFreeAsync(block, gpu.stream))?;
    gpu.synchronize()?;
    let sibling = start_holder(256)?;
    let wanted = before - 128 * MIB;
    promised!(
        free()? < before - 256 * MIB && is_out_of_memory(&gpu::allocate(wanted)),
        "the sibling is not counted"
    );
    drop(sibling);
    gpu::allocate(wanted)?;
    Ok(())
}

fn a_reset_refunds_the_context(gpu: &Gpu) -> Result<()> {
    let before = free()?;
    gpu::allocate(before / 2)?;
    gpu.burn(20, 200, None)?;
    cu!(cuDevicePrimaryCtxReset_v2(0))?;
    let gpu = Gpu::open()?;
    promised!(free()?.abs_diff(before) <= 8 * MIB, "{} MiB are free, not {}", free()? / MIB, before / MIB);
    gpu.burn(20, 200, None)?;
    Ok(gpu.synchronize()?)
}

fn a_forked_child_holds_nothing(gpu: &Gpu) -> Result<()> {
    gpu::allocate(256 * MIB)?;
    let before = free()?;
    gpu.burn(20, 200, None)?;
    // SAFETY: the child makes one driver call and leaves without running exit handlers.
    match unsafe { fork() }? {
        // SAFETY: as above.
        ForkResult::Child => unsafe { nix::libc::_exit(gpu::allocate(MIB).is_ok().into()) },
        ForkResult::Parent { child } => {
            ensure!(waitpid(child, None)? == WaitStatus::Exited(child, 0), "the child used the GPU")
        }
    }
    gpu.synchronize()?;
    promised!(free()?.abs_diff(before) <= 8 * MIB, "the child changed the ledger");
    Ok(())
}

fn what_a_forked_child_keeps_of_its_dead_parent_is_charged(_: &Gpu) -> Result<()> {
    let free_before = free()?;
    let used_before = used_on_card()?;
    let mut parent = Process::start(Command::new(std::env::current_exe()?).args(["probe", "puppet"]))?;
    for command in ["take plain", "fork"] {
        let (went_well, _) = parent.ask::<(bool, u64)>(command, Duration::from_secs(10))?;
        ensure!(went_well, "{command:?} failed");
    }
    drop(parent);
    std::thread::sleep(Duration::from_millis(300));
    let charged = free_before.saturating_sub(free()?);
    let kept = used_on_card()?.saturating_sub(used_before);
    promised!(charged + 8 * MIB >= kept, "{} MiB are kept, and {} charged", kept / MIB, charged / MIB);
    print!("{} MiB are kept, and {} charged", kept / MIB, charged / MIB);
    // The child ends by itself.
    while free()? + 8 * MIB < free_before || used_on_card()? > used_before + 8 * MIB {
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn the_heap_is_charged_from_its_limit_on(gpu: &Gpu) -> Result<()> {
    let set = |bytes| cu!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE, bytes));
    let before = free()?;
    promised!(
        is_out_of_memory(&set(2 * QUOTA)) && free()? == before,
        "a heap larger than the quota was granted"
    );
    set(PIECE)?;
    let is_charged_once = || Outcome::Ok((before - free()?).abs_diff(PIECE) <= 32 * MIB);
    promised!(is_charged_once()?, "the limit is not charged");
    let undo_array = routes::array(gpu)?;
    promised!(before - free()? >= 2 * PIECE - 32 * MIB, "an array of the same size cancelled the charge");
    undo_array()?;
    let _loaded = routes::run_once(gpu, &routes::ptx(include_str!("../heap_user.ptx")))?;
    promised!(is_charged_once()?, "the heap costs {} MiB once it is used", (before - free()?) / MIB);
    Ok(())
}

fn a_library_is_charged_when_it_is_loaded_late(_: &Gpu) -> Result<()> {
    let load = |bytes| {
        let ptx = routes::global_table(bytes);
        let none = std::ptr::null_mut::<u8>();
        let library = cu!(made => cuLibraryLoadData(made, ptx.as_ptr().cast(), none.cast(), none.cast(), 0, none.cast(), none.cast(), 0))?;
        // Frameworks try again after running out of memory.
        let get = || cu!(found => cuLibraryGetModule(found, library));
        if let Err(failure) = get().or_else(|_| get()) {
            // The failure to load is the one that the check is about.
            let _ = cu!(cuLibraryUnload(library));
            return Err(failure);
        }
        Ok(library)
    };
    let before = free()?;
    let used_before = used_on_card()?;
    let library = load(256 * MIB)?;
    let charged = before - free()?;
    let taken = used_on_card()? - used_before;
    promised!(charged.abs_diff(taken) <= 4 * MIB, "{charged} bytes are charged for {taken}");
    promised!(taken < 256 * MIB || is_out_of_memory(&load(before)), "a library past the quota was loaded");
    cu!(cuLibraryUnload(library))?;
    promised!(free()?.abs_diff(before) <= 8 * MIB, "unloading gave nothing back");
    Ok(())
}

fn racing_threads_are_never_refused_what_fits(gpu: &Gpu) -> Result<()> {
    let quarter = free()? / 4 / (2 * MIB) * (2 * MIB);
    let race = |bytes: usize| {
        cu!(cuCtxSetCurrent(gpu.context))?;
        for _ in 0..300 {
            let block = gpu::allocate(bytes)?;
            cu!(cuMemFree_v2(block))?;
        }
        Outcome::Ok(())
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..300 {
                // This thread keeps asking for what can never fit, so its refusals are expected.
                let _ = race(QUOTA);
            }
        });
        let racers: Vec<_> = (0..4).map(|_| scope.spawn(|| race(quarter))).collect();
        Ok(racers.into_iter().try_for_each(|racer| racer.join().expect("it does not panic"))?)
    })
}

fn other_threads_do_not_disturb_the_charge(gpu: &Gpu) -> Result<()> {
    let before = free()?;
    let done = AtomicBool::new(false);
    let churn = || {
        cu!(cuCtxSetCurrent(gpu.context))?;
        while !done.load(Relaxed) {
            let block = gpu::allocate(PIECE)?;
            cu!(cuMemFree_v2(block))?;
        }
        Outcome::Ok(())
    };
    let free_after_measuring = || {
        routes::make_shim_measure(gpu)?;
        free()
    };
    let frees = std::thread::scope(|scope| {
        scope.spawn(churn);
        let frees: Outcome<Vec<_>> = (0..200).map(|_| free_after_measuring()).collect();
        done.store(true, Relaxed);
        frees
    })?;
    promised!(frees.iter().all(|&free| free <= before + 8 * MIB), "a measurement lost part of the charge");
    promised!(
        free()?.abs_diff(before) <= 8 * MIB,
        "{} MiB are free afterwards, not {}",
        free()? / MIB,
        before / MIB
    );
    Ok(())
}

fn nvml_agrees_with_cuda(_: &Gpu) -> Result<()> {
    let nvml = Nvml::init()?;
    let sibling = start_holder(100)?;
    let card = nvml.device_by_index(0)?;
    let (free, total) = gpu::memory_info()?;
    promised!(
        nvml.device_count()? == 1 && card.index()? == 0 && nvml.device_by_index(1).is_err(),
        "other cards show"
    );
    let shown = memory_of(&card).map(|memory| [memory.total, memory.used])?;
    promised!(
        shown == [total, total - free].map(|bytes| bytes as u64),
        "the total and the use are {shown:?}"
    );
    let pids: Vec<u32> = running_processes(&card)?.iter().map(|(pid, _)| *pid as u32).collect();
    promised!(pids == [std::process::id(), sibling.child.id()], "the processes are {pids:?}");
    let query = ["--query-gpu=memory.total,memory.free", "--format=csv,noheader,nounits"];
    let Ok(output) = Command::new("nvidia-smi").args(query).output() else {
        print!("there is no nvidia-smi to ask");
        return Ok(());
    };
    let shown = String::from_utf8_lossy(&output.stdout);
    let numbers: Vec<usize> = shown.trim().split(", ").filter_map(|number| number.parse().ok()).collect();
    promised!(
        matches!(numbers[..], [all, left] if all == total / MIB && left.abs_diff(free / MIB) <= 1),
        "nvidia-smi shows {shown}"
    );
    Ok(())
}
