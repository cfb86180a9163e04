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
/// How long a pod that a quota refuses may keep cards from other teams. Ending it at once would have its
/// controller make new ones as fast as it can.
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

/// The claim's charge, with the kind of the first of these pods that it serves. None where it serves none.
fn charged_to<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
    (claim, charge): &(ResourceClaim, Charge),
) -> Option<(Kind, Charge)> {
    let user = pods.into_iter().find(|pod| serves(claim, pod))?;
    Some((kind_of(user), *charge))
}

/// A pod that is about to start here.
pub struct Arrival<'a> {
    pub pod: &'a Pod,
    /// This is None for a pod with claims.
    pub placement: Option<&'a Placement>,
    /// Whether one of the pod's slices has no share of the card's time.
    pub lacks_share: bool,
    pub cards: &'a [Card],
}

/// Checks that each of the quotas has room for what a pod has `asked`. `counted` gives a quota's use apart
/// from the `others`.
fn check_each(
    allowances: &[Allowance],
    asked: (&Kind, Charge),
    counted: impl Fn(&Allowance) -> Charge,
    others: &[(Kind, Charge)],
) -> Result<(), String> {
    for allowance in allowances {
        allowance.check(asked, counted(allowance), others)?;
    }
    Ok(())
}

pub struct Quotas(pub Client);

impl Quotas {
    /// Lists the objects in the pod's namespace that match the field selector.
    async fn list_beside<K>(&self, pod: &Pod, fields: &str) -> Result<Vec<K>>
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

    /// The quotas that cover the pod, and that existed when it was created.
    async fn earlier_allowances(&self, pod: &Pod) -> Result<Vec<Allowance>> {
        let quotas = self.list_beside::<ResourceQuota>(pod, "").await?;
        let earlier = quotas.iter().filter(|quota| quota.creation_timestamp() <= pod.creation_timestamp());
        Ok(earlier.filter_map(Allowance::of).filter(|allowance| allowance.covers(&kind_of(pod))).collect())
    }

    /// The claims that have slices of ours, each with its charge.
    async fn claims(&self, pod: &Pod, cards: &[Card]) -> Result<Vec<(ResourceClaim, Charge)>> {
        let card = cards.iter().map(|card| card.load.bookable).max().unwrap_or(Bytes(0));
        let mut ours = Vec::new();
        for claim in self.list_beside::<ResourceClaim>(pod, "").await? {
            let charge = Charge::of_claim(&claim, card);
            if charge != Charge::default() {
                ours.push((claim, charge));
            }
        }
        Ok(ours)
    }

    pub async fn allowances(&self, pod: &Pod) -> Result<Vec<Allowance>> {
        Ok(self.list_beside::<ResourceQuota>(pod, "").await?.iter().filter_map(Allowance::of).collect())
    }

    /// The webhook has checked the resize too, unless it was down.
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

    /// Checks all that the pod's annotations have beyond its resources.
    pub async fn check_growth(&self, pod: &Pod, allowances: &[Allowance], cards: &[Card]) -> Result<()> {
        let pods = self.list_beside::<Pod>(pod, LIVE_PODS).await?;
        let claims = self.claims(pod, cards).await?;
        let others = pods.iter().filter(|other| other.uid() != pod.uid());
        let grown = others.map(|other| (kind_of(other), Charge::growth_of(other)));
        let claimed = claims.iter().filter_map(|claim| charged_to(&pods, claim));
        let others = Vec::from_iter(grown.chain(claimed));
        let asked = (&kind_of(pod), Charge::growth_of(pod));
        check_each(allowances, asked, |allowance| allowance.used, &others).map_err(|problem| anyhow!(problem))
    }

