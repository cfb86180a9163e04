//! Decides whose a pod is, where another system is installed that understands its request. No I/O.

use gpuslice_kubernetes::{Demand, Pools, State, containers, count, names::*, names_any};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const VOLCANO: &str = "volcano";
pub const KAI_SCHEDULERS: [&str; 2] = ["kai-scheduler", "runai-scheduler"];

/// Which of the other systems are installed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Neighbours {
    pub hami: bool,
    pub kai: bool,
    pub volcano: bool,
}

pub fn has_hamis_webhook(configuration: &MutatingWebhookConfiguration) -> bool {
    configuration.webhooks.iter().flatten().any(|webhook| webhook.name == "vgpu.hami.io")
}

pub fn hami_passes_over(metadata: &ObjectMeta) -> bool {
    metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get(HAMI_WEBHOOK))
        .is_some_and(|value| value == "ignore")
}

impl Neighbours {
    /// Whether one of these systems owns the pod. The request is not parsed here, since our rules must not
    /// refuse a pod that another system takes.
    pub fn have_taken(
        self,
        metadata: &ObjectMeta,
        spec: &PodSpec,
        namespace: &ObjectMeta,
        pools: &Pools,
    ) -> bool {
        let selected = spec
            .node_selector
            .as_ref()
            .filter(|labels| !labels.is_empty())
            .and_then(|labels| pools.of_node(labels));
        let is_aimed_at_us = selected.is_some_and(|pool| pool.state() == State::Slices);
        let scheduler = spec.scheduler_name.as_deref().unwrap_or_default();
        let speaks_hami = (names_any(spec, &HAMI_RESOURCES)
            || containers(spec).any(|(.., container)| count(container, GPUS) > 0))
            && !names_any(spec, &[BLOCKS, MEMORY]);
        let is_hamis = self.hami
            && speaks_hami
            && ["", "default-scheduler", "hami-scheduler"].contains(&scheduler)
            && !hami_passes_over(metadata)
            && !hami_passes_over(namespace);
        let is_kais = self.kai && KAI_SCHEDULERS.contains(&scheduler) && Demand::is_annotated(metadata);
        let is_volcanos =
            self.volcano && scheduler == VOLCANO && !pools.volcano && names_any(spec, &VGPU_RESOURCES);
        is_volcanos || ((is_hamis || is_kais) && !is_aimed_at_us)
    }

    /// Whether our scheduler is to replace the one that a pod of ours names.
    pub fn leave_scheduling_to_us(self, scheduler: Option<&str>, is_annotated: bool) -> bool {
        match scheduler {
            None | Some("default-scheduler" | "hami-scheduler") => true,
            // GKE's own webhook names one of these in every pod.
            Some(name) if name.starts_with("gke.io/") => true,
            Some(VOLCANO) => !self.volcano,
            Some(name) => KAI_SCHEDULERS.contains(&name) && (!self.kai || is_annotated),
        }
    }
}
