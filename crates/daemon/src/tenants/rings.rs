//! The tenants that have rung for a larger quota. Each counts once, however often it rings.

use parking_lot::Mutex;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub struct Rings {
    /// The tenants' folders, in the order in which they first rang.
    tenants: Arc<Mutex<VecDeque<PathBuf>>>,
    news: Arc<Notify>,
}

impl Rings {
    pub fn add(&self, tenant: &Path) {
        let mut tenants = self.tenants.lock();
        if tenants.iter().all(|known| known != tenant) {
            tenants.push_back(tenant.into());
        }
        self.news.notify_one();
    }

    pub async fn next(&self) -> PathBuf {
        loop {
            if let Some(tenant) = self.tenants.lock().pop_front() {
                return tenant;
            }
            self.news.notified().await;
        }
    }
}
