//! NVML's calls that would show other tenants or the whole card.

use super::{declare::hooks, view};
use crate::driver::cuda::{Const, Ptr};
use crate::driver::nvml::*;
use core::ffi::{c_char, c_int, c_uint, c_ulonglong};

hooks! {
    NVML, FUNCTION_NOT_FOUND, call, on;

    fn nvmlInit | nvmlInit_v2 | nvmlShutdown() => view::start_or_end(call);
    fn nvmlInitWithFlags(flags: c_uint) => view::start_or_end(call);
    fn nvmlSystemGetDriverVersion(text: Ptr<c_char>, room: c_uint) => view::driver_version(text, room, call);

    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2(count: Ptr<c_uint>) => view::count(count, call);
    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index: c_uint, found: Ptr<nvmlDevice_t>)
        => view::by_index(index, found, call);
    fn nvmlDeviceGetHandleByUUID | nvmlDeviceGetHandleBySerial | nvmlDeviceGetHandleByPciBusId
        | nvmlDeviceGetHandleByPciBusId_v2(name: Const<c_char>, found: Ptr<nvmlDevice_t>) => view::by_name(found, call);
    fn nvmlDeviceGetHandleByUUIDV(uuid: Const<nvmlUUID_t>, found: Ptr<nvmlDevice_t>) => view::by_name(found, call);
    fn nvmlDeviceGetIndex(device: nvmlDevice_t, index: Ptr<c_uint>) => view::index(device, index, call);

    fn nvmlDeviceGetMemoryInfo(device: nvmlDevice_t, info: Ptr<nvmlMemory_t>) => view::memory(device, info, call);
    fn nvmlDeviceGetMemoryInfo_v2(device: nvmlDevice_t, info: Ptr<nvmlMemory_v2_t>)
        => view::memory_v2(device, info, call);
    fn nvmlDeviceGetUtilizationRates(device: nvmlDevice_t, rates: Ptr<nvmlUtilization_t>)
        => view::utilization(device, rates, call);
    fn nvmlDeviceGetProcessUtilization(device: nvmlDevice_t, list: Ptr<nvmlProcessUtilizationSample_t>,
        count: Ptr<c_uint>, since: c_ulonglong) => view::samples(device, list, count, since);

    fn nvmlDeviceGetComputeRunningProcesses(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_v1_t>)
        => view::processes(device, count, list);
    fn nvmlDeviceGetComputeRunningProcesses_v2(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_t>)
        => view::processes(device, count, list);
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_t>)
        => view::processes_v3(device, count, list);
    fn nvmlDeviceGetGraphicsRunningProcesses | nvmlDeviceGetMPSComputeRunningProcesses(device: nvmlDevice_t,
        count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_v1_t>) => view::no_processes(device, count, list);
    fn nvmlDeviceGetGraphicsRunningProcesses_v2 | nvmlDeviceGetGraphicsRunningProcesses_v3
        | nvmlDeviceGetMPSComputeRunningProcesses_v2 | nvmlDeviceGetMPSComputeRunningProcesses_v3
        (device: nvmlDevice_t, count: Ptr<c_uint>, list: Ptr<nvmlProcessInfo_t>)
        => view::no_processes(device, count, list);

    // Tools fall back on the calls above.
    fn nvmlDeviceGetRunningProcessDetailList(device: nvmlDevice_t, list: Ptr<nvmlProcessDetailList_t>)
        => Err(NOT_SUPPORTED);
    fn nvmlDeviceGetProcessesUtilizationInfo(device: nvmlDevice_t, list: Ptr<nvmlProcessesUtilizationInfo_t>)
        => Err(NOT_SUPPORTED);
}
