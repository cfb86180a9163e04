//! The node's checks of a namespace's quotas, for what the API server cannot count.

use crate::reconcile::pods::demand_of;
use anyhow::{Context, Result, anyhow, ensure};
use gpuslice_allocation::{Card, Placed};
use gpuslice_kubernetes::{Allowance, Charge, Kind, Size, names::BLOCKS, watch::LIVE_PODS};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use std::{fmt::Debug, time::Duration};

/// The kubelet gives a container's start half a minute, for this and all else.
const PATIENCE: Duration = Duration::from_secs(3);

fn kind_of(pod: &Pod) -> Kind {
    Kind::of(pod.spec.as_ref())
}

pub fn is_pending(pod: &Pod) -> bool {
    pod.status.as_ref().is_none_or(|status| status.phase.as_deref() == Some("Pending"))
}

pub struct Quotas(pub Client);

impl Quotas {
    async fn beside<K>(&self, pod: &Pod, fields: &str) -> Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug,
    {
        let api = Api::<K>::namespaced(self.0.clone(), &pod.namespace().unwrap_or_default());
        let listed = tokio::time::timeout(PATIENCE, api.list(&ListParams::default().fields(fields))).await;
        Ok(listed.with_context(|| format!("cannot read the namespace's {}", K::plural(&())))??.items)
    }

    /// Those that the pod was admitted under. None while the API server is out of reach.
    async fn earlier_allowances(&self, pod: &Pod) -> Vec<Allowance> {
        let quotas = self.beside::<ResourceQuota>(pod, "").await.unwrap_or_default();
        let earlier = quotas.iter().filter(|quota| quota.creation_timestamp() <= pod.creation_timestamp());
        earlier.filter_map(Allowance::of).filter(|allowance| allowance.covers(&kind_of(pod))).collect()
    }

    /// The webhook has checked this too, unless it was down.
    pub async fn check_growth(&self, pod: &Pod) -> Result<()> {
        let allowances: Vec<Allowance> =
            self.beside::<ResourceQuota>(pod, "").await?.iter().filter_map(Allowance::of).collect();
        if allowances.is_empty() {
            return Ok(());
        }
        let pods = self.beside::<Pod>(pod, LIVE_PODS).await?;
        let others: Vec<_> = pods
            .iter()
            .filter(|other| other.uid() != pod.uid())
            .map(|other| (kind_of(other), Charge::growth_of(other)))
            .collect();
        let asked = (&kind_of(pod), Charge::growth_of(pod));
        allowances
            .iter()
            .try_for_each(|allowance| allowance.check(asked, allowance.used, &others))
            .map_err(|problem| anyhow!(problem))
    }

    /// Pods that come together pass the webhook before it has heard of each other. So the older ones go first here.
    pub async fn check_arrival(&self, pod: &Pod) -> Result<()> {
        let allowances = if is_pending(pod) { self.earlier_allowances(pod).await } else { Vec::new() };
        if allowances.is_empty() {
            return Ok(());
        }
        let (pods, age) =
            (self.beside::<Pod>(pod, LIVE_PODS).await?, |pod: &Pod| (pod.creation_timestamp(), pod.uid()));
        let named = |pod: &Pod| pod.spec.as_ref().map(Charge::named_by).unwrap_or_default();
        let ahead = pods
            .iter()
            .filter(|other| other.uid() != pod.uid() && (!is_pending(other) || age(other) < age(pod)));
        let others: Vec<_> = ahead
            .map(|other| (kind_of(other), [named(other), Charge::growth_of(other)].into_iter().sum()))
            .collect();
        let asked = (&kind_of(pod), named(pod));
        allowances
            .iter()
            .try_for_each(|allowance| allowance.check(asked, Charge::default(), &others))
            .map_err(|problem| anyhow!(problem))
    }

    /// Our scheduler keeps a fraction within its charge. Any other may not, and a conversion can be forged.
    pub async fn check_charge(&self, pod: &Pod, placed: &Placed, cards: &[Card]) -> Result<()> {
        let Some(need) =
            demand_of(pod).ok().flatten().and_then(|demand| demand.need_of(&placed.container).cloned())
        else {
            return Ok(());
        };
        let blocks: u64 = cards
            .iter()
            .filter(|card| placed.cards.iter().any(|grant| grant.uuid == card.uuid))
            .map(|card| need.want.size().blocks_on(card.load.bookable))
            .sum();
        let is_fraction = matches!(need.want.size(), Size::Thousandths(_)) && need.charged_blocks > 0;
        if !is_fraction || blocks <= need.charged_blocks {
            return Ok(());
        }
        ensure!(
            self.earlier_allowances(pod).await.is_empty(),
            "it would get {blocks} blocks here, and the namespace's quota was charged {}; ask in {BLOCKS}",
            need.charged_blocks
        );
        Ok(())
    }
}
