//! MIG instances in a cluster: their resources, and which requests they serve.

use crate::annotations::annotation;
use crate::names::{GPUS, ISOLATED, MIG_PREFIX, VGPU_COUNT, VGPU_MODES};
use crate::request::{BadRequest, Size, Want};
use gpuslice_allocation::Card;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// The kind of card that a container can be put on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hardware {
    RealCard,
    CardOrInstance,
    /// The smallest instance that has the memory.
    Instance,
    /// The instances that are offered under this resource.
    Profile(String),
}

impl Hardware {
    /// The hardware for a request that is not isolated. Only a size in MiB on one card can go to an instance:
    /// a fraction means that of a real card, and a process can use no other card beside an instance.
    pub fn for_plain(want: Want, cards: u32) -> Self {
        match want {
            Want::Slice { size: Size::Mib(_), .. } if cards == 1 => Self::CardOrInstance,
            _ => Self::RealCard,
        }
    }

    pub fn includes(&self, card: &Card) -> bool {
        match self {
            Self::RealCard => !card.load.is_instance,
            Self::CardOrInstance => true,
            Self::Instance => card.load.is_instance,
            Self::Profile(resource) => whole_resource(card) == *resource,
        }
    }
}

/// The MIG profile in a model's name, such as "1g.10gb" in "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
pub fn profile_of(model: &str) -> Option<&str> {
    model.split_once("MIG ").map(|(_, profile)| profile.trim())
}

/// The resource under which the card is offered whole, as NVIDIA's plugin names it.
pub fn whole_resource(card: &Card) -> String {
    match profile_of(&card.model).filter(|_| card.load.is_instance) {
        Some(profile) => format!("{MIG_PREFIX}{}", profile.replace('+', ".")),
        None => GPUS.into(),
    }
}

pub fn is_whole_resource(resource: &str) -> bool {
    resource == GPUS || resource.starts_with(MIG_PREFIX)
}

/// Whether the kubelet's ids of this resource stand for cards, whichever plugin offers it.
pub fn is_card_resource(resource: &str) -> bool {
    is_whole_resource(resource) || resource == VGPU_COUNT
}

/// Whether each of the pod's slices is to have an instance to itself.
pub fn asks_isolation(metadata: &ObjectMeta) -> Result<bool, BadRequest> {
    let own = annotation(metadata, ISOLATED).unwrap_or("false").to_lowercase();
    let mut is_isolated =
        own.parse().map_err(|_| BadRequest::in_annotation(ISOLATED, "give \"true\" or \"false\""))?;
    for name in VGPU_MODES {
        match annotation(metadata, name).map(str::to_lowercase).as_deref() {
            None | Some("hami-core") => {}
            Some("mig") => is_isolated = true,
            Some(_) => {
                return Err(BadRequest::in_annotation(name, "give mig, or remove this; pods get no MPS"));
            }
        }
    }
    Ok(is_isolated)
}
