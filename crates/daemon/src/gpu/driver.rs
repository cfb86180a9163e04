//! Says where the daemon's driver is. To the node, the simulator is just a driver in a folder of its own.

use procfs::Current;
use std::path::PathBuf;
use std::sync::Arc;

pub const NVML_FILE: &str = "libnvidia-ml.so.1";
pub const CUDA_FILE: &str = "libcuda.so.1";

/// Returns the host's free memory, in bytes.
pub type FreeHostMemory = Arc<dyn Fn() -> Option<u64> + Send + Sync>;

#[derive(Clone)]
pub struct DriverSite {
    /// The path of NVML, or only the file's name where the loader finds it.
    pub nvml: PathBuf,
    /// The folder that programs must be given, if the driver is not the machine's.
    pub own_folder: Option<PathBuf>,
    /// Tells how much room the host has for the memory of suspended processes.
    pub free_host_memory: FreeHostMemory,
}

impl DriverSite {
    pub fn of_machine(nvml: Option<PathBuf>) -> Self {
        Self {
            nvml: nvml.unwrap_or(NVML_FILE.into()),
            own_folder: None,
            free_host_memory: Arc::new(|| procfs::Meminfo::current().ok()?.mem_available),
        }
    }

    /// The driver's list of the device nodes for MIG instances.
    pub fn mig_minors(&self) -> PathBuf {
        self.own_folder.as_deref().unwrap_or("/proc/driver/nvidia-caps".as_ref()).join("mig-minors")
    }

    /// The path of one of the driver's programs. The machine's driver has them on `PATH`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.own_folder.clone().unwrap_or_default().join(name)
    }

    pub fn cuda(&self) -> PathBuf {
        self.nvml.with_file_name(CUDA_FILE)
    }
}
