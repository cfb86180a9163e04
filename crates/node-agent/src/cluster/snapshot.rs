//! `cluster.json`: what the API server last said, for an agent that starts while it is out of reach.

use anyhow::Result;
use gpuslice_abi::FORMAT_VERSION;
use gpuslice_daemon::{read_stored, write_durably};
use gpuslice_kubernetes::Pool;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use std::collections::BTreeMap;
use std::path::Path;

pub const FILE: &str = "cluster.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub version: u32,
    pub pool: Option<Pool>,
    /// Whether any pod or claim had cards here.
    pub has_pods: bool,
    /// This is None until the API server has answered.
    pub objects: Option<Objects>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Objects {
    pub node_labels: BTreeMap<String, String>,
    pub speaks_volcano: bool,
    /// The pods that ask for cards by resources.
    pub pods: Vec<Pod>,
    pub namespaces: BTreeMap<String, Namespace>,
}

/// The first release kept the pool beside the pods' cards.
#[derive(Deserialize)]
struct InPodsFile {
    pool: Option<Pool>,
    pods: BTreeMap<String, IgnoredAny>,
}

impl Snapshot {
    /// The first release's pool can be read only before the daemon starts, which rewrites `pods.json` without
    /// it.
    pub fn load(home: &Path) -> Result<Self> {
        if let Some(snapshot) = read_stored(&home.join(FILE))? {
            return Ok(snapshot);
        }
        let Some(InPodsFile { pool, pods }) = read_stored(&home.join("pods.json"))? else {
            return Ok(Self::default());
        };
        let pool = pool.filter(|pool| !pool.name.is_empty());
        let snapshot = Self { version: FORMAT_VERSION, pool, has_pods: !pods.is_empty(), objects: None };
        // If this fails, the first pass that has the API server's answers writes the file.
        let _ = snapshot.save(home);
        Ok(snapshot)
    }

    fn save(&self, home: &Path) -> Result<()> {
        Ok(write_durably(&home.join(FILE), self, 0o600)?)
    }
}
