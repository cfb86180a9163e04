//! Which driver the daemon works with. To the node, the simulator is one in a folder of its own.

use procfs::Current;
use std::path::PathBuf;
use std::sync::Arc;

pub const NVML_FILE: &str = "libnvidia-ml.so.1";
pub const CUDA_FILE: &str = "libcuda.so.1";

/// In bytes.
pub type FreeHostMemory = Arc<dyn Fn() -> Option<u64> + Send + Sync>;

#[derive(Clone)]
pub struct DriverSite {
    /// Only the file's name, where the loader finds it.
    pub nvml: PathBuf,
    /// For a driver that is not the machine's: the folder that programs must be given.
    pub own_folder: Option<PathBuf>,
    /// What suspended processes can be copied to.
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

    /// One of the driver's programs. The machine's are found by `PATH`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.own_folder.clone().unwrap_or_default().join(name)
    }

    pub fn cuda(&self) -> PathBuf {
        self.nvml.with_file_name(CUDA_FILE)
    }
}
