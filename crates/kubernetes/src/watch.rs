//! Follows objects in the API server, through broken watches and restarts.

use crate::{Pools, names};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use std::{fmt::Debug, pin::pin};

pub use kube::runtime::watcher::Event;

pub const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// Never returns. After a gap that cannot be made up, everything is listed afresh.
pub async fn follow<K>(api: Api<K>, fields: &str, mut take: impl FnMut(Event<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = pin!(watcher(api, watcher::Config::default().fields(fields)).default_backoff());
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => take(event),
            Err(cause) => tracing::warn!("cannot watch {}: {cause}", K::plural(&())),
        }
    }
}

/// Gives each good setting. A bad one is logged and passed over.
pub async fn follow_pools(client: Client, mut take: impl FnMut(Pools)) {
    follow(
        Api::<ConfigMap>::default_namespaced(client),
        &format!("metadata.name={}", names::POOLS),
        |event| {
            if let Event::Apply(map) | Event::InitApply(map) = event {
                match Pools::read(&map.data.unwrap_or_default()) {
                    Ok(pools) => take(pools),
                    Err(cause) => tracing::error!("the pools stay as they were: {cause}"),
                }
            }
        },
    )
    .await
}
