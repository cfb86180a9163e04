//! The names of files, folders and variables by which the daemon and the shim find each other.

/// The environment variable that names the tenant's folder.
pub const FOLDER_VARIABLE: &core::ffi::CStr = c"GPUSLICE_TENANT";
/// Names a folder whose tenant the process leaves on purpose, so that the shim lets it go.
pub const LEFT_VARIABLE: &str = "GPUSLICE_LEFT";
/// A container has one variable that starts so for each of our CDI devices that it was given.
pub const DEVICE_VARIABLE_PREFIX: &str = "GPUSLICE_DEVICE_";
/// How the name of the shim's file starts.
pub const SHIM_PREFIX: &str = "libgpuslice-";
/// Two folders in the state folder that each hold the shim. `run` preloads both, so the loss of one lifts no limit.
pub const SHIM_FOLDERS: [&str; 2] = ["lib", "spare"];
/// The tenant's folder inside a container. It takes precedence over `FOLDER_VARIABLE`, which a process can change.
pub const CONTAINER_FOLDER: &str = "/run/gpuslice/tenant";
pub const LIMITS_FILE: &str = "limits";
pub const USAGE_FILE: &str = "usage";
/// A FIFO. A byte in it wakes the arbiter; a lost byte only delays it until its next look.
pub const BELL_FILE: &str = "bell";
/// The byte that is for the mover, which makes room on the card.
pub const MOVER_RING: u8 = b'm';
/// The byte by which a process asks for a larger quota. `Usage::wish` says how much.
pub const GROWTH_RING: u8 = b'g';
/// The daemon's advice. One line has the most MiB that the tenant could ask for, if known. The next says how to ask.
/// The shim puts an amount in the place of `SIZE_MARK`.
pub const ADVICE_FILE: &str = "advice";
pub const SIZE_MARK: &str = "{size}";
/// One line from the daemon, on why it last refused to let a slice grow.
pub const NO_GROWTH_FILE: &str = "no-growth";
/// One line from the daemon, while programs outside gpuslice hold memory that the tenant has booked.
pub const OUTSIDERS_FILE: &str = "outsiders";
/// One line from the daemon, while a card of the tenant is out of service.
pub const FAULT_FILE: &str = "fault";
/// Under the `parallel` policy, this file names the folder by which the tenant's processes find MPS.
pub const MPS_FILE: &str = "mps";
/// The variable that names such a folder to the driver, and NVIDIA's default for it.
pub const MPS_VARIABLE: &core::ffi::CStr = c"CUDA_MPS_PIPE_DIRECTORY";
pub const USUAL_MPS_FOLDER: &str = "/tmp/nvidia-mps";
/// This file marks a tenant that an operator runs without the shim.
pub const WITHOUT_SHIM_FILE: &str = "without-shim";

/// The shim's path while `gpuslice auto` is on. Under this name it asks the daemon for a slice by itself.
pub const AUTO_SHIM: &core::ffi::CStr = c"/usr/lib/gpuslice/libgpuslice-auto.so";
/// The same file, under each `$PLATFORM` that the loader of x86-64 may have.
pub const AUTO_SHIM_ALIASES: [&core::ffi::CStr; 3] = [
    c"/usr/lib/gpuslice/x86_64/libgpuslice-auto.so",
    c"/usr/lib/gpuslice/haswell/libgpuslice-auto.so",
    c"/usr/lib/gpuslice/xeon_phi/libgpuslice-auto.so",
];
pub const SYSTEM_HOME: &str = "/var/lib/gpuslice";
/// A socket in the state folder. The shim sends a line with a verb, and then its `CUDA_VISIBLE_DEVICES` if that is set.
///
/// - `look` books nothing. The answer's lines are `cards`, the cards to show, the MiB of a slice, and how many cards the
///   machine has. With no cards to show, the slice must be taken first.
/// - `take` may be followed by the cards that were shown. The answer is `slice`, the folder and the cards to show; or
///   `wait`, a FIFO and the reason.
/// - `leave` gives up a place in the queue.
///
/// The first two may also get `aside`, or `refused` and the reason.
pub const AUTO_SOCKET: &str = "auto.sock";
