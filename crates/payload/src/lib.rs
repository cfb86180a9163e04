//! The libraries and the program that the binary carries inside it, so that it is the whole product.

pub static SHIM: &[u8] = include_bytes!(concat!(env!("PAYLOAD"), "/libgpuslice_shim.so"));
pub static SIMULATED_CUDA: &[u8] = include_bytes!(concat!(env!("PAYLOAD"), "/libgpuslice_sim_cuda.so"));
pub static SIMULATED_NVML: &[u8] = include_bytes!(concat!(env!("PAYLOAD"), "/libgpuslice_sim_nvml.so"));
pub static SIMULATED_MPS: &[u8] = include_bytes!(concat!(env!("PAYLOAD"), "/gpuslice-sim-mps"));
