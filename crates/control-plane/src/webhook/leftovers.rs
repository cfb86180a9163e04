//! Takes out of an object what gpuslice wrote for an earlier one, or for a request that is gone. No I/O.

use crate::webhook::mutation::{parts_of, remove_annotation, set_resource};
use gpuslice_kubernetes::{Conversions, Pools, annotation, containers, count, names::*};
use serde_json::Value;
use std::collections::BTreeMap;

/// For a new pod that is a copy of an admitted one, as `kubectl debug --copy-to` and backups make them.
/// The copy may have lost its annotations and labels.
pub fn reset_copy(pod: &mut Value) {
    remove_annotation(pod, GROWN);
    if remove_annotation(pod, CARDS).is_some() {
        remove_annotation(pod, RESIZE);
    }
    let Some((metadata, spec)) = parts_of(pod) else { return };
    if spec.scheduler_name.as_deref() != Some(SCHEDULER) || annotation(&metadata, CONVERTED).is_some() {
        return;
    }
    for (list, index, container) in containers(&spec) {
        let [gpus, cores, cards] = [GPUS, CORES, SLICES].map(|resource| count(container, resource));
        if gpus > 0 && cores == 100 * gpus {
            [BLOCKS, CORES]
                .iter()
                .for_each(|charge| set_resource(&mut pod["spec"][list][index], &[], charge, 0));
        } else if cards > 1 && pod["metadata"]["labels"][CARD_COUNT].is_null() {
            pod["metadata"]["labels"][CARD_COUNT] = cards.to_string().into();
        }
    }
}

/// A fraction in a template becomes blocks, and leaves `nvidia.com/gpu: 0` behind. An apply without the
/// fraction removes that key, which it knows, and not the blocks, which it does not.
/// `applied` is the template as it was typed, where that is known.
pub fn drop_removed_fractions(old: &Value, template: &mut Value, applied: Option<&Value>) {
    let Some(((_, before), (metadata, spec))) = parts_of(old).zip(parts_of(template)) else { return };
    let Some(Ok(mut conversions)) = annotation(&metadata, CONVERTED).map(serde_json::from_str::<Conversions>)
    else {
        return;
    };
    // A rollback may bring a template from before there were markers.
    if annotation(&metadata, MARKED).is_none() {
        return;
    }
    let typed = applied.and_then(parts_of).map(|(_, spec)| spec).unwrap_or_default();
    let is_typed =
        |name: &str| containers(&typed).any(|(.., own)| own.name == name && count(own, BLOCKS) > 0);
    let has_key = |spec, name: &str| {
        let own = containers(spec).filter(|(.., container)| container.name == name);
        own.filter_map(|(.., container)| container.resources.as_ref()?.limits.as_ref())
            .any(|limits| limits.contains_key(GPUS))
    };
    let earlier = conversions.len();
    for (list, index, container) in containers(&spec) {
        let is_removed = has_key(&before, &container.name) && !has_key(&spec, &container.name);
        let conversion = is_removed.then(|| conversions.remove(&container.name)).flatten();
        if conversion.is_some_and(|conversion| {
            conversion.blocks == count(container, BLOCKS) && !is_typed(&container.name)
        }) {
            set_resource(&mut template["spec"][list][index], &[], BLOCKS, 0);
        }
    }
    match conversions.len() {
        0 => _ = [CONVERTED, MARKED].map(|name| remove_annotation(template, name)),
        left if left < earlier => {
            template["metadata"]["annotations"][CONVERTED] = serde_json::json!(conversions).to_string().into()
        }
        _ => {}
    }
}

/// Whether the templates differ only by that key, which is no reason to roll their pods.
pub fn differs_only_by_markers(old: &Value, new: &Value) -> bool {
    let (mut bare, Some((_, spec))) = (new.clone(), parts_of(new)) else { return false };
    for (list, index, container) in containers(&spec) {
        let own = &mut bare["spec"][list][index];
        if own.pointer("/resources/limits").is_some_and(|limits| limits[GPUS] == "0")
            && count(container, BLOCKS) > 0
        {
            set_resource(own, &[], GPUS, 0);
        }
    }
    remove_annotation(&mut bare, MARKED);
    bare == *old
}

