//! The ways in which a container asks for a GPU.

use crate::amounts::{containers, named, named_profiles, thousandths};
use crate::annotations::annotation;
use crate::growth::kai_request;
use crate::names::*;
use crate::request::{BadRequest, Size, Want};
use gpuslice_allocation::{CardCount, Memory, Share};
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const MOST_MIB: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Xgpu,
    /// `nvidia.com/gpu` alone: a fraction, or whole cards.
    Nvidia,
    Hami,
    Kai,
    Volcano,
    /// A size with its unit.
    Sized,
    /// A request in another dialect, which the webhook has rewritten into xGPU's resources.
    Converted,
}

/// The amounts that the webhook wrote into a container's resources. A conversion counts only while the
/// resources still have these amounts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conversion {
    /// The size that was asked of each card is in this field or in `mib`. With neither, the resources
    /// only serve a quota.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thousandths: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mib: Option<u64>,
    /// The number of cards, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cards: Option<u32>,
    pub blocks: u64,
    pub cores: u64,
}

/// The conversions by container name.
pub type Conversions = BTreeMap<String, Conversion>;

#[derive(Debug, Clone, Copy)]
pub struct Asked {
    pub want: Want,
    pub cards: u32,
    pub dialect: Dialect,
}

/// The resource at fault, and the advice for the user.
type Problem = (&'static str, String);

fn slice(size: Size, core: u64, cards: u32, dialect: Dialect) -> Asked {
    Asked {
        want: Want::Slice {
            size,
            core: u32::try_from(core).ok().and_then(|core| Share::try_from(core).ok()),
        },
        cards,
        dialect,
    }
}

fn whole_number(container: &Container, resource: &'static str) -> Result<Option<u64>, Problem> {
    match named(container, resource).map_err(|problem| (resource, problem))? {
        Some(amount) if amount % 1000 != 0 => Err((resource, "give a whole number".into())),
        amount => Ok(amount.map(|amount| amount / 1000)),
    }
}

impl Conversion {
    fn asked(self) -> Option<Asked> {
        let cards = CardCount::try_from(self.cards.unwrap_or(1)).ok()?.get();
        let size = self.mib.map(Size::Mib).or(self.thousandths.map(Size::Thousandths))?;
        let core = self.cores / u64::from(cards);
        let is_sound = match size {
            Size::Mib(mib) => {
                (1..=MOST_MIB).contains(&mib) && mib.div_ceil(BLOCK_MIB) * u64::from(cards) <= self.blocks
            }
            Size::Thousandths(part) => (1..=1000).contains(&part),
        };
        (is_sound && core <= 100).then(|| slice(size, core, cards, Dialect::Converted))
    }
}

/// Reads a request in xGPU's resources. `blocks` and `cores` are totals over all cards.
fn in_xgpu(blocks: u64, cores: u64, split: Option<CardCount>) -> Result<Asked, Problem> {
    let cards = u64::from(split.map_or(1, CardCount::get));
    let uneven = [(BLOCKS, blocks), (CORES, cores)].into_iter().find(|(_, total)| total % cards != 0);
    match uneven {
        _ if blocks == 0 => Err((CORES, format!("cores need memory too; add {BLOCKS}"))),
        _ if blocks / cards > MOST_MIB / BLOCK_MIB => Err((
            BLOCKS,
            "no card is that large; give a count of 128 MiB blocks, such as 40 for 5 GiB".into(),
        )),
        _ if cores > 100 * cards => Err((
            CORES,
            format!(
                "{cores} is more than 100 a card; ask for less, or for more cards with the label {CARD_COUNT}"
            ),
        )),
        Some((resource, total)) => Err((
            resource,
            format!("{total} does not divide over {cards} cards; ask for {}", total.next_multiple_of(cards)),
        )),
        None => Ok(slice(Size::Mib(blocks / cards * BLOCK_MIB), cores / cards, cards as u32, Dialect::Xgpu)),
    }
}

/// Reads a request for a size with its unit. As in xGPU, `bytes` and `cores` are totals over all cards.
fn in_bytes(bytes: u64, cores: u64, split: Option<CardCount>) -> Result<Asked, Problem> {
    let cards = split.map_or(1, CardCount::get);
    match bytes.div_ceil(u64::from(cards) << 20) {
        mib @ 2..=MOST_MIB => {
            let core = in_xgpu(cards.into(), cores, split)?.want.core();
            Ok(Asked { want: Want::Slice { size: Size::Mib(mib), core }, cards, dialect: Dialect::Sized })
        }
        _ => Err((MEMORY, "give a size with its unit, such as 4Gi".into())),
    }
}

fn in_nvidia(thousandths: u64) -> Result<Asked, Problem> {
    match thousandths {
        ..1000 => Ok(slice(Size::Thousandths(thousandths), 0, 1, Dialect::Nvidia)),
        _ if !thousandths.is_multiple_of(1000) => {
            Err((GPUS, "give a fraction below 1, or a whole number of cards".into()))
        }
        _ => Ok(Asked {
            want: Want::Whole,
            cards: u32::try_from(thousandths / 1000).unwrap_or(u32::MAX),
            dialect: Dialect::Nvidia,
        }),
    }
}

/// Reads a request in HAMi's or Volcano's resources, whose amounts are per card. `names` are the resources
/// for the count, the MiB, the percentage of memory and the cores.
fn per_card(
    container: &Container,
    names: [&'static str; 4],
    dialect: Dialect,
) -> Result<Option<Asked>, Problem> {
    let [count_name, mib_name, percent_name, cores_name] = names;
    let [count, mib, percent, cores] = names.map(|resource| whole_number(container, resource));
    let count = count?.unwrap_or(1);
    let cores = cores?;
    let size = match (mib?.unwrap_or(0), percent?.unwrap_or(0)) {
        (0, 0) => Size::Thousandths(1000),
        (0, percent @ ..=100) => Size::Thousandths(percent * 10),
        (0, _) => return Err((percent_name, "give a percentage up to 100".into())),
        (mib @ ..=MOST_MIB, _) => Size::Mib(mib),
        _ => {
            return Err((mib_name, "no card is that large; give MiB with no unit, such as 4096".into()));
        }
    };
    // In HAMi, all of the memory takes the card unless cores are given.
    let takes_card = dialect == Dialect::Hami && size == Size::Thousandths(1000);
    let cores = cores.unwrap_or(if takes_card { 100 } else { 0 });
    let cards = u32::try_from(count).unwrap_or(u32::MAX);
    if cards == 0 {
        return Ok(None);
    }
    if cores > 100 {
        return Err((cores_name, format!("{cores} is more than 100; it counts for each card")));
    }
    CardCount::try_from(cards).map_err(|problem| (count_name, problem.to_string()))?;
    Ok(Some(slice(size, cores, cards, dialect)))
}

/// Reads the container's request from its resources, in whichever dialect they are.
pub fn from_resources(
    container: &Container,
    split: Option<CardCount>,
    converted: Option<&Conversion>,
) -> Result<Option<Asked>, Problem> {
    let blocks = whole_number(container, BLOCKS)?.unwrap_or(0);
    let cores = whole_number(container, CORES)?.unwrap_or(0);
    let converted =
        converted.filter(|converted| blocks > 0 && converted.blocks == blocks && converted.cores == cores);
    let gpus = named(container, GPUS).map_err(|problem| (GPUS, problem))?.unwrap_or(0);
    let first_of = |resources: &[&'static str]| {
        resources.iter().copied().find(|resource| named(container, resource) != Ok(None))
    };
    let hami = first_of(&[HAMI_MEMORY, HAMI_PERCENT, HAMI_CORES]);
    let volcano = first_of(&VGPU_RESOURCES);
    let bytes = named(container, MEMORY).map_err(|problem| (MEMORY, problem))?.unwrap_or(0) / 1000;
    let is_xgpu = converted.is_none() && (blocks > 0 || (cores > 0 && bytes == 0));
    let xgpu = is_xgpu.then_some(if blocks > 0 { BLOCKS } else { CORES });
    // HAMi's dialect has `nvidia.com/gpu` as its count, so those two are one way of asking.
    let hami_or_nvidia = hami.or((gpus > 0).then_some(GPUS));
    let sized = (bytes > 0).then_some(MEMORY);
    let one_resource_per_dialect: Vec<&str> =
        [hami_or_nvidia, volcano, xgpu, sized].into_iter().flatten().collect();
    match one_resource_per_dialect[..] {
        [first, second, ..] => Err((first, format!("it cannot go with {second}; keep one way of asking"))),
        // The blocks of a container with whole MIG instances only serve a quota.
        [] if !named_profiles(container).is_empty() => Ok(None),
        [] => match converted {
            Some(converted) => converted
                .asked()
                .map(Some)
                .ok_or((BLOCKS, format!("it disagrees with {CONVERTED}; remove that"))),
            None => Ok(None),
        },
        _ if is_xgpu => in_xgpu(blocks, cores, split).map(Some),
        _ if bytes > 0 => in_bytes(bytes, cores, split).map(Some),
        [resource] if split.is_some() && converted.is_none() => Err((
            resource,
            format!("it cannot go with the label {CARD_COUNT}; remove that, or ask in {BLOCKS}"),
        )),
        _ if hami.is_some() => {
            per_card(container, [GPUS, HAMI_MEMORY, HAMI_PERCENT, HAMI_CORES], Dialect::Hami)
        }
        _ if volcano.is_some() => per_card(container, VGPU_RESOURCES, Dialect::Volcano),
        _ => in_nvidia(gpus).map(Some),
    }
}

fn kai_cards(metadata: &ObjectMeta) -> Result<CardCount, BadRequest> {
    let cards = annotation(metadata, KAI_CARDS).unwrap_or("1").parse();
    cards.map_err(|problem| BadRequest::in_annotation(KAI_CARDS, problem))
}

/// Reads the request in KAI's annotations for one container.
pub fn from_request(metadata: &ObjectMeta, container: &str) -> Result<Option<Asked>, BadRequest> {
    let Some(bytes) = kai_request(metadata, container)? else { return Ok(None) };
    Ok(Some(slice(Size::Mib(bytes.0 >> 20), 0, kai_cards(metadata)?.get(), Dialect::Kai)))
}

/// Reads the request in KAI's and Run:ai's annotations for the whole pod. It comes with the name of the
/// container that it is for.
pub fn from_annotations<'a>(
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
) -> Result<Option<(&'a str, Asked)>, BadRequest> {
    let size = match (annotation(metadata, KAI_FRACTION), annotation(metadata, KAI_MEMORY)) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => {
            return Err(BadRequest::in_annotation(
                KAI_MEMORY,
                format!("it cannot go with {KAI_FRACTION}; keep one of them"),
            ));
        }
        (Some(text), None) => match thousandths(text) {
            Some(part @ 1..=1000) => Size::Thousandths(part),
            _ => {
                return Err(BadRequest::in_annotation(
                    KAI_FRACTION,
                    "give a fraction from 0.001 to 1, such as \"0.5\"",
                ));
            }
        },
        (None, Some(text)) => match text.parse().or_else(|_| format!("{text}Mi").parse()) {
            Ok(Memory::Amount(bytes)) => Size::Mib(bytes.0 >> 20),
            _ => {
                return Err(BadRequest::in_annotation(
                    KAI_MEMORY,
                    "give MiB, such as \"2000\", or an amount such as 2Gi",
                ));
            }
        },
    };
    let cards = kai_cards(metadata)?;
    let container = match annotation(metadata, KAI_CONTAINER) {
        Some(name) => {
            containers(spec).map(|(.., container)| container).find(|container| container.name == name)
        }
        None => spec.containers.first(),
    };
    let container = container
        .ok_or_else(|| BadRequest::in_annotation(KAI_CONTAINER, "name one of the pod's containers"))?;
    Ok(Some((&container.name, slice(size, 0, cards.get(), Dialect::Kai))))
}
