//! One frame of `top`. No I/O.

use crate::{overview::shortened, tables::plain, times::short};
use gpuslice_admin::api::{Card, Slice, StatusResponse, Tenant};
use std::cmp::Reverse;

/// What a slice's row takes beside the name.
const FIGURES_WIDTH: usize = 49;
/// What the user, the age, the idle time and the command take. A narrower screen leaves out the command.
const OWNER_WIDTH: [usize; 2] = [19, 40];
const WIDEST_NAME: usize = 63;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Trouble,
    Time,
    Memory,
    Card,
}

impl Order {
    pub fn next(self) -> Self {
        [Self::Time, Self::Memory, Self::Card, Self::Trouble][self as usize]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Look {
    Plain,
    Heading,
    Trouble,
}

#[derive(Default)]
pub struct View {
    pub order: Order,
    /// How many slices are scrolled out.
    pub first: usize,
    /// How many the last frame had room for.
    pub page: usize,
}

fn gib(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 30))
}

fn or_dash(figure: Option<impl ToString>) -> String {
    figure.map_or("-".into(), |figure| figure.to_string())
}

fn card_line([index, model, policy, slices, time, memory, heat]: [&str; 7]) -> String {
    format!("{index:>4} {model:17.17} {policy:10} {slices:>6} {time:>8} {memory:>16} {heat:>10}")
}

fn card_row(card: &Card) -> (String, Look) {
    let (index, model) =
        (card.index.to_string(), plain(card.name.trim_start_matches("NVIDIA ")).replace(" (simulated)", ""));
    if let Some(fault) = &card.fault {
        return (format!("{index:>4} {model:17.17} OUT: {}", plain(fault)), Look::Trouble);
    }
    if let Some(reason) = &card.drained {
        return (format!("{index:>4} {model:17.17} DRAINED: {}", plain(reason)), Look::Plain);
    }
    let slices =
        if card.holder.is_some() { "whole".into() } else { format!("{}/{}", card.slices, card.max_slices) };
    let time = format!("{}/{}", or_dash(card.core_used_percent), card.core_booked_percent);
    let memory = format!(
        "{}/{}/{}",
        or_dash(card.memory_used_bytes.map(gib)),
        gib(card.memory_booked_bytes),
        gib(card.memory_bookable_bytes)
    );
    let heat =
        format!("{}C {:>3}W", or_dash(card.temperature_celsius), or_dash(card.power_watts.map(f64::round)));
    (card_line([&index, &model, &card.policy, &slices, &time, &memory, &heat]), Look::Plain)
}

fn trouble(status: &StatusResponse, tenant: &Tenant, slice: &Slice) -> Option<&'static str> {
    let troubles = [
        (!status.cards.iter().any(|card| card.index == slice.card && card.fault.is_none()), "card is out"),
        (tenant.suspension.as_ref().is_some_and(|of| of.state == "lost"), "lost"),
        (slice.over_quota, "over quota"),
        (!tenant.bypassing_pids.is_empty(), "evades limits"),
        (slice.persistent_seconds.is_some(), "long kernel"),
        (slice.refusals > 0, "refused"),
    ];
    troubles.into_iter().find_map(|(holds, word)| holds.then_some(word))
}

/// The widths that vary with the screen's.
#[derive(Clone, Copy)]
struct Columns {
    name: usize,
    has_command: bool,
}

impl Columns {
    fn within(width: usize) -> Self {
        let has_command = width >= FIGURES_WIDTH + OWNER_WIDTH[1] + 11;
        Self {
            name: width
                .saturating_sub(FIGURES_WIDTH + OWNER_WIDTH[usize::from(has_command)])
                .clamp(8, WIDEST_NAME),
            has_command,
        }
    }

    fn line(
        self,
        [card, name, user, got, asked, used, quota, age, idle, command, note]: [&str; 11],
    ) -> String {
        let (width, command) =
            (self.name, if self.has_command { format!(" {command:20.20}") } else { String::new() });
        format!(
            "{card:>4} {name:width$} {user:8.8} {got:>5} {asked:>6} {used:>8} {quota:>6} {age:>4} {idle:>4}{command}  {note}"
        )
    }
}

/// The queue's heading and its first jobs, in at most so many lines.
fn queue_rows(status: &StatusResponse, most: usize) -> Vec<(String, Look)> {
    let line = |[name, user, waited, why]: [&str; 4]| format!("     {name:20} {user:8.8} {waited:>6}  {why}");
    let heading = line([&format!("WAITING: {}", status.waiting_count()), "USER", "WAITED", "WHY"]);
    let rows = status.waiting.iter().map(|job| {
        (
            line([
                &shortened(&job.name, 20),
                &plain(&job.user),
                &short(job.waited_seconds),
                &plain(&job.reason),
            ]),
            Look::Plain,
        )
    });
    (!status.waiting.is_empty())
        .then_some((heading, Look::Heading))
        .into_iter()
        .chain(rows)
        .take(most)
        .collect()
}

