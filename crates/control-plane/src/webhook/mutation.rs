//! The webhook's changes to a new pod, or to a workload's template. No I/O.

use crate::scheduler::cache::SchedulerCache;
use crate::webhook::ownership::{Neighbours, VOLCANO};
use gpuslice_allocation::{Bytes, Priority, Share};
use gpuslice_kubernetes::{
    BadRequest, Conversion, Conversions, Demand, Dialect, Hardware, Kind, Need, Size, Want, annotation,
    check_limits, containers, count, names::*,
};
use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Stands in for the card where none is known: in templates, and before a pool has nodes.
const SMALL_CARD: Bytes = Bytes::mib(14 << 10);
/// Each filter on cards, with the annotation that Volcano reads for it. Without that annotation, Volcano
/// would choose a card that the node refuses.
const FILTERS_FOR_VOLCANO: [(&str, &str); 5] = [
    (MODELS, "nvidia.com/use-gputype"),
    (UUIDS, "volcano.sh/vgpu-use-gpuuuid"),
    (EXCLUDED_UUIDS, "volcano.sh/vgpu-nouse-gpuuuid"),
    ("nvidia.com/use-gpuuuid", "volcano.sh/vgpu-use-gpuuuid"),
    ("nvidia.com/nouse-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid"),
];
const BOTH_LISTS: &[&str] = &["limits", "requests"];

pub struct Cluster<'a> {
    pub cache: &'a SchedulerCache,
    pub namespace: &'a str,
    pub neighbours: Neighbours,
    /// The nodes speak Volcano's protocol.
    pub speaks_volcano: bool,
}

pub struct Workload {
    pub demand: Demand,
    pub(super) metadata: ObjectMeta,
    pub(super) spec: PodSpec,
}

/// The metadata and spec of a pod or a template. None where they do not parse, which the API server will
/// refuse.
pub fn parts_of(pod: &Value) -> Option<(ObjectMeta, PodSpec)> {
    let parts =
        PodTemplateSpec::deserialize(json!({"metadata": pod["metadata"], "spec": pod["spec"]})).ok()?;
    Some((parts.metadata.unwrap_or_default(), parts.spec?))
}

pub fn remove_annotation(pod: &mut Value, name: &str) -> Option<Value> {
    pod.pointer_mut("/metadata/annotations")?.as_object_mut()?.remove(name)
}

/// Removes the resource from the container's limits and requests.
pub fn remove_resource(container: &mut Value, resource: &str) {
    for list in BOTH_LISTS {
        let amounts = container.pointer_mut(&format!("/resources/{list}")).and_then(Value::as_object_mut);
        if let Some(amounts) = amounts {
            amounts.remove(resource);
        }
    }
}

/// Has only the given `lists` name the resource. An amount of zero removes it.
fn set_resource(container: &mut Value, lists: &[&str], resource: &str, amount: u64) {
    remove_resource(container, resource);
    if amount > 0 {
        for list in lists {
            container["resources"][list][resource] = amount.to_string().into();
        }
    }
}

/// The need in xGPU's resources. A fraction or a whole card is that of a card with `bookable` memory.
fn conversion_of(need: &Need, bookable: Bytes) -> Conversion {
    let cards = u64::from(need.cards);
    let blocks = need.want.size().blocks_on(bookable).saturating_mul(cards);
    let Want::Slice { size, core } = need.want else {
        return Conversion { blocks, cores: 100 * cards, ..Conversion::default() };
    };
    let (mib, thousandths) = match size {
        Size::Mib(mib) => (Some(mib), None),
        Size::Thousandths(part) => (None, Some(part)),
    };
    let cores = core.map_or(0, |core| core.percent().into()) * cards;
    Conversion { thousandths, mib, cards: (cards > 1).then_some(need.cards), blocks, cores }
}

/// The card by which a container's fraction or whole card is charged: the smallest that suits.
#[derive(Clone, Copy)]
struct ChargedCard {
    bookable: Bytes,
    /// Whether all cards that suit have this size.
    is_only_size: bool,
}

