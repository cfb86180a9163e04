//! The driver's calls after which a process cannot be moved to the host and back.

use gpuslice_abi::Obstacle;

/// The beginning of each such call's name, and the obstacle that the call makes.
const CALLS: [(&str, Obstacle); 17] = [
    ("cuMemAllocManaged", Obstacle::ManagedMemory),
    ("cuLibraryGetManaged", Obstacle::ManagedMemory),
    ("cuIpcGet", Obstacle::Ipc),
    ("cuIpcOpen", Obstacle::Ipc),
    ("cuMemExport", Obstacle::SharedHandles),
    ("cuMemImport", Obstacle::SharedHandles),
    ("cuMemPoolExport", Obstacle::SharedHandles),
    ("cuMemPoolImport", Obstacle::SharedHandles),
    ("cuMulticastCreate", Obstacle::Multicast),
    ("cuMulticastAdd", Obstacle::Multicast),
    ("cuMulticastBind", Obstacle::Multicast),
    ("cuImportExternal", Obstacle::Interop),
    ("cuGraphics", Obstacle::Interop),
    ("cuGLRegister", Obstacle::Interop),
    ("cuEGL", Obstacle::Interop),
    ("cuMemGetHandleForAddressRange", Obstacle::Interop),
    ("cuCheckpointProcessLock", Obstacle::OwnCheckpoints),
];

const fn starts_with(mut name: &[u8], mut start: &[u8]) -> bool {
    while let ([letter, name_rest @ ..], [wanted, start_rest @ ..]) = (name, start) {
        if *letter != *wanted {
            return false;
        }
        name = name_rest;
        start = start_rest;
    }
    start.is_empty()
}

pub const fn obstacle_of(call: &[u8]) -> Obstacle {
    let mut rest: &[(&str, Obstacle)] = &CALLS;
    while let [(start, obstacle), later @ ..] = rest {
        if starts_with(call, start.as_bytes()) {
            return *obstacle;
        }
        rest = later;
    }
    Obstacle::None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_call_counts_and_a_mere_query_does_not() {
        let calls = ["cuIpcOpenMemHandle_v2", "cuMulticastGetGranularity", "cuMemAlloc_v2", "cuIpc"];
        assert_eq!(
            calls.map(|call| obstacle_of(call.as_bytes())),
            [Obstacle::Ipc, Obstacle::None, Obstacle::None, Obstacle::None]
        );
    }
}
