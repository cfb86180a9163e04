//! One frame of `top --cluster`. No I/O.

use super::screen::{Look, View};
use crate::overview::{ANY_WIDTH, with_nodes};
use gpuslice_control_plane::Overview;

/// Without a `height`, all of it at full width, and no line of keys.
pub fn frame(
    view: &mut View,
    overview: &Overview,
    width: usize,
    height: Option<usize>,
) -> Vec<(String, Look)> {
    let cards: u32 = overview.nodes.values().map(|totals| totals.cards).sum();
    let title =
        format!("Nodes: {}. Cards: {cards}. Waiting pods: {}", overview.nodes.len(), overview.waiting_count);
    let text = with_nodes(overview, if height.is_some() { width } else { ANY_WIDTH });
    let count = text.lines().count();
    // The title and the keys stay in place.
    view.page = height.map_or(count, |height| height.saturating_sub(2));
    view.first = view.first.min(count.saturating_sub(view.page));
    let mut lines = vec![(title, Look::Plain)];
    lines.extend(text.lines().skip(view.first).take(view.page).map(|line| (line.into(), Look::Plain)));
    if let Some(height) = height {
        let last = count.min(view.first + view.page);
        let keys = format!("Lines {}-{last} of {count}   Up Down PgUp PgDn scroll   q quit", view.first + 1);
        lines.resize(height.saturating_sub(1), (String::new(), Look::Plain));
        lines.push((keys, Look::Heading));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_allocation::Bytes;
    use gpuslice_control_plane::{Totals, WaitingPod};

    fn screen(first: usize, width: usize, height: usize) -> Vec<String> {
        let node = |number: u32| {
            let (bookable, largest_slice) = (Bytes::mib(648_000), Bytes::mib(81_000));
            let totals = Totals { cards: 8, bookable, largest_slice, ..Totals::default() };
            (format!("gke-production-gpu-pool-1a2b3c4d-{number:04}"), totals)
        };
        let waiting = WaitingPod {
            name: "team/trainer".into(),
            request: "a whole card".into(),
            waited_seconds: 5,
            reason: format!("{}\x1b[2J last-word", "and so on ".repeat(12)),
            moves: Vec::new(),
        };
        let nodes = (0..30).map(node).collect();
        let overview = Overview { nodes, waiting: vec![waiting], waiting_count: 1, ..Overview::default() };
        let lines = frame(&mut View { first, ..View::default() }, &overview, width, Some(height));
        lines.into_iter().map(|(line, _)| line).collect()
    }

    #[test]
    fn eighty_columns_show_every_figure_and_all_of_a_reason() {
        let lines = screen(0, 80, 24);
        assert!(lines.iter().all(|line| line.len() <= 80 && !line.contains(char::is_control)), "{lines:#?}");
        assert!(lines.iter().any(|line| line.ends_with("last-word")));
        assert!(lines.iter().any(|line| line.contains("-0000 ") && line.ends_with("81000 MiB")));
    }

    #[test]
    fn the_last_node_can_be_reached_between_the_title_and_the_keys() {
        let lines = screen(usize::MAX, 80, 24);
        assert_eq!(lines[0], "Nodes: 30. Cards: 240. Waiting pods: 1");
        assert!(lines[22].contains("-0029 ") && lines[23].ends_with("q quit"), "{lines:#?}");
        assert_eq!([1, 2, 300].map(|height| screen(usize::MAX, 1, height).len()), [1, 2, 300]);
    }
}