/// Rewrites the resources of one of a new pod's containers, except for its blocks. Returns the conversion
/// that `Workload::convert` is to write, if any.
fn rewrite_container(
    container: &mut Value,
    need: &Need,
    card: ChargedCard,
    has_quota: bool,
    is_for_volcano: bool,
) -> Option<Conversion> {
    let conversion = conversion_of(need, card.bookable);
    for resource in HAMI_RESOURCES {
        remove_resource(container, resource);
    }
    let Want::Slice { size, core } = need.want else {
        return Some(if has_quota { conversion } else { Conversion::default() });
    };
    remove_resource(container, GPUS);
    remove_resource(container, MEMORY);
    if !is_for_volcano {
        for resource in VGPU_RESOURCES {
            remove_resource(container, resource);
        }
        set_resource(container, BOTH_LISTS, SLICES, need.cards.into());
        if conversion.cores > 0 {
            set_resource(container, BOTH_LISTS, CORES, conversion.cores);
        }
        return (need.dialect != Dialect::Xgpu).then_some(conversion);
    }
    set_resource(container, BOTH_LISTS, VGPU_COUNT, need.cards.into());
    // A percentage becomes MiB, since Volcano would take it of what other schedulers' pods have left.
    if need.dialect != Dialect::Volcano || card.is_only_size {
        remove_resource(container, VGPU_PERCENT);
        set_resource(container, BOTH_LISTS, VGPU_MEMORY, size.mib_on(card.bookable));
    }
    set_resource(container, BOTH_LISTS, VGPU_CORES, core.map_or(0, |core| core.percent().into()));
    if need.dialect == Dialect::Volcano {
        // Without blocks, Volcano may also choose a node that its own plugin serves.
        return (has_quota || need.charged_blocks > 0).then_some(conversion);
    }
    Some(conversion)
}

impl Workload {
    /// Checks a new pod or template. Returns None if it asks for no GPU.
    pub fn read((metadata, spec): (ObjectMeta, PodSpec)) -> Result<Option<Self>, BadRequest> {
        let demand = Demand::of(&metadata, &spec)?;
        check_limits(&metadata, &spec)?;
        for (list, index, container) in containers(&spec) {
            let refuse =
                |problem| Err(BadRequest { field: format!("spec.{list}[{index}].resources"), problem });
            match demand.as_ref().and_then(|demand| demand.need_of(&container.name)).map(|need| need.want) {
                Some(Want::Slice { size: Size::Mib(mib @ ..BLOCK_MIB), .. }) => {
                    return refuse(format!(
                        "no CUDA context fits in {mib} MiB; if you mean GiB, ask for {} MiB",
                        mib << 10
                    ));
                }
                None | Some(Want::Whole) if count(container, SLICES) > 0 => {
                    return refuse(format!("gpuslice sets {SLICES}; ask in {MEMORY} or {BLOCKS}"));
                }
                _ => {}
            }
        }
        let Some(demand) = demand else { return Ok(None) };
        if annotation(&metadata, RESIZE).is_some() {
            return Err(BadRequest::in_annotation(
                RESIZE,
                "it is for a pod that runs; give a new one's size in its resources",
            ));
        }
        Ok(Some(Self { demand, metadata, spec }))
    }

    /// Calls `rewrite` for each container that has a need, and writes the conversion that it returns into
    /// xGPU's resources and the pod's annotation. Where it returns None, those resources stay as they are.
    fn convert(
        &self,
        pod: &mut Value,
        lists: &[&str],
        rewrite: impl Fn(&Need, &mut Value) -> Option<Conversion>,
    ) {
        let mut conversions = Conversions::new();
        for (list, index, container) in containers(&self.spec) {
            let Some(need) = self.demand.need_of(&container.name) else { continue };
            let container = &mut pod["spec"][list][index];
            let Some(conversion) = rewrite(need, container) else { continue };
            set_resource(container, lists, BLOCKS, conversion.blocks);
            set_resource(container, lists, CORES, conversion.cores);
            if conversion.blocks > 0 {
                conversions.insert(need.container.clone(), conversion);
            }
        }
        if conversions.is_empty() {
            remove_annotation(pod, CONVERTED);
        } else {
            pod["metadata"]["annotations"][CONVERTED] = json!(conversions).to_string().into();
        }
    }

