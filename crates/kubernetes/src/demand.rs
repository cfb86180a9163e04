//! A pod's request for cards, whatever its dialect.

use crate::amounts::{containers, count, named, named_profiles, names_any, ram_limit};
use crate::annotations::annotation;
use crate::dialects::{Asked, Conversions, Dialect, from_annotations, from_request, from_resources};
use crate::filters::Filters;
use crate::growth::kai_annotations;
use crate::instances::{Hardware, asks_isolation};
use crate::names::*;
use crate::request::{BadRequest, Size, Want};
use gpuslice_allocation::{Bytes, CardCount, Priority, Role, Share};
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::fmt;

/// The RAM that the shim wants free in a cgroup, beside the copy of a suspended slice.
const RAM_RESERVE: Bytes = Bytes::mib(128);

/// One container's request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Need {
    pub container: String,
    pub role: Role,
    pub want: Want,
    pub cards: u32,
    pub hardware: Hardware,
    pub dialect: Dialect,
    /// The blocks that the container's resources name, which is what a `ResourceQuota` sees.
    pub charged_blocks: u64,
    pub ram_limit: Option<Bytes>,
}

/// Whether a slice of this size could move to the RAM of a container with this limit.
pub fn ram_holds(limit: Bytes, slice: Bytes) -> bool {
    limit.saturating_sub(RAM_RESERVE) >= slice
}