/// For the pools' ConfigMap. Returns the warnings.
pub fn drop_lapsed_changes(old: &Value, new: &mut Value) -> anyhow::Result<Vec<String>> {
    let [before, mut data] = [old, new].map(|map| {
        serde_json::from_value::<BTreeMap<String, String>>(map["data"].clone()).unwrap_or_default()
    });
    // The webhook may have missed the update at which one lapsed.
    for (key, _) in Pools::read(&before).map(|pools| pools.lapsed(&before)).unwrap_or_default() {
        data.retain(|own, text| own != key || *text != before[key]);
    }
    let lapsed =
        Vec::from_iter(Pools::read(&data)?.lapsed(&data).into_iter().map(|(key, pool)| (key.clone(), pool)));
    lapsed.iter().for_each(|(key, _)| _ = data.remove(key));
    new["data"] = serde_json::json!(data);
    Ok(lapsed
        .iter()
        .map(|(_, pool)| format!("the values for pool {pool} replace what `gpuslice pool` had set"))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::webhook::mutation::Workload;
    use serde_json::json;

    fn template(limits: &Value) -> Value {
        json!({"metadata": {"annotations": {}}, "spec": {"containers": [{"name": "gpu", "resources": {"limits": limits}}]}})
    }

    fn admitted(mut template: Value) -> Value {
        if let Some(workload) = Workload::read(parts_of(&template).unwrap()).unwrap() {
            workload.admit_template(&mut template).unwrap();
        }
        template
    }

    #[test]
    fn a_later_apply_wins_over_what_was_converted() {
        let old = admitted(template(&json!({GPUS: "500m"})));
        let manifests = [
            (GPUS, "250m"),
            (GPUS, "1"),
            (BLOCKS, "40"),
            (BLOCKS, "56"),
            (HAMI_MEMORY, "3000"),
            (MEMORY, "4Gi"),
            ("cpu", "1"),
        ];
        for (resource, amount) in manifests {
            let mut applied = old.clone();
            set_resource(&mut applied["spec"]["containers"][0], &[], GPUS, 0);
            applied["spec"]["containers"][0]["resources"]["limits"][resource] = amount.into();
            drop_removed_fractions(&old, &mut applied, Some(&template(&json!({resource: amount}))));
            assert_eq!(admitted(applied), admitted(template(&json!({resource: amount}))));
        }
    }

    #[test]
    fn another_containers_blocks_keep_no_fraction_alive() {
        let side = json!({"name": "side", "resources": {"limits": {BLOCKS: "8"}}});
        let [old, typed] = [json!({GPUS: "500m"}), json!({})].map(|limits| {
            let mut both = template(&limits);
            both["spec"]["containers"].as_array_mut().unwrap().push(side.clone());
            admitted(both)
        });
        let mut applied = old.clone();
        set_resource(&mut applied["spec"]["containers"][0], &[], GPUS, 0);
        drop_removed_fractions(&old, &mut applied, Some(&typed));
        assert_eq!(applied, typed);
    }

    #[test]
    fn a_template_that_the_first_release_stored_keeps_its_slice_and_does_not_roll() {
        let new = admitted(template(&json!({GPUS: "500m"})));
        let mut stored = new.clone();
        set_resource(&mut stored["spec"]["containers"][0], &[], GPUS, 0);
        remove_annotation(&mut stored, MARKED);
        for before in [&stored, &new] {
            let mut rolled_back = stored.clone();
            drop_removed_fractions(before, &mut rolled_back, None);
            assert_eq!(admitted(rolled_back), stored);
        }
        assert!(differs_only_by_markers(&stored, &new));
        assert!(!differs_only_by_markers(&stored, &admitted(template(&json!({GPUS: "250m"})))));
    }
}
