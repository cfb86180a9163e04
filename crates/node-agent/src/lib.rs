//! `gpuslice node`: the daemon, with the device plugin as its door to Kubernetes.

mod agent;
mod bookings;
mod checkpoint;
mod checks;
mod claims;
mod containers;
mod dra;
mod handover;
mod kubelet;
mod life;
mod nested;
mod offers;
mod plugin;
mod publish;
mod quotas;
mod resizing;
mod sockets;
mod stored;
mod volcano;
mod web;
mod world;

pub use life::{Options, run};
pub use nested::run_nested;

#[allow(dead_code, reason = "each service is generated with both its ends")]
mod api {
    tonic::include_proto!("v1beta1");
    tonic::include_proto!("v1");

    pub mod dra {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
        tonic::include_proto!("pluginregistration");
    }
}