    /// Converts only a template's fractions, which the API server would refuse. They are written only as
    /// limits, which a later `apply` replaces. The result must not depend on the cluster, or a template that
    /// is applied again would roll its pods.
    pub fn admit_template(&self, template: &mut Value) -> Result<(), BadRequest> {
        let has = |dialect| {
            self.demand.needs.iter().any(|need| need.dialect == dialect && need.want != Want::Whole)
        };
        if has(Dialect::Kai) && has(Dialect::Nvidia) {
            let problem = format!(
                "in a template it cannot go with a fraction of {GPUS} in another container; ask there in {BLOCKS}"
            );
            return Err(BadRequest::in_annotation(KAI_FRACTION, problem));
        }
        self.convert(template, &["limits"], |need, container| match (need.dialect, need.want) {
            (Dialect::Xgpu | Dialect::Sized, _) => None,
            (Dialect::Nvidia, Want::Slice { .. }) => {
                remove_resource(container, GPUS);
                // This key is the marker by which `drop_removed_fractions` sees that the fraction was
                // removed.
                container["resources"]["limits"][GPUS] = "0".into();
                Some(conversion_of(need, SMALL_CARD))
            }
            (Dialect::Converted, _) => Some(conversion_of(need, SMALL_CARD)),
            _ => Some(Conversion::default()),
        });
        let lacks_conversions =
            template.get("metadata").is_some_and(|metadata| metadata["annotations"][CONVERTED].is_null());
        if has(Dialect::Nvidia) {
            template["metadata"]["annotations"][MARKED] = "true".into();
        } else if lacks_conversions {
            remove_annotation(template, MARKED);
        }
        Ok(())
    }

    /// Whether the pod asks for MIG instances that no enabled node has. Such a pod is left to NVIDIA's
    /// plugin.
    pub fn is_for_other_nodes(&self, cache: &SchedulerCache) -> bool {
        let selector = self.spec.node_selector.clone().unwrap_or_default();
        let mut of_profiles =
            self.demand.needs.iter().filter(|need| matches!(need.hardware, Hardware::Profile(_)));
        of_profiles.any(|need| cache.card_sizes(&self.demand, need, &selector).is_none())
    }

    fn card_to_charge(&self, need: &Need, cluster: &Cluster) -> Result<ChargedCard, BadRequest> {
        let selector = self.spec.node_selector.clone().unwrap_or_default();
        let is_relative = matches!(need.want.size(), Size::Thousandths(_));
        match cluster.cache.card_sizes(&self.demand, need, &selector) {
            None if is_relative && cluster.cache.has_quota(cluster.namespace) => Err(BadRequest {
                field: "spec".into(),
                problem: format!(
                    "no enabled node has a card that suits, so the namespace's quota cannot be charged for a fraction or a whole card; ask in {BLOCKS}"
                ),
            }),
            None => Ok(ChargedCard { bookable: SMALL_CARD, is_only_size: false }),
            Some((least, most)) => Ok(ChargedCard { bookable: least, is_only_size: least == most }),
        }
    }

    /// The result is by container name.
    fn cards_to_charge(&self, cluster: &Cluster) -> Result<BTreeMap<String, ChargedCard>, BadRequest> {
        let of_need = |need: &Need| Ok((need.container.clone(), self.card_to_charge(need, cluster)?));
        self.demand.needs.iter().map(of_need).collect()
    }

