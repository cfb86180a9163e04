//! Which cards a pod's annotations allow.

use crate::annotations::annotation;
use crate::names::{EXCLUDED_MODELS, EXCLUDED_UUIDS, MODELS, UUIDS};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Match {
    /// An entry must match whole words of the model, so that "A10" does not take an A100.
    ModelWords,
    /// An entry may match any part of the model, as in HAMi and Volcano.
    ModelPart,
    Uuid,
}

/// The annotation that allows cards, and the one that excludes them.
const ANNOTATIONS: [(&str, &str, Match); 5] = [
    (MODELS, EXCLUDED_MODELS, Match::ModelWords),
    (UUIDS, EXCLUDED_UUIDS, Match::Uuid),
    ("nvidia.com/use-gputype", "nvidia.com/nouse-gputype", Match::ModelPart),
    ("nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid", Match::Uuid),
    ("volcano.sh/vgpu-use-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid", Match::Uuid),
];

#[derive(Debug, Clone, PartialEq, Eq)]
struct Filter {
    entries: Vec<String>,
    by: Match,
    excludes: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filters(Vec<Filter>);

fn plain(text: &str) -> String {
    text.trim().to_lowercase().replace(['-', '_'], " ")
}

impl Filters {
    pub fn of(metadata: &ObjectMeta) -> Self {
        let filter = |name, by, excludes| {
            let entries =
                annotation(metadata, name)?.split([',', '\n']).map(plain).filter(|entry| !entry.is_empty());
            Some(Filter { entries: entries.collect(), by, excludes })
                .filter(|filter| !filter.entries.is_empty())
        };
        let all = ANNOTATIONS.iter().flat_map(|&(allowing, excluding, by)| {
            [filter(allowing, by, false), filter(excluding, by, true)]
        });
        Self(all.flatten().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn accept(&self, model: &str, uuid: &str) -> bool {
        self.0.iter().all(|Filter { entries, by, excludes }| {
            let matches = |entry: &String| match by {
                Match::ModelWords => format!(" {} ", plain(model)).contains(&format!(" {entry} ")),
                // HAMi and Volcano put the maker's name before the model.
                Match::ModelPart => format!("nvidia {}", plain(model)).contains(entry),
                Match::Uuid => plain(uuid) == *entry,
            };
            entries.iter().any(matches) != *excludes
        })
    }
}
