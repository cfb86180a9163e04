//! The webhook's part in an update of a pod that exists already. No I/O.

use crate::webhook::mutation::{Workload, parts_of, remove_resource};
use gpuslice_kubernetes::{BadRequest, Demand, Need, Want, containers, names::*};
use serde_json::Value;

/// These annotations decide what a pod is granted, and so must not change once it has been admitted.
const FIXED_ANNOTATIONS: [&str; 6] = [CARDS, CONVERTED, GROWN, ISOLATED, PRIORITY, SUSPENDABLE];

/// Whether an update asks for the same as before. A share that it leaves out may have been assigned by the
/// webhook.
fn asks_the_same(old: &Need, new: &Need) -> bool {
    (old.want == Want::Whole) == (new.want == Want::Whole)
        && old.want.size() == new.want.size()
        && old.cards == new.cards
        && (new.want.core().is_none() || new.want.core() == old.want.core())
}

/// Repeats the webhook's rewrites in an update of a pod. Applying a pod's manifest again brings back what was
/// rewritten, which the API server would refuse.
pub fn keep_rewrites(old: &Value, new: &mut Value) {
    let workload = |pod: &Value| {
        let (metadata, spec) = parts_of(pod)?;
        Some(Workload { demand: Demand::of(&metadata, &spec).ok()??, metadata, spec })
    };
    let Some(before) = workload(old) else { return };
    let Some(after) = workload(new) else { return };
    for (list, index, container) in containers(&after.spec) {
        let Some(old_need) = before.demand.need_of(&container.name) else { continue };
        let Some(new_need) = after.demand.need_of(&container.name) else { continue };
        if !asks_the_same(old_need, new_need) {
            continue;
        }
        let resources = &old["spec"][list][index]["resources"];
        for resource in [GPUS, MEMORY].into_iter().chain(HAMI_RESOURCES).chain(VGPU_RESOURCES) {
            if resources["limits"].get(resource).is_none() {
                remove_resource(&mut new["spec"][list][index], resource);
            }
        }
    }
    if old["spec"]["schedulerName"] == SCHEDULER {
        new["spec"]["schedulerName"] = SCHEDULER.into();
    }
    if before.spec.tolerations != after.spec.tolerations {
        after.tolerate(new);
    }
}

/// Whether the update was made from an older version of the pod. The API server will answer it with a
/// conflict, which the sender retries, unlike a refusal of ours.
pub fn is_stale(old: &Value, new: &Value) -> bool {
    // The API server reads the version as a number, and 0 asks for no check.
    let version = |pod: &Value| pod["metadata"]["resourceVersion"].as_str()?.parse::<u64>().ok();
    version(old).zip(version(new)).is_some_and(|(stored, read)| read != 0 && read != stored)
}

pub fn check_update(old: &Value, new: &Value) -> Result<(), BadRequest> {
    let has_changed =
        |name: &&str| old["metadata"]["annotations"][name] != new["metadata"]["annotations"][name];
    match FIXED_ANNOTATIONS.into_iter().chain(VGPU_MODES).find(has_changed) {
        Some(name) => {
            Err(BadRequest::in_annotation(name, "it cannot change once the pod exists; create a new pod"))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_update_is_stale_only_where_the_api_server_will_say_so() {
        let at = |version: &str| json!({"metadata": {"resourceVersion": version}});
        let verdicts = ["6", "7", "07", "0", "00", ""].map(|read| is_stale(&at("7"), &at(read)));
        assert_eq!(verdicts, [true, false, false, false, false, false]);
    }
}
