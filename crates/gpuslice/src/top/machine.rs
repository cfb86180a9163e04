//! The content of `top` on one machine: its cards, its queue and its slices. No I/O.

use super::screen::{HEADING, Order, Screen, TROUBLE};
use crate::{overview::shortened, tables::plain, times::short};
use gpuslice_admin::api::{Card, Slice, StatusResponse, Suspension, Tenant};
use ratatui::{layout::Size, text::Line};
use std::{cmp::Reverse, ops::Range};

const PIPED_WIDTH: usize = 120;
/// The width of a slice's row without its name and its command.
const FIGURES_WIDTH: usize = 68;
const COMMAND_WIDTH: usize = 21;
/// A narrower screen leaves out the command.
const WIDTH_FOR_COMMAND: usize = 100;
const NARROWEST_NAME: usize = 8;
const WIDEST_NAME: usize = 63;
/// On a low screen, the cards leave this many lines to the rest.
const LINES_FOR_SLICES: usize = 5;

fn gib(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 30))
}

fn or_dash(figure: Option<impl ToString>) -> String {
    figure.map_or("-".into(), |figure| figure.to_string())
}

fn card_line([index, model, policy, slices, time, memory, heat]: [&str; 7]) -> String {
    format!("{index:>4} {model:17.17} {policy:10} {slices:>6} {time:>8} {memory:>16} {heat:>10}")
}

fn card_row(card: &Card) -> Line<'static> {
    let index = card.index.to_string();
    let model = plain(card.name.trim_start_matches("NVIDIA ")).replace(" (simulated)", "");
    if let Some(fault) = &card.fault {
        return Line::styled(format!("{index:>4} {model:17.17} OUT: {}", plain(fault)), TROUBLE);
    }
    if let Some(reason) = &card.drained {
        return Line::raw(format!("{index:>4} {model:17.17} DRAINED: {}", plain(reason)));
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
    Line::raw(card_line([&index, &model, &card.policy, &slices, &time, &memory, &heat]))
}

fn card_lines(status: &StatusResponse) -> Vec<Line<'static>> {
    let heading = card_line(["CARD", "MODEL", "POLICY", "SLICES", "USE/BOOK", "GIB USE/BOOK/ALL", "HEAT"]);
    let mut lines = vec![Line::styled(heading, HEADING)];
    lines.extend(status.cards.iter().map(card_row));
    for card in &status.left_out {
        lines.push(Line::raw(format!("{:>4} left alone: {}", card.index, plain(&card.reason))));
    }
    lines
}

/// Returns the worst of a slice's troubles.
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
        let has_command = width >= WIDTH_FOR_COMMAND;
        let taken = FIGURES_WIDTH + if has_command { COMMAND_WIDTH } else { 0 };
        let name = width.saturating_sub(taken).clamp(NARROWEST_NAME, WIDEST_NAME);
        Self { name, has_command }
    }

    fn line(
        self,
        [card, name, user, got, asked, used, quota, age, idle, command, note]: [&str; 11],
    ) -> String {
        let width = self.name;
        let command = if self.has_command { format!(" {command:20.20}") } else { String::new() };
        format!(
            "{card:>4} {name:width$} {user:8.8} {got:>5} {asked:>6} {used:>8} {quota:>6} {age:>4} {idle:>4}{command}  {note}"
        )
    }
}

fn queue_lines(status: &StatusResponse) -> Vec<Line<'static>> {
    if status.waiting.is_empty() {
        return Vec::new();
    }
    let line = |[name, user, waited, why]: [&str; 4]| format!("     {name:20} {user:8.8} {waited:>6}  {why}");
    let heading = line([&format!("WAITING: {}", status.waiting_count()), "USER", "WAITED", "WHY"]);
    let mut lines = vec![Line::styled(heading, HEADING)];
    for job in &status.waiting {
        let name = shortened(&job.name, 20);
        let row = line([&name, &plain(&job.user), &short(job.waited_seconds), &plain(&job.reason)]);
        lines.push(Line::raw(row));
    }
    lines
}

/// Says where a suspendable tenant is, and how long its move there took. One that has never moved has no note.
fn suspension_note(suspension: &Suspension) -> Option<String> {
    match (&*suspension.state, suspension.moves_out, suspension.moves_in) {
        ("suspended", Some(moves), _) => Some(format!("suspended {:.1}s", moves.last_seconds)),
        ("on the card", _, moves) => Some(format!("resumed {:.1}s", moves?.last_seconds)),
        (state, ..) => Some(state.into()),
    }
}

