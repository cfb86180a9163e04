//! Keeps a quota in blocks beside each quota on `gpuslice.io/memory`. All replicas do so, and write the same.

use gpuslice_kubernetes::watch::{self, Update};
use gpuslice_kubernetes::{Allowance, companion_of, names::COMPANION, names::SCHEDULER};
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::{ObjectRef, Store, store::Writer};
use kube::{Api, Client, ResourceExt};
use std::{collections::HashMap, time::Duration};
use tokio::sync::Notify;

const RETRY: Duration = Duration::from_secs(5);
/// The least time between two rounds. Each new pod changes its quotas' status, which calls for a round.
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

fn is_companion(quota: &ResourceQuota) -> bool {
    quota.labels().contains_key(COMPANION)
}

/// The API server stores 1000 as `1k`, so the amounts are compared as numbers.
fn is_same(stored: &ResourceQuota, wanted: &ResourceQuota) -> bool {
    let meaning = |quota: &ResourceQuota| {
        let selector = quota.spec.as_ref().and_then(|spec| spec.scope_selector.clone());
        (Allowance::of(quota).and_then(|allowance| allowance.most_memory()), selector)
    };
    meaning(stored) == meaning(wanted)
}

/// Makes, updates and deletes the companions. Returns whether every write succeeded.
async fn reconcile(client: &Client, quotas: &Store<ResourceQuota>) -> bool {
    let api_of = |quota: &ResourceQuota| {
        Api::<ResourceQuota>::namespaced(client.clone(), &quota.namespace().unwrap_or_default())
    };
    let all = quotas.state();
    let companions = all.iter().filter_map(|quota| companion_of(quota));
    let wanted =
        HashMap::<_, _>::from_iter(companions.map(|companion| (ObjectRef::from_obj(&companion), companion)));
    let mut failures = Vec::new();
    for stored in all.iter().filter(|quota| is_companion(quota)) {
        let owners =
            wanted.get(&ObjectRef::from_obj(&**stored)).map(|companion| companion.owner_references());
        if owners == Some(stored.owner_references()) {
            continue;
        }
        if let Err(cause) = api_of(stored).delete(&stored.name_any(), &Default::default()).await {
            failures.push(cause);
        }
    }
    for (key, companion) in &wanted {
        match quotas.get(key) {
            Some(stored) if !is_companion(&stored) => {
                tracing::warn!("{key} is not ours; rename it, since a quota on memory needs the name")
            }
            Some(stored) if is_same(&stored, companion) => {}
            _ => {
                let options = PatchParams::apply(SCHEDULER).force();
                if let Err(cause) =
                    api_of(companion).patch(&key.name, &options, &Patch::Apply(companion)).await
                {
                    failures.push(cause);
                }
            }
        }
    }
    for cause in &failures {
        tracing::warn!("cannot keep a quota in blocks: {cause}");
    }
    failures.is_empty()
}

/// Never returns.
pub async fn serve(client: Client) {
    let mut writer = Writer::default();
    let changed = Notify::new();
    let quotas = writer.as_reader();
    let keep = |quota: &ResourceQuota| Some(ResourceQuota { status: None, ..quota.clone() });
    let note = |_: Update<ResourceQuota>| changed.notify_one();
    let follow = watch::reflect(Api::all(client.clone()), "", Duration::ZERO, &mut writer, keep, note);
    let keep_up = async {
        // Before the list is whole, a companion would seem to have no quota.
        while quotas.wait_until_ready().await.is_ok() {
            if reconcile(&client, &quotas).await {
                tokio::time::sleep(SHORTEST_PERIOD).await;
                changed.notified().await;
            } else {
                tokio::time::sleep(RETRY).await;
            }
        }
    };
    tokio::join!(follow, keep_up);
}