    /// Gives a share to each slice that has none, where a quota limits cores. Otherwise its time would be
    /// charged to nobody. The share is the slice's part of the card's memory, as far as the quota goes.
    /// Returns the warnings.
    pub fn assign_shares(&mut self, cluster: &Cluster) -> Result<Vec<String>, BadRequest> {
        let Some(left) = cluster.cache.cores_left(cluster.namespace, &Kind::of(Some(&self.spec))) else {
            return Ok(Vec::new());
        };
        let cards = self.cards_to_charge(cluster)?;
        let needs = &mut self.demand.needs;
        let cores_named: u64 =
            needs.iter().map(|need| conversion_of(need, cards[&need.container].bookable).cores).sum();
        let lacks_share = |need: &Need| matches!(need.want, Want::Slice { core: None, .. });
        let slices_without_share: u64 =
            needs.iter().filter(|need| lacks_share(need)).map(|need| u64::from(need.cards)).sum();
        let mut warnings = Vec::new();
        for need in needs.iter_mut().filter(|need| lacks_share(need)) {
            let size = need.want.size();
            let bookable = cards[&need.container].bookable;
            let fair = size.mib_on(bookable) * 100 / (bookable.0 >> 20).max(1);
            let affordable = left.saturating_sub(cores_named) / slices_without_share;
            // A share of 100 would take the whole card.
            let percent = fair.min(affordable).clamp(1, 99);
            need.want = Want::Slice { size, core: Share::try_from(percent as u32).ok() };
            warnings.push(format!(
                "container {} names no cores, and the namespace has a quota on them, so it gets {percent}",
                need.container
            ));
        }
        Ok(warnings)
    }

    pub fn admit_pod(&self, pod: &mut Value, cluster: &Cluster) -> Result<(), BadRequest> {
        let cards = self.cards_to_charge(cluster)?;
        let has_quota = cluster.cache.has_quota(cluster.namespace);
        let scheduler = self.spec.scheduler_name.as_deref();
        let is_ours =
            cluster.neighbours.leave_scheduling_to_us(scheduler, Demand::is_annotated(&self.metadata));
        let is_for_volcano = !is_ours && scheduler == Some(VOLCANO) && cluster.speaks_volcano;
        self.convert(pod, BOTH_LISTS, |need, container| {
            rewrite_container(container, need, cards[&need.container], has_quota, is_for_volcano)
        });
        if self.demand.priority == Priority::High && annotation(&self.metadata, PRIORITY).is_none() {
            pod["metadata"]["annotations"][PRIORITY] = "high".into();
        }
        if is_for_volcano {
            self.copy_filters_for_volcano(pod);
        }
        if is_ours {
            pod["spec"]["schedulerName"] = SCHEDULER.into();
        }
        if cluster.neighbours.hami {
            pod["metadata"]["labels"][HAMI_WEBHOOK] = "ignore".into();
        }
        self.tolerate(pod);
        Ok(())
    }

    fn copy_filters_for_volcano(&self, pod: &mut Value) {
        for (ours, volcanos) in FILTERS_FOR_VOLCANO {
            if let Some(list) = annotation(&self.metadata, ours)
                && annotation(&self.metadata, volcanos).is_none()
            {
                let entries = list.split([',', '\n']).map(str::trim).filter(|entry| !entry.is_empty());
                pod["metadata"]["annotations"][volcanos] = Vec::from_iter(entries).join(",").into();
            }
        }
    }

    /// Adds the toleration for GPU nodes. The clouds add it only for pods that name `nvidia.com/gpu`.
    pub(super) fn tolerate(&self, pod: &mut Value) {
        let mut tolerations = pod["spec"]["tolerations"].as_array().cloned().unwrap_or_default();
        if self.demand.has_slices() && tolerations.iter().all(|toleration| toleration["key"] != GPUS) {
            tolerations.push(json!({"key": GPUS, "operator": "Exists", "effect": "NoSchedule"}));
            pod["spec"]["tolerations"] = tolerations.into();
        }
    }
}