fn slice_row(status: &StatusResponse, tenant: &Tenant, slice: &Slice, columns: Columns) -> Line<'static> {
    let name = tenant
        .container
        .as_ref()
        .map_or(tenant.name.clone(), |of| format!("{}/{}/{}", of.namespace, of.pod, of.name));
    let got = or_dash(status.core_used_by(slice).map(|used| format!("{used:.0}%")));
    let asked = or_dash(slice.core_percent.map(|percent| format!("{percent}%")));
    let remark = [(tenant.without_shim, "no shim"), (tenant.priority == "high", "high priority")]
        .into_iter()
        .find_map(|(holds, word)| holds.then_some(word));
    let suspension = tenant.suspension.as_ref().and_then(suspension_note);
    let trouble = trouble(status, tenant, slice);
    let cells = [
        &slice.card.to_string(),
        &shortened(&name, columns.name),
        &plain(&tenant.user),
        &got,
        &asked,
        &gib(slice.memory_used_bytes),
        &gib(slice.memory_quota_bytes),
        &short(tenant.age_seconds),
        &short(tenant.idle_seconds),
        &plain(&tenant.command),
        trouble.or(suspension.as_deref()).or(remark).unwrap_or(""),
    ];
    let row = Line::raw(columns.line(cells));
    if trouble.is_some() { row.style(TROUBLE) } else { row }
}

fn sorted_slices(status: &StatusResponse, order: Order) -> Vec<(&Tenant, &Slice)> {
    let mut slices: Vec<_> = status.slices().collect();
    slices.sort_by_cached_key(|&(tenant, slice)| {
        let weight = match order {
            Order::Trouble => trouble(status, tenant, slice).is_some().into(),
            Order::Time => status.core_used_by(slice).unwrap_or(0.0).round() as u64,
            Order::Memory => slice.memory_used_bytes,
            Order::Card => 0,
        };
        (Reverse(weight), slice.card, slice.number)
    });
    slices
}

fn title(status: &StatusResponse) -> String {
    let simulated = if status.simulated { ", simulated" } else { "" };
    let troubled = status.slices().filter(|(tenant, slice)| trouble(status, tenant, slice).is_some()).count();
    format!(
        "Driver {}{simulated}. Cards: {}. Slices: {}, with trouble: {troubled}",
        plain(&status.driver_version),
        status.cards.len(),
        status.slices().count()
    )
}

fn keys(shown: Range<usize>, count: usize, order: Order) -> String {
    let last = shown.end;
    let first = last.min(shown.start + 1);
    let order = format!("{order:?}").to_lowercase();
    format!("{first}-{last} of {count} by {order}   s sort   Up Down PgUp PgDn scroll   q quit")
}

/// Without a `size`, as for a pipe, the screen has every card and every waiting job.
pub fn screen(status: &StatusResponse, order: Order, size: Option<Size>) -> Screen {
    let mut fixed = vec![Line::raw(title(status))];
    fixed.extend(card_lines(status));
    let height = size.map_or(usize::MAX, |size| size.height.into());
    fixed.extend(queue_lines(status).into_iter().take(height / 4));
    fixed.truncate(height.saturating_sub(LINES_FOR_SLICES));

    let columns = Columns::within(size.map_or(PIPED_WIDTH, |size| size.width.into()));
    let heading =
        ["CARD", "TENANT", "USER", "GOT", "ASKED", "GIB USED", "QUOTA", "AGE", "IDLE", "COMMAND", "NOTE"];
    fixed.push(Line::styled(columns.line(heading), HEADING));
    let slices = sorted_slices(status, order);
    let mut rows =
        Vec::from_iter(slices.iter().map(|(tenant, slice)| slice_row(status, tenant, slice, columns)));

    // A terminal cuts long lines at its edge, but a pipe has none.
    if size.is_none() {
        for line in fixed.iter_mut().chain(&mut rows) {
            *line = Line::raw(format!("{:.PIPED_WIDTH$}", line.to_string()));
        }
    }
    Screen { fixed, rows, keys }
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
            let size = Size::new(width, height);
            let screen = screen(&full_node(), Order::default(), Some(size));
            assert!(screen.lines().all(|line| !line.contains(char::is_control)));
            let frame = screen.drawn(0, size);
            assert_eq!(frame.len(), usize::from(height));
            assert!(frame.iter().all(|line| line.len() <= width.into() && !line.contains(char::is_control)));
        }
    }

    #[test]
    fn many_cards_and_a_long_queue_leave_room_for_slices() {
        let size = Size::new(80, 16);
        let status = StatusResponse { waiting: vec![Default::default(); 20], ..full_node() };
        let frame = screen(&status, Order::default(), Some(size)).drawn(0, size);
        assert!(frame.iter().any(|line| line.ends_with("over quota")), "{frame:#?}");
    }

    #[test]
    fn trouble_comes_first_and_the_last_slice_can_be_reached() {
        let size = Size::new(80, 24);
        let frame = |first| screen(&full_node(), Order::default(), Some(size)).drawn(first, size);
        assert!(frame(0)[11].contains("-150 ") && frame(0)[11].ends_with("over quota"));
        assert!(
            frame(usize::MAX)[22].contains("-159 ") && frame(usize::MAX)[23].starts_with("149-160 of 160")
        );
    }
}
