//! News for an operator or a pod's owner. Each notice goes to the log, and to the orchestrator.

use crate::tenants::record::Record;
use gpuslice_admin::api::Container;
use tokio::sync::broadcast;

const LONGEST_QUEUE: usize = 256;

#[derive(Debug, Clone)]
pub struct Notice {
    /// None for a notice about the node.
    pub container: Option<Container>,
    pub reason: &'static str,
    pub message: String,
    pub is_warning: bool,
}

#[derive(Clone)]
pub struct Notices(broadcast::Sender<Notice>);

impl Default for Notices {
    fn default() -> Self {
        Self(broadcast::Sender::new(LONGEST_QUEUE))
    }
}

impl Notices {
    pub fn subscribe(&self) -> broadcast::Receiver<Notice> {
        self.0.subscribe()
    }

    /// Warns of a tenant. `message` is the rest of a sentence that begins with the tenant's name.
    pub fn of_tenant(&self, tenant: &Record, reason: &'static str, message: String) {
        tracing::warn!(tenant = %tenant.name, reason, "{message}");
        if let Some(container) = tenant.kind.container() {
            self.of_container(container, reason, &message);
        }
    }

    /// Like `of_tenant`, for news that is not a warning.
    pub fn routine(&self, tenant: &Record, reason: &'static str, message: &str) {
        tracing::info!(tenant = %tenant.name, reason, "{message}");
        if let Some(container) = tenant.kind.container() {
            let message = format!("container {} {message}", container.name);
            self.send(Notice { container: Some(container.clone()), reason, message, is_warning: false });
        }
    }

    pub fn of_container(&self, container: &Container, reason: &'static str, message: &str) {
        let message = format!("container {} {message}", container.name);
        self.send(Notice { container: Some(container.clone()), reason, message, is_warning: true });
    }

    pub fn of_node(&self, reason: &'static str, message: String, is_warning: bool) {
        match is_warning {
            true => tracing::warn!(reason, "{message}"),
            false => tracing::info!(reason, "{message}"),
        }
        self.send(Notice { container: None, reason, message, is_warning });
    }

    fn send(&self, notice: Notice) {
        // Sending fails only where nobody listens, as outside Kubernetes.
        let _ = self.0.send(notice);
    }
}
