//! The request of `run` and `create`, read from their options, or else from xGPU's variables.

use anyhow::{Result, anyhow};
use gpuslice_admin::api::AdmitResponse;
use gpuslice_admin::environment::candidate_cards;
use gpuslice_admin::{Application, Client};
use gpuslice_allocation::{CardCount, Memory, Priority, Share, TenantName};
use gpuslice_timeshare::Policy;

#[derive(clap::Args)]
pub struct Asking {
    /// Memory on each card, such as 4Gi, 512Mi or 25%. By default, what the administrator has set, or 25%
    #[arg(long, value_name = "AMOUNT", allow_hyphen_values = true)]
    memory: Option<Memory>,
    /// Let the memory grow up to this much when the program needs it, as far as the card has room
    #[arg(long, value_name = "AMOUNT", allow_hyphen_values = true, conflicts_with = "without_shim")]
    memory_limit: Option<Memory>,
    /// Percentage of each card's time. Without it, the slice shares the unbooked time
    #[arg(long, value_name = "PERCENT", allow_negative_numbers = true)]
    core: Option<Share>,
    /// Number of cards. By default, one, or as many as --card names
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    cards: Option<CardCount>,
    /// These cards, by index or UUID, such as 2 or 0,1
    #[arg(long, value_name = "CARDS", value_delimiter = ',')]
    card: Vec<String>,
    /// high or normal. A high slice goes first while it keeps to its share
    #[arg(long, value_name = "LEVEL", value_parser = priority)]
    priority: Option<(Priority, bool)>,
    /// Let it be moved to the host while it is idle and others need the memory
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "true|false", value_parser = clap::builder::BoolishValueParser::new())]
    suspendable: Option<bool>,
    /// Isolate it in hardware: it gets the smallest free MIG instance that has --memory, all to itself
    #[arg(long, conflicts_with_all = ["cards", "memory_limit", "suspendable"])]
    isolated: bool,
    /// For a program that the shim breaks: booked and audited, but limited only where the driver can do that. Only for the daemon's user and root
    #[arg(long)]
    without_shim: bool,
}

/// Also returns whether the user wrote "low", which gives normal priority and a notice.
fn priority(text: &str) -> Result<(Priority, bool), gpuslice_allocation::InvalidValue> {
    Ok((text.parse()?, text.trim().eq_ignore_ascii_case("low")))
}

/// The variable is read only where no option is `given`. An empty one counts as unset.
fn or_variable<T>(
    given: Option<T>,
    name: &str,
    fix: &str,
    parse: impl Fn(u32) -> Option<T>,
) -> Result<Option<T>> {
    let text = std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_string();
    if given.is_some() || text.is_empty() {
        return Ok(given);
    }
    let value = text.parse().ok().and_then(parse).ok_or_else(|| anyhow!("{name}={text:?}: {fix}"))?;
    Ok(Some(value))
}

/// Returns a notice if `CUDA_VISIBLE_DEVICES` names several cards, since a job gets only one by default.
fn notice_of_several_cards() -> Option<String> {
    let list = candidate_cards()?;
    let count = list
        .split(',')
        .map(str::trim)
        .take_while(|entry| !entry.is_empty() && !entry.starts_with('-'))
        .count();
    (count > 1).then(|| {
        format!("CUDA_VISIBLE_DEVICES names {count} cards, and this job gets one of them; for all, add --cards {count}")
    })
}

pub struct Asked {
    pub application: Application,
    pub notices: Vec<String>,
    policy: Option<Policy>,
}

impl Asking {
    pub fn resolve(self, name: Option<TenantName>, command: &[String]) -> Result<Asked> {
        let memory =
            or_variable(self.memory, "GPU_CONTAINER_MEM", "give MiB with no unit, such as 5120", |mib| {
                Memory::amount(u64::from(mib) << 20).ok()
            })?;
        let share = |percent: u32| if percent == 0 { Some(None) } else { percent.try_into().ok().map(Some) };
        let core = or_variable(
            self.core.map(Some),
            "GPU_CONTAINER_QUOTA_PERCENT",
            "give 1 to 100, or 0 for no share",
            share,
        )?
        .flatten();
        let level = |level: u32| [Priority::Normal, Priority::High].get(level as usize).copied();
        let priority = or_variable(
            self.priority.map(|(level, _)| level),
            "GPU_CONTAINER_PRIORITY",
            "give 0 for low or 1 for high",
            level,
        )?
        .unwrap_or(Priority::Normal);
        let named_cards = if self.card.is_empty() { candidate_cards() } else { Some(self.card.join(",")) };
        let candidates = or_variable(named_cards, "GPU_IDX", "give a card's index, such as 0", |index| {
            Some(index.to_string())
        })?;
        let cards = match self.cards {
            Some(count) => count,
            None => CardCount::try_from(self.card.len().max(1) as u32)?,
        };
        let policy = or_variable(None, "GPU_POLICY", "give 0 to 6", |number| {
            Policy::ALL.get(number as usize)?.as_default().ok()
        })?;
        let mut notices = Vec::new();
        if self.priority.is_some_and(|(_, is_low)| is_low) {
            notices.push("there is no priority below normal, so this slice has normal priority".into());
        }
        if self.cards.is_none()
            && self.card.is_empty()
            && let Some(notice) = notice_of_several_cards()
        {
            notices.push(notice);
        }
        Ok(Asked {
            application: Application {
                name,
                memory,
                memory_limit: self.memory_limit,
                core,
                cards,
                priority,
                candidates,
                without_shim: self.without_shim,
                suspendable: self.suspendable,
                isolated: self.isolated,
                ..Application::for_command(command)
            },
            notices,
            policy,
        })
    }
}

impl Asked {
    /// Gives the tenant's cards the policy that `GPU_POLICY` names. Returns a notice if that fails.
    pub fn apply_policy(&self, client: &Client, admitted: &AdmitResponse) -> Option<String> {
        let policy = self.policy?;
        let cards = client.status().map(|status| status.cards).unwrap_or_default();
        let has_it =
            |uuid: &String| cards.iter().any(|card| card.uuid == *uuid && card.policy == policy.to_string());
        if admitted.card_uuids.iter().all(has_it) {
            return None;
        }
        match client.set_policy(policy, admitted.card_uuids.clone()) {
            Ok(()) => None,
            Err(failure) => Some(format!("GPU_POLICY has no effect: {failure}")),
        }
    }
}
