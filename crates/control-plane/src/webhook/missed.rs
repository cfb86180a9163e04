//! Pods that the webhook has not seen, and that will never get a GPU. No I/O.

use crate::webhook::ownership::{KAI_SCHEDULERS, Neighbours, VOLCANO};
use gpuslice_kubernetes::{Demand, Dialect, Need, Pools, State, Want};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use std::collections::HashMap;

pub const ADVICE: &str = "gpuslice's webhook has not seen this pod, so it gets no GPU; delete it and create it again, unless the chart's webhook selectors leave it out";

fn needs_webhook(pod: &Pod, neighbours: Neighbours, pools: &Pools) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let Ok(Some(demand)) = Demand::of(&pod.metadata, spec) else { return false };
    let scheduler = spec.scheduler_name.as_deref().unwrap_or_default();
    let is_waiting = spec.node_name.is_none();
    let lacks_rewrite = |need: &Need| match need.dialect {
        _ if need.want == Want::Whole => false,
        Dialect::Sized | Dialect::Hami => is_waiting,
        Dialect::Volcano => is_waiting && !pools.volcano,
        // Such a pod runs, without a card.
        Dialect::Kai => is_waiting || scheduler == "default-scheduler",
        Dialect::Xgpu | Dialect::Nvidia | Dialect::Converted => false,
    };
    let lacks_scheduler = match scheduler {
        VOLCANO => !neighbours.volcano,
        "hami-scheduler" => !neighbours.hami,
        name => KAI_SCHEDULERS.contains(&name) && !neighbours.kai,
    };
    let is_stuck = demand.needs.iter().any(lacks_rewrite) || (is_waiting && lacks_scheduler);
    is_stuck && !neighbours.have_taken(&pod.metadata, spec, &Default::default(), pools)
}

/// Whether the webhook has missed the pod, supposing that no other system owns it.
pub fn is_suspect(pod: &Pod) -> bool {
    needs_webhook(pod, Neighbours::default(), &Pools::default())
}

pub fn was_missed(pod: &Pod, neighbours: Neighbours, pools: &Pools) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && pools.any_offers(State::Slices)
        && needs_webhook(pod, neighbours, pools)
}

/// The suspect pods by UID. None stands for a pod that has been judged.
#[derive(Default)]
pub struct Suspects(Mutex<HashMap<String, Option<Pod>>>);

impl Suspects {
    pub fn note(&self, pod: &Pod) {
        if is_suspect(pod) {
            self.0.lock().entry(pod.uid().unwrap_or_default()).or_insert_with(|| Some(pod.clone()));
        }
    }

    pub fn forget(&self, uid: &str) {
        self.0.lock().remove(uid);
    }

    pub fn has_new(&self) -> bool {
        self.0.lock().values().any(Option::is_some)
    }

    pub fn take_new(&self) -> Vec<Pod> {
        let mut pods = Vec::new();
        for suspect in self.0.lock().values_mut() {
            if let Some(pod) = suspect.take() {
                pods.push(pod);
            }
        }
        pods
    }
}
