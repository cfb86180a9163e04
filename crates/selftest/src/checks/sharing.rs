//! Memory that two processes of a tenant share is charged once.

use super::slice::{checks, free, promised, used_on_card};
use crate::routes::{self, PIECE, handle_properties};
use anyhow::{Result, ensure};
use gpuslice_bench::cu;
use gpuslice_bench::gpu::{self, Gpu, MIB, sys::*};
use gpuslice_bench::process::Process;
use gpuslice_bench::workers::report;
use std::io::{Write, stdin};
use std::process::Command;

checks![
    an_ipc_block_is_charged_once,
    an_exported_handle_is_charged_once_and_until_its_last_mapping,
    memory_that_only_a_descriptor_keeps_is_charged,
    an_importer_that_outlasts_its_exporter_is_charged_once
];

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Runs in the other process. Each line of stdin says what to open: a descriptor's number, the bytes of an
/// IPC handle, or nothing.
pub fn import() -> Result<()> {
    let gpu = Gpu::open()?;
    report(&true)?;
    for line in stdin().lines() {
        match serde_json::from_str::<Vec<i32>>(&line?)?[..] {
            [] => {}
            [descriptor] => {
                let handle =
                    cu!(made => cuMemImportFromShareableHandle(made, descriptor as usize as _, DESCRIPTOR))?;
                let range = cu!(made => cuMemAddressReserve(made, PIECE, 0, 0, 0))?;
                cu!(cuMemMap(range, PIECE, 0, handle, 0))?;
                cu!(cuMemRelease(handle))?;
                nix::unistd::close(descriptor)?;
            }
            ref bytes => {
                let handle = CUipcMemHandle { reserved: std::array::from_fn(|index| bytes[index] as _) };
                cu!(made => cuIpcOpenMemHandle_v2(made, handle, 1))?;
            }
        }
        routes::make_shim_measure(&gpu)?;
        report(&true)?;
    }
    Ok(())
}

/// Starts the other process and has it open the memory. Returns it, with the memory that is free then.
fn share(what: &[i32]) -> Result<(Process, usize)> {
    let mut importer = Process::start(Command::new(std::env::current_exe()?).args(["probe", "import"]))?;
    importer.first_line::<bool>()?;
    let before = free()?;
    writeln!(importer.child.stdin.as_ref().expect("it is piped"), "{what:?}")?;
    importer.first_line::<bool>()?;
    promised!(before.abs_diff(free()?) <= 4 * MIB, "opening it cost {} MiB", before.abs_diff(free()?) / MIB);
    Ok((importer, before))
}

fn an_ipc_block_is_charged_once(_: &Gpu) -> Result<()> {
    let block = gpu::allocate(PIECE)?;
    let handle = cu!(made => cuIpcGetMemHandle(made, block))?;
    share(&handle.reserved.map(i32::from)).map(drop)
}

/// A new piece of memory, and a descriptor of it that children inherit.
fn export() -> Result<(CUmemGenericAllocationHandle, i32)> {
    let properties = CUmemAllocationProp { requestedHandleTypes: DESCRIPTOR, ..handle_properties() };
    let handle = cu!(made => cuMemCreate(made, PIECE, &properties, 0))?;
    let descriptor: i32 =
        cu!(made => cuMemExportToShareableHandle(<*mut i32>::cast(made), handle, DESCRIPTOR, 0))?;
    // SAFETY: the call only lets the descriptor pass to the child.
    unsafe { nix::libc::fcntl(descriptor, nix::libc::F_SETFD, 0) };
    Ok((handle, descriptor))
}

fn memory_that_only_a_descriptor_keeps_is_charged(gpu: &Gpu) -> Result<()> {
    let at_start = free()?;
    let (handle, descriptor) = export()?;
    let keeper = Process::start(&mut Command::new("cat"))?;
    let on_card = used_on_card()?;
    nix::unistd::close(descriptor)?;
    cu!(cuMemRelease(handle))?;
    routes::make_shim_measure(gpu)?;
    ensure!(used_on_card()? + PIECE / 2 > on_card, "the descriptor does not keep the memory");
    promised!(
        (at_start - free()?).abs_diff(PIECE) <= 4 * MIB,
        "{} MiB are charged",
        (at_start - free()?) / MIB
    );
    drop(keeper);
    promised!(at_start.abs_diff(free()?) <= 4 * MIB, "it is still charged once the descriptor is closed");
    Ok(())
}

/// Once the exporter has let go, NVML shows the memory as the importer's own.
fn an_importer_that_outlasts_its_exporter_is_charged_once(_: &Gpu) -> Result<()> {
    let (handle, descriptor) = export()?;
    let (mut importer, shared) = share(&[descriptor])?;
    nix::unistd::close(descriptor)?;
    cu!(cuMemRelease(handle))?;
    writeln!(importer.child.stdin.as_ref().expect("it is piped"), "[]")?;
    importer.first_line::<bool>()?;
    promised!(
        shared.abs_diff(free()?) <= 4 * MIB,
        "the charge changed by {} MiB",
        shared.abs_diff(free()?) / MIB
    );
    Ok(())
}

fn an_exported_handle_is_charged_once_and_until_its_last_mapping(_: &Gpu) -> Result<()> {
    let at_start = free()?;
    let (handle, descriptor) = export()?;
    let (importer, shared) = share(&[descriptor])?;
    let on_card = used_on_card()?;
    nix::unistd::close(descriptor)?;
    cu!(cuMemRelease(handle))?;
    ensure!(used_on_card()? + PIECE / 2 > on_card, "the importer does not keep the memory");
    promised!(shared.abs_diff(free()?) <= 4 * MIB, "it is no longer charged, though it is mapped");
    drop(importer);
    gpu::allocate(at_start - 8 * MIB)?;
    Ok(())
}
