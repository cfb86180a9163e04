//! The size that a running pod's annotation asks for.

use crate::annotations::annotation;
use crate::demand::{Demand, Need};
use crate::instances::Hardware;
use crate::names::RESIZE;
use crate::request::{BadRequest, Want};
use gpuslice_allocation::{Memory, Role, Share};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::collections::BTreeMap;

/// A container's new size and share on each of its cards. A field that is None stays as the resources say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Resize {
    pub mib: Option<u64>,
    /// `Some(None)` takes the share away.
    pub core: Option<Option<Share>>,
}

impl Need {
    pub fn may_be_resized(&self) -> bool {
        self.want != Want::Whole && self.hardware != Hardware::Instance && self.role != Role::Init
    }
}

/// Reads the pod's annotation for resizing. The result is by container name.
pub fn resizes(metadata: &ObjectMeta, demand: &Demand) -> Result<BTreeMap<String, Resize>, BadRequest> {
    let refuse = |problem: &str| BadRequest::in_annotation(RESIZE, problem);
    let unreadable = || {
        refuse(
            "write it as memory=8Gi, core=40; with several containers, put container=NAME before each one's",
        )
    };
    let names: Vec<&str> =
        demand.needs.iter().filter(|need| need.may_be_resized()).map(|need| &*need.container).collect();
    let mut resizes = BTreeMap::<String, Resize>::new();
    // A pod with a single resizable container need not name it.
    let mut container = if names.len() == 1 { Some(names[0]) } else { None };
    let settings = annotation(metadata, RESIZE).unwrap_or_default().split([',', ';', '\n']);
    for setting in settings.filter(|setting| !setting.trim().is_empty()) {
        if names.is_empty() {
            return Err(refuse(
                "whole cards, isolated slices and init containers cannot be resized; remove this",
            ));
        }
        let (key, value) = setting.split_once('=').ok_or_else(unreadable)?;
        let key = key.trim().to_lowercase();
        let value = value.trim();
        if key == "container" {
            container = names.iter().copied().find(|name| *name == value);
            if container.is_none() {
                return Err(refuse(&format!("{value:?} has no slice; name one of {}", names.join(", "))));
            }
            continue;
        }
        let resize = resizes.entry(container.ok_or_else(unreadable)?.into()).or_default();
        match &*key {
            "memory" => match value.parse() {
                Ok(Memory::Amount(bytes)) => resize.mib = Some(bytes.0 >> 20),
                _ => return Err(refuse("give the memory with a unit, such as memory=8Gi")),
            },
            "core" if value.eq_ignore_ascii_case("none") => resize.core = Some(None),
            "core" => {
                let core = value.parse().map_err(|_| refuse("give a core from 1 to 100, or none"))?;
                resize.core = Some(Some(core));
            }
            _ => return Err(unreadable()),
        }
    }
    Ok(resizes)
}
