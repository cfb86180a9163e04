//! What a program gets that uses CUDA outside any slice, while `gpuslice auto` is on.

use crate::gpu::cards::{Cards, place_in};
use crate::os::processes::ProcessId;
use crate::tenants::{members::Tie, registry::Tenants, tenant::Tenant};
use gpuslice_admin::Application;

pub enum Enrolment {
    /// It names no card that gpuslice slices, so the driver may deal with it.
    Aside,
    /// It shares the tenant in this folder, and sees these of its cards.
    Join {
        folder: String,
        card_uuids: Vec<String>,
    },
    Apply(Box<Application>),
}

pub fn request_id(process: ProcessId, visible: Option<&str>) -> String {
    format!("auto {} {} {}", process.pid, process.started, visible.unwrap_or_default())
}

/// `visible` is its `CUDA_VISIBLE_DEVICES`. It gets a slice on each card that this names, or else on one.
pub fn enrol(
    process: ProcessId,
    arguments: &[String],
    visible: Option<&str>,
    cards: &Cards,
    tenants: &mut Tenants,
) -> Enrolment {
    let mut named: Vec<_> = cards
        .list()
        .iter()
        .filter_map(|card| Some((place_in(visible?, card.index, &card.uuid)?, card.uuid.clone())))
        .collect();
    named.sort();
    let named: Vec<String> = named.into_iter().map(|(_, uuid)| uuid).collect();
    // The driver may read a number into such as `0x`, so that is refused and not let through.
    let first = visible.and_then(|list| list.split(',').next()).unwrap_or_default().trim();
    let is_unclear = first.starts_with(|first: char| first.is_ascii_digit() || first == '+')
        && first.parse::<u32>().is_err();
    if visible.is_some() && named.is_empty() && !is_unclear {
        return Enrolment::Aside;
    }
    // A worker shares its parent's slice, or it could wait for room that only the parent's end would free.
    let has_its_cards = |tenant: &&Tenant| named.iter().all(|uuid| tenant.record().slice_on(uuid).is_some());
    let of_ancestor = process.lineage().find_map(|ancestor| {
        tenants.iter().filter(has_its_cards).find(|tenant| tenant.members.contains(ancestor))
    });
    if let Some(path) = of_ancestor.map(|tenant| tenant.path().to_owned())
        && let Some(tenant) = tenants.at(&path)
    {
        tenant.members.add(process, Tie::Certain);
        let all = || tenant.record().slices.iter().map(|slice| slice.card_uuid.clone()).collect();
        return Enrolment::Join {
            folder: path.display().to_string(),
            card_uuids: if named.is_empty() { all() } else { named },
        };
    }
    let application = Application::for_command(arguments);
    Enrolment::Apply(Box::new(Application {
        cards: (named.len() as u32).try_into().unwrap_or(application.cards),
        candidates: visible.map(String::from),
        request_id: Some(request_id(process, visible)),
        wait: true,
        ..application
    }))
}
