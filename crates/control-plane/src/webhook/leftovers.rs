//! Removes from an object what gpuslice wrote for an earlier object, or for a request that is gone. No I/O.

use crate::webhook::mutation::{parts_of, remove_annotation, remove_resource};
use gpuslice_kubernetes::{Conversions, Pools, annotation, containers, count, names::*};
use serde_json::Value;
use std::collections::BTreeMap;

/// Cleans a new pod that is a copy of an admitted one, as `kubectl debug --copy-to` and backups make them.
/// The copy may have lost its annotations and labels.
pub fn reset_copy(pod: &mut Value) {
    remove_annotation(pod, GROWN);
    let had_cards = remove_annotation(pod, CARDS).is_some();
    if had_cards {
        remove_annotation(pod, RESIZE);
    }
    let Some((metadata, spec)) = parts_of(pod) else { return };
    if spec.scheduler_name.as_deref() != Some(SCHEDULER) || annotation(&metadata, CONVERTED).is_some() {
        return;
    }
    for (list, index, container) in containers(&spec) {
        let [gpus, cores, cards] = [GPUS, CORES, SLICES].map(|resource| count(container, resource));
        if gpus > 0 && cores == 100 * gpus {
            // The container has whole cards, and names blocks and cores only for a quota.
            remove_resource(&mut pod["spec"][list][index], BLOCKS);
            remove_resource(&mut pod["spec"][list][index], CORES);
        } else if cards > 1 && pod["metadata"]["labels"][CARD_COUNT].is_null() {
            pod["metadata"]["labels"][CARD_COUNT] = cards.to_string().into();
        }
    }
}

/// Removes the blocks of each fraction that an update has taken out of a template.
///
/// A fraction in a template becomes blocks, and leaves `nvidia.com/gpu: 0` behind as a marker. An apply
/// without the fraction removes that key, but not the blocks, since it never wrote those. `applied` is the
/// template as it was typed, where that is known.
pub fn drop_removed_fractions(old: &Value, template: &mut Value, applied: Option<&Value>) {
    let Some((_, before)) = parts_of(old) else { return };
    let Some((metadata, spec)) = parts_of(template) else { return };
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
    let has_marker = |spec, name: &str| {
        let own = containers(spec).filter(|(.., container)| container.name == name);
        own.filter_map(|(.., container)| container.resources.as_ref()?.limits.as_ref())
            .any(|limits| limits.contains_key(GPUS))
    };
    let earlier = conversions.len();
    for (list, index, container) in containers(&spec) {
        let is_removed = has_marker(&before, &container.name) && !has_marker(&spec, &container.name);
        if !is_removed {
            continue;
        }
        let Some(conversion) = conversions.remove(&container.name) else { continue };
        if conversion.blocks == count(container, BLOCKS) && !is_typed(&container.name) {
            remove_resource(&mut template["spec"][list][index], BLOCKS);
        }
    }
    if conversions.is_empty() {
        remove_annotation(template, CONVERTED);
        remove_annotation(template, MARKED);
    } else if conversions.len() < earlier {
        template["metadata"]["annotations"][CONVERTED] = serde_json::json!(conversions).to_string().into();
    }
}

/// Whether `new` only adds the markers of converted fractions to `old`. That is no reason to roll the pods.
pub fn differs_only_by_markers(old: &Value, new: &Value) -> bool {
    let Some((_, spec)) = parts_of(new) else { return false };
    let mut bare = new.clone();
    for (list, index, container) in containers(&spec) {
        let own = &mut bare["spec"][list][index];
        if own.pointer("/resources/limits").is_some_and(|limits| limits[GPUS] == "0")
            && count(container, BLOCKS) > 0
        {
            remove_resource(own, GPUS);
        }
    }
    remove_annotation(&mut bare, MARKED);
    bare == *old
}

/// Removes the changes that have lapsed from an update of the pools' ConfigMap. Returns the warnings.
pub fn drop_lapsed_changes(old: &Value, new: &mut Value) -> anyhow::Result<Vec<String>> {
    let data_of = |map: &Value| {
        serde_json::from_value::<BTreeMap<String, String>>(map["data"].clone()).unwrap_or_default()
    };
    let before = data_of(old);
    let mut data = data_of(new);
    // The webhook may have missed the update at which a change lapsed.
    let lapsed_earlier = Pools::read(&before).map(|pools| pools.lapsed(&before)).unwrap_or_default();
    for (key, _) in lapsed_earlier {
        if data.get(key) == before.get(key) {
            data.remove(key);
        }
    }
    let pools = Pools::read(&data)?;
    let lapsed = Vec::from_iter(pools.lapsed(&data).into_iter().map(|(key, pool)| (key.clone(), pool)));
    let mut warnings = Vec::new();
    for (key, pool) in lapsed {
        data.remove(&key);
        warnings.push(format!("the values for pool {pool} replace what `gpuslice pool` had set"));
    }
    new["data"] = serde_json::json!(data);
    Ok(warnings)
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
            remove_resource(&mut applied["spec"]["containers"][0], GPUS);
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
        remove_resource(&mut applied["spec"]["containers"][0], GPUS);
        drop_removed_fractions(&old, &mut applied, Some(&typed));
        assert_eq!(applied, typed);
    }

    #[test]
    fn a_template_that_the_first_release_stored_keeps_its_slice_and_does_not_roll() {
        let new = admitted(template(&json!({GPUS: "500m"})));
        let mut stored = new.clone();
        remove_resource(&mut stored["spec"]["containers"][0], GPUS);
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