/// A warning for each container of an admitted pod that would be suspendable, but for its limit on RAM.
pub fn kept_resident(pod: &Value) -> Vec<String> {
    let demand = parts_of(pod).and_then(|(metadata, spec)| Demand::of(&metadata, &spec).ok()?);
    let needs = demand.filter(|demand| demand.suspendable).map(|demand| demand.needs).unwrap_or_default();
    let warn = |need: &Need| {
        let slice = match need.want {
            Want::Slice { size: Size::Mib(mib), .. } => Bytes::mib(mib),
            Want::Slice { .. } => Bytes::mib(need.charged_blocks * BLOCK_MIB / u64::from(need.cards)),
            Want::Whole => return None,
        };
        let limit = need.ram_limit.filter(|_| !need.has_ram_for(slice))?;
        Some(format!(
            "container {} stays resident, since its memory limit of {limit} has no room for its slice; to have it suspended, add {slice} to that limit",
            need.container
        ))
    };
    needs.iter().filter_map(warn).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(limits: Value) -> Value {
        json!({"metadata": {}, "spec": {"containers": [{"name": "plain"}, {"name": "gpu", "resources": {"limits": limits}}]}})
    }

    fn workload(pod: &Value) -> Workload {
        Workload::read(parts_of(pod).unwrap()).unwrap().unwrap()
    }

    fn as_template(mut template: Value) -> Value {
        workload(&template).admit_template(&mut template).unwrap();
        template
    }

    fn want(pod: &Value) -> Want {
        workload(pod).demand.needs[0].want
    }

    #[test]
    fn a_converted_template_means_the_same_and_stays_as_it_is() {
        let typed = pod(json!({GPUS: "500m"}));
        let converted = as_template(typed.clone());
        assert_eq!(
            converted["spec"]["containers"][1]["resources"]["limits"],
            json!({BLOCKS: "56", GPUS: "0"})
        );
        assert_eq!((want(&converted), as_template(converted.clone())), (want(&typed), converted));
    }

    fn admitted(mut pod: Value, scheduler: &str, neighbours: Neighbours) -> Value {
        pod["spec"]["schedulerName"] = scheduler.into();
        let cluster =
            Cluster { cache: &SchedulerCache::default(), namespace: "", neighbours, speaks_volcano: true };
        workload(&pod).admit_pod(&mut pod, &cluster).unwrap();
        pod
    }

    const ALL: Neighbours = Neighbours { hami: true, kai: true, volcano: true };

    #[test]
    fn only_the_default_scheduler_and_missing_ones_are_taken_over() {
        for (named, neighbours, expected) in [
            ("default-scheduler", ALL, SCHEDULER),
            ("volcano", Neighbours::default(), SCHEDULER),
            ("runai-scheduler", Neighbours::default(), SCHEDULER),
            ("gke.io/optimize-utilization-scheduler", ALL, SCHEDULER),
            ("volcano", ALL, "volcano"),
            ("kai-scheduler", ALL, "kai-scheduler"),
            ("other", Neighbours::default(), "other"),
        ] {
            let pod = admitted(pod(json!({BLOCKS: "8"})), named, neighbours);
            assert_eq!(
                (&pod["spec"]["schedulerName"], &pod["spec"]["containers"][0]),
                (&expected.into(), &json!({"name": "plain"}))
            );
        }
    }

    #[test]
    fn an_admitted_pod_means_the_same_and_a_second_call_changes_nothing() {
        let requests = [
            json!({BLOCKS: "8", CORES: "30"}),
            json!({GPUS: "2"}),
            json!({MEMORY: "4Gi", CORES: "30"}),
            json!({GPUS: "2", HAMI_MEMORY: "3k", HAMI_CORES: "30", HAMI_PRIORITY: "0"}),
            json!({VGPU_MEMORY: "3000"}),
            json!({VGPU_COUNT: "2", VGPU_PERCENT: "40", VGPU_CORES: "10"}),
        ];
        for (limits, scheduler) in
            requests.iter().flat_map(|limits| [(limits, "default-scheduler"), (limits, "volcano")])
        {
            let meaning = |pod: &Value| {
                let Demand { needs, priority, .. } = workload(pod).demand;
                (needs[0].want, needs[0].cards, priority)
            };
            let once = admitted(pod(limits.clone()), scheduler, ALL);
            assert_eq!(meaning(&once), meaning(&pod(limits.clone())), "{once}");
            assert_eq!(admitted(once.clone(), once["spec"]["schedulerName"].as_str().unwrap(), ALL), once);
        }
    }
}
