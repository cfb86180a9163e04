//! The node's checks of a namespace's quotas, for what the API server cannot count and the webhook may have missed.

use crate::reconcile::pods::demand_of;
use anyhow::{Context, Result, anyhow, ensure};
use gpuslice_allocation::{Bytes, Card, Placed, Placement};
use gpuslice_kubernetes::events::{self, Report};
use gpuslice_kubernetes::{Allowance, Charge, Kind, Size, names::*, watch::LIVE_PODS};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{ListParams, Patch};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{fmt::Debug, time::Duration};

/// The kubelet gives a container's start half a minute, for this and all else.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a pod that its quota does not count may keep cards from other teams. Ending it at once would
/// have its controller make new ones as fast as it can.
const LONGEST_UNCHARGED_WAIT: SignedDuration = SignedDuration::from_secs(20);

fn kind_of(pod: &Pod) -> Kind {
    Kind::of(pod.spec.as_ref())
}

fn named_by(pod: &Pod) -> Charge {
    pod.spec.as_ref().map(Charge::named_by).unwrap_or_default()
}

pub fn is_pending(pod: &Pod) -> bool {
    pod.status.as_ref().is_none_or(|status| status.phase.as_deref() == Some("Pending"))
}

fn serves(claim: &ResourceClaim, pod: &Pod) -> bool {
    let mut consumers = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    consumers.any(|consumer| pod.metadata.uid.as_ref() == Some(&consumer.uid))
}

/// None where the claim serves none of these pods.
fn charged_to<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
    (claim, charge): &(ResourceClaim, Charge),
) -> Option<(Kind, Charge)> {
    Some((kind_of(pods.into_iter().find(|pod| serves(claim, pod))?), *charge))
}

/// A pod that is about to start here.
pub struct Arrival<'a> {
    pub pod: &'a Pod,
    /// None for a pod with claims.
    pub placement: Option<&'a Placement>,
    /// One of its slices has no share of the card's time.
    pub lacks_share: bool,
    pub cards: &'a [Card],
}

pub struct Quotas(pub Client);

impl Quotas {
    async fn beside<K>(&self, pod: &Pod, fields: &str) -> Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug,
    {
        let api = Api::<K>::namespaced(self.0.clone(), &pod.namespace().unwrap_or_default());
        let listed = tokio::time::timeout(PATIENCE, api.list(&ListParams::default().fields(fields))).await;
        match listed.with_context(|| format!("cannot read the namespace's {}", K::plural(&())))? {
            // Older clusters have no claims.
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
            listed => Ok(listed?.items),
        }
    }

    /// Those that the pod was admitted under.
    async fn earlier_allowances(&self, pod: &Pod) -> Result<Vec<Allowance>> {
        let quotas = self.beside::<ResourceQuota>(pod, "").await?;
        let earlier = quotas.iter().filter(|quota| quota.creation_timestamp() <= pod.creation_timestamp());
        Ok(earlier.filter_map(Allowance::of).filter(|allowance| allowance.covers(&kind_of(pod))).collect())
    }

    /// The claims that have slices of ours, each with its charge.
    async fn claims(&self, pod: &Pod, cards: &[Card]) -> Result<Vec<(ResourceClaim, Charge)>> {
        let card = cards.iter().map(|card| card.load.bookable).max().unwrap_or(Bytes(0));
        let all = self.beside::<ResourceClaim>(pod, "").await?.into_iter();
        let charged = all.map(|claim| (Charge::of_claim(&claim, card), claim));
        Ok(charged
            .filter(|(charge, _)| *charge != Charge::default())
            .map(|(charge, claim)| (claim, charge))
            .collect())
    }

    pub async fn allowances(&self, pod: &Pod) -> Result<Vec<Allowance>> {
        Ok(self.beside::<ResourceQuota>(pod, "").await?.iter().filter_map(Allowance::of).collect())
    }

    /// The webhook has checked this too, unless it was down.
    pub async fn check_resize(&self, pod: &Pod, new: &Placed, cards: &[Card]) -> Result<()> {
        let allowances = self.allowances(pod).await?;
        if allowances.is_empty() {
            return Ok(());
        }
        let limits_cores =
            allowances.iter().any(|one| one.covers(&kind_of(pod)) && one.cores_left().is_some());
        ensure!(
            new.core.is_some() || !limits_cores,
            "the namespace has a quota on cores, so give it a share"
        );
        self.check_growth(pod, &allowances, cards).await
    }

    /// For all that the pod's annotations have beyond its resources.
    pub async fn check_growth(&self, pod: &Pod, allowances: &[Allowance], cards: &[Card]) -> Result<()> {
        let (pods, claims) = (self.beside::<Pod>(pod, LIVE_PODS).await?, self.claims(pod, cards).await?);
        let others = pods.iter().filter(|other| other.uid() != pod.uid());
        let grown = others.map(|other| (kind_of(other), Charge::growth_of(other)));
        let claimed = claims.iter().filter_map(|claim| charged_to(&pods, claim));
        let (asked, others) = ((&kind_of(pod), Charge::growth_of(pod)), Vec::from_iter(grown.chain(claimed)));
        allowances
            .iter()
            .try_for_each(|allowance| allowance.check(asked, allowance.used, &others))
            .map_err(|problem| anyhow!(problem))
    }