fn slice_row(status: &StatusResponse, tenant: &Tenant, slice: &Slice, columns: Columns) -> (String, Look) {
    let name = tenant
        .container
        .as_ref()
        .map_or(tenant.name.clone(), |of| format!("{}/{}/{}", of.namespace, of.pod, of.name));
    let got = or_dash(status.core_used_by(slice).map(|used| format!("{used:.0}%")));
    let asked = or_dash(slice.core_percent.map(|percent| format!("{percent}%")));
    let remark = [(tenant.without_shim, "no shim"), (tenant.priority == "high", "high priority")]
        .into_iter()
        .find_map(|(holds, word)| holds.then_some(word));
    let away = tenant.suspension.as_ref().and_then(|of| match (&*of.state, of.moves_out, of.moves_in) {
        ("suspended", Some(moves), _) => Some(format!("suspended {:.1}s", moves.last_seconds)),
        ("on the card", _, moves) => Some(format!("resumed {:.1}s", moves?.last_seconds)),
        (state, ..) => Some(state.into()),
    });
    let (trouble, used, quota) =
        (trouble(status, tenant, slice), gib(slice.memory_used_bytes), gib(slice.memory_quota_bytes));
    let cells = [
        &slice.card.to_string(),
        &shortened(&name, columns.name),
        &plain(&tenant.user),
        &got,
        &asked,
        &used,
        &quota,
        &short(tenant.age_seconds),
        &short(tenant.idle_seconds),
        &plain(&tenant.command),
        trouble.or(away.as_deref()).or(remark).unwrap_or(""),
    ];
    (columns.line(cells), if trouble.is_some() { Look::Trouble } else { Look::Plain })
}

impl View {
    /// Without a `height`, all of it, and no line of keys.
    pub fn frame(
        &mut self,
        status: &StatusResponse,
        width: usize,
        height: Option<usize>,
    ) -> Vec<(String, Look)> {
        let mut slices: Vec<_> = status.slices().collect();
        slices.sort_by_cached_key(|&(tenant, slice)| {
            let weight = match self.order {
                Order::Trouble => trouble(status, tenant, slice).is_some().into(),
                Order::Time => status.core_used_by(slice).unwrap_or(0.0).round() as u64,
                Order::Memory => slice.memory_used_bytes,
                Order::Card => 0,
            };
            (Reverse(weight), slice.card, slice.number)
        });
        let simulated = if status.simulated { ", simulated" } else { "" };
        let troubled =
            slices.iter().filter(|(tenant, slice)| trouble(status, tenant, slice).is_some()).count();
        let title = format!(
            "Driver {}{simulated}. Cards: {}. Slices: {}, with trouble: {troubled}",
            plain(&status.driver_version),
            status.cards.len(),
            slices.len()
        );
        let heading =
            card_line(["CARD", "MODEL", "POLICY", "SLICES", "USE/BOOK", "GIB USE/BOOK/ALL", "HEAT"]);
        let mut lines = vec![(title, Look::Plain), (heading, Look::Heading)];
        lines.extend(status.cards.iter().map(card_row));
        lines.extend(
            status
                .left_out
                .iter()
                .map(|card| (format!("{:>4} left alone: {}", card.index, plain(&card.reason)), Look::Plain)),
        );
        // The slices keep some rows on a low screen.
        lines.truncate(height.map_or(usize::MAX, |height| height.saturating_sub(5)));
        lines.extend(queue_rows(status, height.map_or(usize::MAX, |height| height / 4)));
        let columns = Columns::within(width);
        let heading =
            ["CARD", "TENANT", "USER", "GOT", "ASKED", "GIB USED", "QUOTA", "AGE", "IDLE", "COMMAND", "NOTE"];
        lines.push((columns.line(heading), Look::Heading));
        self.page = height.map_or(slices.len(), |height| height.saturating_sub(lines.len() + 1));
        self.first = self.first.min(slices.len().saturating_sub(self.page));
        let shown = slices.iter().skip(self.first).take(self.page);
        let last = self.first + shown.len();
        lines.extend(shown.map(|(tenant, slice)| slice_row(status, tenant, slice, columns)));
        if let Some(height) = height {
            lines.resize(height.saturating_sub(1), (String::new(), Look::Plain));
            let (first, order) = (last.min(self.first + 1), format!("{:?}", self.order).to_lowercase());
            let keys = format!(
                "{first}-{last} of {} by {order}   s sort   Up Down PgUp PgDn scroll   q quit",
                slices.len()
            );
            lines.push((keys, Look::Heading));
        }
        lines.into_iter().map(|(line, look)| (line.chars().take(width).collect(), look)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full_node() -> StatusResponse {
        let tenant = |number: u32| Tenant {
            name: format!("job\x1b[2J\n\"{}-{number}", "x".repeat(70)),
            slices: vec![Slice {
                card: number / 20,
                number: number % 20,
                over_quota: number == 150,
                ..Default::default()
            }],
            ..Default::default()
        };
        let cards = (0..8)
            .map(|index| Card { index, name: "\x1b]0;title\x07".into(), ..Default::default() })
            .collect();
        StatusResponse { cards, tenants: (0..160).map(tenant).collect(), ..Default::default() }
    }

    #[test]
    fn a_frame_fits_any_screen_and_names_stay_text() {
        for (width, height) in [(80, 24), (200, 300), (30, 8), (1, 1)] {
            let frame = View::default().frame(&full_node(), width, Some(height));
            assert_eq!(frame.len(), height);
            assert!(frame.iter().all(|(line, _)| line.len() <= width && !line.contains(char::is_control)));
        }
    }

    #[test]
    fn trouble_comes_first_and_the_last_slice_can_be_reached() {
        let frame = |first| View { first, ..View::default() }.frame(&full_node(), 80, Some(24));
        assert!(frame(0)[11].0.contains("-150 ") && frame(0)[11].0.ends_with("over quota"));
        assert!(
            frame(usize::MAX)[22].0.contains("-159 ")
                && frame(usize::MAX)[23].0.starts_with("149-160 of 160")
        );
    }
}
