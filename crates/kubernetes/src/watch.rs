//! Follows objects in the API server, through broken watches and restarts.

use crate::{names, pools::Pools};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::reflector::{Lookup, ObjectRef, store::Writer};
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use std::{borrow::Cow, fmt::Debug, pin::pin, time::Duration};

pub const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// The least that a reflector must store of an object to tell later that it has gone.
#[derive(Debug, Clone, Default)]
pub struct Identity {
    pub namespace: Option<Box<str>>,
    pub name: Box<str>,
    pub uid: Box<str>,
}

impl Identity {
    pub fn of(object: &impl Lookup) -> Self {
        let name = object.name().unwrap_or_default();
        let uid = object.uid().unwrap_or_default();
        Self { namespace: object.namespace().map(Box::from), name: name.into(), uid: uid.into() }
    }

    pub fn key<S: Lookup<DynamicType = ()>>(&self) -> ObjectRef<S> {
        let mut key = ObjectRef::new(&self.name);
        key.namespace = self.namespace.as_deref().map(String::from);
        key
    }
}

#[rustfmt::skip]
impl Lookup for Identity {
    type DynamicType = ();

    fn kind(_: &()) -> Cow<'_, str> { "Identity".into() }
    fn group(_: &()) -> Cow<'_, str> { "".into() }
    fn version(_: &()) -> Cow<'_, str> { "".into() }
    fn plural(_: &()) -> Cow<'_, str> { "identities".into() }
    fn name(&self) -> Option<Cow<'_, str>> { Some((&*self.name).into()) }
    fn namespace(&self) -> Option<Cow<'_, str>> { self.namespace.as_deref().map(Cow::from) }
    fn resource_version(&self) -> Option<Cow<'_, str>> { None }
    fn uid(&self) -> Option<Cow<'_, str>> { Some((&*self.uid).into()) }
}

pub enum Update<'a, K> {
    Applied(&'a K),
    /// This also comes for a stored object that was deleted, or replaced by a namesake, while no watch ran.
    Deleted(Identity),
    /// Every object that exists has now been passed on.
    Listed,
}

fn random_part(span: Duration) -> Duration {
    span.mul_f64(fastrand::f64())
}

/// Passes each change to `take`, and never returns. `keep` gives the part of an object that the reflector's
/// store is to hold, if any. Each list but the first comes at a random time within `spread`, or all nodes
/// would ask a restarted API server at once.
pub async fn reflect<K, S>(
    api: Api<K>,
    fields: &str,
    spread: Duration,
    writer: &mut Writer<S>,
    keep: impl Fn(&K) -> Option<S>,
    mut take: impl FnMut(Update<K>),
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    S: Lookup<DynamicType = ()> + Clone + 'static,
{
    let store = writer.as_reader();
    let mut events = pin!(watcher(api, watcher::Config::default().fields(fields)).default_backoff());
    let mut has_listed = false;
    while let Some(event) = events.next().await {
        match &event {
            Ok(Event::Init) => {
                if has_listed {
                    tokio::time::sleep(random_part(spread)).await;
                }
                writer.apply_watcher_event(&Event::Init);
            }
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                if let Some(old) = store.get(&Identity::of(object).key())
                    && old.uid() != Lookup::uid(object)
                {
                    writer.apply_watcher_event(&Event::Delete(S::clone(&old)));
                    take(Update::Deleted(Identity::of(&*old)));
                }
                if let Some(kept) = keep(object) {
                    if matches!(event, Ok(Event::InitApply(_))) {
                        writer.apply_watcher_event(&Event::InitApply(kept.clone()));
                    }
                    // The object is stored at once, even in a list. The list may break off, and the next one
                    // must know which objects were passed on.
                    writer.apply_watcher_event(&Event::Apply(kept));
                }
                take(Update::Applied(object));
            }
            Ok(Event::InitDone) => {
                let before = store.state();
                writer.apply_watcher_event(&Event::InitDone);
                for old in before.iter().map(|old| Identity::of(&**old)) {
                    if store.get(&old.key()).is_none() {
                        take(Update::Deleted(old));
                    }
                }
                has_listed = true;
                take(Update::Listed);
            }
            Ok(Event::Delete(object)) => {
                if let Some(old) = store.get(&Identity::of(object).key()) {
                    writer.apply_watcher_event(&Event::Delete(S::clone(&old)));
                }
                take(Update::Deleted(Identity::of(object)));
            }
            Err(cause) => tracing::warn!("cannot watch {}: {cause}", <K as Resource>::plural(&())),
        }
    }
}

/// Like `reflect`, for a caller that keeps what it needs by itself.
pub async fn follow<K>(api: Api<K>, fields: &str, take: impl FnMut(Update<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    reflect(api, fields, Duration::ZERO, &mut Writer::default(), |object| Some(Identity::of(object)), take)
        .await
}

/// Passes each valid version of the pools to `take`. An invalid one is logged and passed over.
pub async fn follow_pools(client: Client, mut take: impl FnMut(Pools)) {
    let read = |update: Update<ConfigMap>| {
        if let Update::Applied(map) = update {
            match Pools::read(&map.data.clone().unwrap_or_default()) {
                Ok(pools) => take(pools),
                Err(cause) => tracing::error!("the pools stay as they were: {cause}"),
            }
        }
    };
    follow(Api::default_namespaced(client), &format!("metadata.name={}", names::POOLS), read).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_mock_api::{MockApi, eventually};
    use std::{cell::Cell, collections::BTreeSet};

    #[test]
    fn delays_cover_the_whole_spread() {
        let seconds = (0..1000).map(|_| random_part(Duration::from_secs(5)).as_secs());
        assert_eq!(BTreeSet::from_iter(seconds), [0, 1, 2, 3, 4].into());
    }

    #[tokio::test]
    async fn only_the_first_list_comes_at_once() {
        let api = MockApi::default();
        let prompt_lists = Cell::new(0);
        let spread_lists = Cell::new(0);
        let count_lists = async |spread: Duration, lists: &Cell<u32>| {
            let count = |update: Update<ConfigMap>| {
                lists.set(lists.get() + u32::from(matches!(update, Update::Listed)))
            };
            reflect(Api::all(api.client()), "", spread, &mut Writer::<Identity>::default(), |_| None, count)
                .await
        };
        let test = async {
            eventually("both have listed", async || prompt_lists.get() == 1 && spread_lists.get() == 1).await;
            // By the prompt one's third list, the other has had more than enough time for its second.
            for lists in [2, 3] {
                api.expire_watches("configmaps");
                eventually("one has listed again", async || prompt_lists.get() == lists).await;
            }
        };
        let ages = Duration::from_secs(1 << 32);
        tokio::select! {
            () = count_lists(Duration::ZERO, &prompt_lists) => unreachable!(),
            () = count_lists(ages, &spread_lists) => unreachable!(),
            () = test => assert_eq!(spread_lists.get(), 1),
        }
    }
}
