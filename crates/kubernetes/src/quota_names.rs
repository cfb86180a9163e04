//! Quotas on names that the API server never sees in a pod, since the webhook has rewritten them.

use crate::amounts::thousandths;
use crate::names::*;
use k8s_openapi::api::core::v1::{ResourceQuota, ResourceQuotaSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};

fn limits_of(quota: &ResourceQuota) -> impl Iterator<Item = (&String, &Quantity)> {
    quota.spec.iter().flat_map(|spec| spec.hard.iter().flatten())
}

fn resource_of(key: &str) -> &str {
    key.strip_prefix("requests.").or(key.strip_prefix("limits.")).unwrap_or(key)
}

/// Restates a quota on `gpuslice.io/memory` as one in blocks, which the API server can count.
pub fn companion_of(quota: &ResourceQuota) -> Option<ResourceQuota> {
    let sizes = limits_of(quota).filter(|(key, _)| resource_of(key) == MEMORY);
    let bytes = sizes.filter_map(|(_, size)| thousandths(&size.0)).min()? / 1000;
    let blocks = bytes / (BLOCK_MIB << 20);
    let hard = [(format!("requests.{BLOCKS}"), Quantity(blocks.to_string()))];
    let metadata = ObjectMeta {
        name: Some(format!("{:.240}-in-blocks", quota.name_any())),
        namespace: quota.namespace(),
        labels: Some([(COMPANION.into(), "true".into())].into()),
        owner_references: quota.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let spec = ResourceQuotaSpec { hard: Some(hard.into()), ..quota.spec.clone()? };
    Some(ResourceQuota { metadata, spec: Some(spec), status: None })
}

/// Describes each of the quota's limits that slices would get past.
pub fn uncounted_limits(quota: &ResourceQuota) -> Vec<String> {
    let in_blocks = format!("requests.{BLOCKS}");
    let limits_memory = limits_of(quota).any(|(key, _)| *key == in_blocks || resource_of(key) == MEMORY);
    let problem = |(key, size): (&String, &Quantity)| {
        let resource = resource_of(key);
        let is_request = key.starts_with("requests.");
        let is_rewritten = HAMI_RESOURCES.contains(&resource) || VGPU_RESOURCES.contains(&resource);
        let problem = match resource {
            MEMORY
                if thousandths(&size.0).is_none_or(|size| (1..BLOCK_MIB << 20).contains(&(size / 1000))) =>
            {
                "is no size that a slice could have; give one with its unit, such as 40Gi".into()
            }
            BLOCKS | CORES | GPUS if !is_request => format!("counts nothing; write requests.{resource}"),
            MEMORY | BLOCKS | CORES | SLICES if is_request || resource == MEMORY => return None,
            GPUS if !limits_memory => format!("counts only whole cards; add requests.{MEMORY} for slices"),
            HAMI_CORES | VGPU_CORES => format!("counts no slice; write requests.{CORES}"),
            _ if is_rewritten || resource.starts_with("gpuslice.io/") => {
                format!("counts no slice; write requests.{MEMORY}")
            }
            _ => return None,
        };
        Some(format!("{key} {problem}"))
    };
    limits_of(quota).filter_map(problem).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    fn quota(key: &str, amount: &str) -> ResourceQuota {
        from_value(
            json!({"metadata": {"name": "q"}, "spec": {"hard": {key: amount}, "scopes": ["Terminating"]}}),
        )
        .unwrap()
    }

    #[test]
    fn a_size_becomes_whole_blocks_in_the_same_scope() {
        for (key, size, blocks) in [("requests.", "4Gi", "32"), ("limits.", "4G", "29"), ("", "0", "0")] {
            let companion = companion_of(&quota(&format!("{key}{MEMORY}"), size)).unwrap();
            assert_eq!(companion.spec, quota(&format!("requests.{BLOCKS}"), blocks).spec);
            assert_eq!(companion_of(&companion), None);
        }
    }

    #[test]
    fn only_limits_that_slices_get_past_are_named() {
        for (key, amount, is_named) in [
            ("requests.gpuslice.io/memory", "4Gi", false),
            ("requests.gpuslice.io/memory", "4096", true),
            ("requests.gpuslice.io/mem", "4Gi", true),
            ("requests.volcano.sh/gpu-mem.128Mi", "4", false),
            ("limits.volcano.sh/gpu-mem.128Mi", "4", true),
            ("limits.nvidia.com/gpumem", "4", true),
            ("requests.nvidia.com/gpu", "4", true),
            ("requests.memory", "4Gi", false),
        ] {
            assert_eq!(uncounted_limits(&quota(key, amount)).len(), usize::from(is_named), "{key}");
        }
    }
}