impl Need {
    pub fn has_ram_for(&self, slice: Bytes) -> bool {
        self.ram_limit.is_none_or(|limit| ram_holds(limit, slice))
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Hardware::Profile(resource) = &self.hardware {
            return write!(f, "{} of {resource}", self.cards);
        }
        match self.want.size() {
            _ if self.want == Want::Whole && self.cards == 1 => return write!(f, "a whole card"),
            _ if self.want == Want::Whole => return write!(f, "{} whole cards", self.cards),
            Size::Mib(mib) => write!(f, "{}", Bytes::mib(mib)),
            Size::Thousandths(part) => write!(f, "{} of a card's memory", part as f64 / 1000.0),
        }?;
        if self.hardware == Hardware::Instance {
            return write!(f, " on a MIG instance of its own");
        }
        if let Some(core) = self.want.core() {
            write!(f, " and {core} of the time")?;
        }
        if self.cards > 1 { write!(f, " on each of {} cards", self.cards) } else { Ok(()) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    /// The containers' requests, in the order in which the kubelet admits them.
    pub needs: Vec<Need>,
    pub priority: Priority,
    pub suspendable: bool,
    pub spread_nodes: Option<bool>,
    pub spread_cards: Option<bool>,
    pub filters: Filters,
}

/// Whether the annotation `name` asks to spread or to pack. None where it asks for neither.
fn spread_by(metadata: &ObjectMeta, name: &str) -> Result<Option<bool>, BadRequest> {
    let Some(ways) = annotation(metadata, name) else { return Ok(None) };
    let mut spread = None;
    for way in ways.split(',') {
        match &*way.trim().to_lowercase() {
            "spread" => spread = Some(true),
            "binpack" => spread = Some(false),
            // With this word, HAMi asks for an unused card.
            "mutex" if name != PLACEMENT => spread = Some(true),
            // With these, HAMi asks to heed the links between cards, which gpuslice always does.
            "topology-aware" | "numa" if name != PLACEMENT => {}
            _ => return Err(BadRequest::in_annotation(name, "give binpack or spread")),
        }
    }
    Ok(spread)
}

/// The container's request for whole MIG instances, if it has one. `asked` is its request in any other
/// dialect. An error has the resource at fault, and the advice.
fn from_profiles(
    container: &Container,
    asked: Option<Asked>,
) -> Result<Option<(Asked, Hardware)>, (&str, String)> {
    let profiles = Vec::from_iter(named_profiles(container));
    match (&profiles[..], asked) {
        ([], _) => Ok(None),
        ([resource], None) => {
            let cards = u32::try_from(count(container, resource)).unwrap_or(u32::MAX);
            let asked = Asked { want: Want::Whole, cards, dialect: Dialect::Nvidia };
            Ok(Some((asked, Hardware::Profile(resource.to_string()))))
        }
        ([resource, ..], _) => {
            Err((resource, "it cannot go with another GPU resource; keep one way of asking".into()))
        }
    }
}

/// An isolated slice takes all of its instance's time, which keeps others off it.
fn on_hardware(asked: Asked, is_isolated: bool) -> Result<(Asked, Hardware), BadRequest> {
    match asked.want {
        Want::Slice { .. } if is_isolated && asked.cards > 1 => Err(BadRequest::in_annotation(
            ISOLATED,
            "a container can use only one MIG instance; ask for one card",
        )),
        Want::Slice { size, .. } if is_isolated => {
            let want = Want::Slice { size, core: Share::try_from(100).ok() };
            Ok((Asked { want, ..asked }, Hardware::Instance))
        }
        want => Ok((asked, Hardware::for_plain(want, asked.cards))),
    }
}

fn priority_of(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Priority, BadRequest> {
    match annotation(metadata, PRIORITY) {
        Some(text) => text.parse().map_err(|problem| BadRequest::in_annotation(PRIORITY, problem)),
        // In HAMi, the priority 0 is the high one.
        None if containers(spec).any(|(.., container)| named(container, HAMI_PRIORITY) == Ok(Some(0))) => {
            Ok(Priority::High)
        }
        None => Ok(Priority::Normal),
    }
}

fn is_suspendable(metadata: &ObjectMeta) -> Result<bool, BadRequest> {
    let text = annotation(metadata, SUSPENDABLE).unwrap_or("false").to_lowercase();
    text.parse().map_err(|_| BadRequest::in_annotation(SUSPENDABLE, "give \"true\" or \"false\""))
}

/// The number of cards over which the pod's label splits each container's totals.
fn card_count_of(metadata: &ObjectMeta) -> Result<Option<CardCount>, BadRequest> {
    let label = metadata.labels.as_ref().and_then(|labels| labels.get(CARD_COUNT));
    label.map(|text| text.parse::<CardCount>()).transpose().map_err(|problem| BadRequest {
        field: format!("metadata.labels[{CARD_COUNT}]"),
        problem: problem.to_string(),
    })
}

fn needs_of(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Vec<Need>, BadRequest> {
    let split = card_count_of(metadata)?;
    let conversions = annotation(metadata, CONVERTED).map(serde_json::from_str::<Conversions>).transpose();
    let conversions = conversions
        .map_err(|_| BadRequest::in_annotation(CONVERTED, "gpuslice sets this; remove it"))?
        .unwrap_or_default();
    // Anyone may change KAI's annotations later, so they are ignored once the webhook has converted them.
    let annotated = if conversions.is_empty() { from_annotations(metadata, spec)? } else { None };
    let is_isolated = asks_isolation(metadata)?;
    let mut needs = Vec::new();
    for (list, index, container) in containers(spec) {
        let in_resources = |(resource, problem): (&str, String)| BadRequest {
            field: format!("spec.{list}[{index}].resources.limits[{resource}]"),
            problem,
        };
        let asked =
            from_resources(container, split, conversions.get(&container.name)).map_err(in_resources)?;
        let asked = match (asked, annotated.filter(|(name, _)| *name == container.name)) {
            (Some(_), Some(_)) => {
                let name =
                    if annotation(metadata, KAI_FRACTION).is_some() { KAI_FRACTION } else { KAI_MEMORY };
                let problem = format!("{} names GPU resources too; keep one way of asking", container.name);
                return Err(BadRequest::in_annotation(name, problem));
            }
            (None, None) if conversions.is_empty() => from_request(metadata, &container.name)?,
            (asked, annotated) => asked.or(annotated.map(|(_, asked)| asked)),
        };
        let role = match container.restart_policy.as_deref() {
            _ if list == "containers" => Role::Main,
            Some("Always") => Role::Sidecar,
            _ => Role::Init,
        };
        let asked = match from_profiles(container, asked).map_err(in_resources)? {
            None => asked.map(|asked| on_hardware(asked, is_isolated)).transpose()?,
            of_profile => of_profile,
        };
        let Some((Asked { want, cards, dialect }, hardware)) = asked else { continue };
        needs.push(Need {
            container: container.name.clone(),
            role,
            want,
            cards,
            hardware,
            dialect,
            charged_blocks: count(container, BLOCKS),
            ram_limit: ram_limit(spec, container).map(Bytes),
        });
    }
    Ok(needs)
}

impl Demand {
    /// Returns None for a pod that asks for no GPU, whatever its other annotations say.
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Option<Self>, BadRequest> {
        let resources =
            [&[GPUS, BLOCKS, CORES, MEMORY, HAMI_MEMORY, HAMI_PERCENT, HAMI_CORES][..], &VGPU_RESOURCES];
        let names_gpu = resources.iter().any(|resources| names_any(spec, resources))
            || containers(spec).any(|(.., container)| !named_profiles(container).is_empty());
        if !names_gpu && !Self::is_annotated(metadata) {
            return Ok(None);
        }
        let spread = spread_by(metadata, PLACEMENT)?;
        let demand = Self {
            needs: needs_of(metadata, spec)?,
            priority: priority_of(metadata, spec)?,
            suspendable: is_suspendable(metadata)?,
            spread_nodes: spread.or(spread_by(metadata, "hami.io/node-scheduler-policy")?),
            spread_cards: spread.or(spread_by(metadata, "hami.io/gpu-scheduler-policy")?),
            filters: Filters::of(metadata),
        };
        Ok(Some(demand).filter(|demand| !demand.needs.is_empty()))
    }

    /// Whether the pod asks for a GPU through annotations, as in KAI.
    pub fn is_annotated(metadata: &ObjectMeta) -> bool {
        [KAI_FRACTION, KAI_MEMORY].iter().any(|name| annotation(metadata, name).is_some())
            || kai_annotations(metadata).next().is_some()
    }

    /// Whether the pod wants the container's slice to be suspendable, and a slice of this size can be.
    pub fn wishes_suspendable(&self, need: &Need, slice: Bytes) -> bool {
        self.suspendable && need.cards == 1 && !need.want.is_exclusive() && need.has_ram_for(slice)
    }

    pub fn need_of(&self, container: &str) -> Option<&Need> {
        self.needs.iter().find(|need| need.container == container)
    }

    pub fn has_slices(&self) -> bool {
        self.needs.iter().any(|need| need.want != Want::Whole)
    }
}
