//! Keeps the node's allocation table, and its offers to the kubelet, in step with its pods.

pub mod growth;
pub mod offers;
pub mod planner;
pub mod pods;
pub mod reconciler;
pub mod resizing;
pub mod view;
