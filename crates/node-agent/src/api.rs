//! The protocols of the kubelet and the container runtime.
#![allow(dead_code, reason = "each service is generated with both its ends")]

tonic::include_proto!("v1beta1");
tonic::include_proto!("v1");

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    tonic::include_proto!("pluginregistration");
}

pub mod cri {
    tonic::include_proto!("runtime.v1");
}