    /// Checks a pod's first start against its quotas. Pods that come together pass the webhook before it has
    /// heard of the others, so here the older pods go first.
    pub async fn check_arrival(&self, arrival @ Arrival { pod, cards, .. }: &Arrival<'_>) -> Result<()> {
        if !is_pending(pod) {
            return Ok(());
        }
        let allowances = match self.earlier_allowances(pod).await {
            // Containers must start while the API server is out of reach. A claim needs the API server
            // anyway.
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
        let pods = self.list_beside::<Pod>(pod, LIVE_PODS).await?;
        let creation = |pod: &Pod| (pod.creation_timestamp(), pod.uid());
        let has_passed = |other: &Pod| !is_pending(other) || other.annotations().contains_key(COUNTED);
        let is_ahead =
            |other: &&Pod| other.uid() != pod.uid() && (has_passed(other) || creation(other) < creation(pod));
        let ahead = Vec::from_iter(pods.iter().filter(is_ahead));
        // Where the API server could count everything, its verdict stands, even if the quota has been lowered
        // since.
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
        let others = Vec::from_iter(of_pods.chain(of_claims));
        let asked = [named_by(pod), uncounted].into_iter().sum();
        if let Err(problem) = check_each(&allowances, (&kind_of(pod), asked), |_| Charge::default(), &others)
        {
            return self.refuse(pod, problem).await;
        }
        if uncounted != Charge::default() {
            // The pod may stay pending for long, while its image is pulled, and an older pod must not
            // overlook it.
            self.patch(pod, json!({"metadata": {"uid": pod.uid(), "annotations": {COUNTED: "true"}}}))
                .await?;
        }
        Ok(())
    }

    pub async fn patch(&self, pod: &Pod, patch: Value) -> Result<Pod> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), &pod.namespace().unwrap_or_default());
        let name = pod.name_any();
        let options = Default::default();
        let patch = Patch::Merge(patch);
        Ok(tokio::time::timeout(PATIENCE, pods.patch(&name, &options, &patch)).await??)
    }

    /// Returns the problem as an error. A refused pod keeps its cards while it waits, so after a while it
    /// gets a deadline, by which the kubelet fails it.
    async fn refuse(&self, pod: &Pod, problem: String) -> Result<()> {
        let came_at = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
        if came_at.is_some_and(|came_at| Timestamp::now().duration_since(came_at.0) > LONGEST_UNCHARGED_WAIT)
        {
            let deadline = json!({"metadata": {"uid": pod.uid()}, "spec": {"activeDeadlineSeconds": 1}});
            // If the patch fails, the kubelet's next attempt to start the pod sends it again.
            let _ = self.patch(pod, deadline).await;
            let message = format!("ended: {problem}");
            let report =
                Report { about: events::about(pod), is_warning: true, reason: "GPUOverQuota", message };
            tokio::spawn(events::record(self.0.clone(), report));
        }
        Err(anyhow!(problem))
    }

    /// Checks that a fraction gets no more blocks than its quota was charged. Our scheduler sees to that, but
    /// another may not, and a conversion can be forged.
    pub async fn check_charge(&self, pod: &Pod, placed: &Placed, cards: &[Card]) -> Result<()> {
        let Ok(Some(demand)) = demand_of(pod) else { return Ok(()) };
        let Some(need) = demand.need_of(&placed.container) else { return Ok(()) };
        let blocks: u64 = cards
            .iter()
            .filter(|card| placed.cards.iter().any(|grant| grant.uuid == card.uuid))
            .map(|card| need.want.size().blocks_on(card.load.bookable))
            .sum();
        let is_fraction = matches!(need.want.size(), Size::Thousandths(_)) && need.charged_blocks > 0;
        if !is_fraction || blocks <= need.charged_blocks {
            return Ok(());
        }
        // Containers must start while the API server is out of reach.
        let allowances = self.earlier_allowances(pod).await.unwrap_or_default();
        if allowances.is_empty() {
            return Ok(());
        }
        let charged = need.charged_blocks;
        self.refuse(pod, format!("it would get {blocks} blocks here, and the namespace's quota was charged {charged}; ask in {BLOCKS}")).await
    }
}