    /// Pods that come together pass the webhook before it has heard of each other. So the older ones go first here.
    pub async fn check_arrival(&self, arrival @ Arrival { pod, cards, .. }: &Arrival<'_>) -> Result<()> {
        if !is_pending(pod) {
            return Ok(());
        }
        let allowances = match self.earlier_allowances(pod).await {
            // Containers must restart while the API server is out of reach. A claim needs it anyway.
            Err(_) if arrival.placement.is_some() => Vec::new(),
            allowances => allowances?,
        };
        if allowances.is_empty() {
            return Ok(());
        }
        if arrival.lacks_share && allowances.iter().any(|allowance| allowance.cores_left().is_some()) {
            let name = if arrival.placement.is_some() { CORES } else { "compute in its claim" };
            return self
                .refuse(pod, format!("the namespace has a quota on cores, so a slice must name {name}"))
                .await;
        }
        let claims = self.claims(pod, cards).await?;
        let own_claims = claims.iter().filter(|(claim, _)| serves(claim, pod)).map(|(_, charge)| *charge);
        let uncounted: Charge = own_claims.chain([Charge::beyond_resources(pod, arrival.placement)]).sum();
        let (pods, age) =
            (self.beside::<Pod>(pod, LIVE_PODS).await?, |pod: &Pod| (pod.creation_timestamp(), pod.uid()));
        let has_passed = |other: &Pod| !is_pending(other) || other.annotations().contains_key(COUNTED);
        let is_ahead =
            |other: &&Pod| other.uid() != pod.uid() && (has_passed(other) || age(other) < age(pod));
        let ahead = Vec::from_iter(pods.iter().filter(is_ahead));
        // Then the API server's verdict stands, even if the quota has been lowered since.
        if uncounted == Charge::default()
            && claims.is_empty()
            && ahead.iter().all(|other| Charge::growth_of(other) == Charge::default())
        {
            return Ok(());
        }
        let of_pods = ahead
            .iter()
            .map(|other| (kind_of(other), [named_by(other), Charge::growth_of(other)].into_iter().sum()));
        let of_claims = claims
            .iter()
            .filter(|(claim, _)| !serves(claim, pod))
            .filter_map(|claim| charged_to(ahead.iter().copied(), claim));
        let (others, asked) =
            (Vec::from_iter(of_pods.chain(of_claims)), [named_by(pod), uncounted].into_iter().sum());
        match allowances
            .iter()
            .try_for_each(|allowance| allowance.check((&kind_of(pod), asked), Charge::default(), &others))
        {
            Err(problem) => self.refuse(pod, problem).await,
            Ok(()) if uncounted == Charge::default() => Ok(()),
            // It may stay pending for long, while its image is pulled, and an older pod must not overlook it.
            Ok(()) => self
                .patch(pod, json!({"metadata": {"uid": pod.uid(), "annotations": {COUNTED: "true"}}}))
                .await
                .map(drop),
        }
    }

    pub async fn patch(&self, pod: &Pod, patch: Value) -> Result<Pod> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), &pod.namespace().unwrap_or_default());
        let (name, options, patch) = (pod.name_any(), Default::default(), Patch::Merge(patch));
        Ok(tokio::time::timeout(PATIENCE, pods.patch(&name, &options, &patch)).await??)
    }

    /// A pod that waits keeps its cards, so in the end the kubelet is made to fail it.
    async fn refuse(&self, pod: &Pod, problem: String) -> Result<()> {
        let came_at = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
        if came_at.is_some_and(|came_at| Timestamp::now().duration_since(came_at.0) > LONGEST_UNCHARGED_WAIT)
        {
            let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            let _ = self
                .patch(pod, json!({"metadata": {"uid": pod.uid()}, "spec": {"activeDeadlineSeconds": 1}}))
                .await;
            let (about, message) =
                (events::pod(namespace, name, pod.uid().unwrap_or_default()), format!("ended: {problem}"));
            tokio::spawn(events::record(
                self.0.clone(),
                Report { about, is_warning: true, reason: "GPUOverQuota", message },
            ));
        }
        Err(anyhow!(problem))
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
        if !is_fraction
            || blocks <= need.charged_blocks
            || self.earlier_allowances(pod).await.unwrap_or_default().is_empty()
        {
            return Ok(());
        }
        let charged = need.charged_blocks;
        self.refuse(pod, format!("it would get {blocks} blocks here, and the namespace's quota was charged {charged}; ask in {BLOCKS}")).await
    }
}
