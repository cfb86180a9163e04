//! The content of `top --cluster`. No I/O.

use super::screen::{Order, Screen};
use crate::overview::{ANY_WIDTH, with_nodes};
use gpuslice_control_plane::Overview;
use ratatui::{layout::Size, text::Line};
use std::ops::Range;

/// Without a `size`, as for a pipe, no line is wrapped or shortened.
pub fn screen(overview: &Overview, size: Option<Size>) -> Screen {
    let cards: u32 = overview.nodes.values().map(|totals| totals.cards).sum();
    let title =
        format!("Nodes: {}. Cards: {cards}. Waiting pods: {}", overview.nodes.len(), overview.waiting_count);
    let text = with_nodes(overview, size.map_or(ANY_WIDTH, |size| size.width.into()));
    let rows = text.lines().map(|line| Line::raw(line.to_string())).collect();
    Screen { fixed: vec![Line::raw(title)], rows, keys }
}

fn keys(shown: Range<usize>, count: usize, _: Order) -> String {
    format!("Lines {}-{} of {count}   Up Down PgUp PgDn scroll   q quit", shown.start + 1, shown.end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuslice_allocation::Bytes;
    use gpuslice_control_plane::{Totals, WaitingPod};

    fn thirty_nodes() -> Overview {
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
        Overview { nodes, waiting: vec![waiting], waiting_count: 1, ..Overview::default() }
    }

    fn drawn(first: usize, width: u16, height: u16) -> Vec<String> {
        let size = Size::new(width, height);
        screen(&thirty_nodes(), Some(size)).drawn(first, size)
    }

    #[test]
    fn eighty_columns_show_every_figure_and_all_of_a_reason() {
        // Drawing would cut a long line and drop control characters, so this looks at the lines before that.
        let lines = Vec::from_iter(screen(&thirty_nodes(), Some(Size::new(80, 24))).lines());
        assert!(lines.iter().all(|line| line.len() <= 80 && !line.contains(char::is_control)), "{lines:#?}");
        let lines = drawn(0, 80, 24);
        assert!(lines.iter().any(|line| line.ends_with("last-word")));
        assert!(lines.iter().any(|line| line.contains("-0000 ") && line.ends_with("81000 MiB")));
    }

    #[test]
    fn the_last_node_can_be_reached_between_the_title_and_the_keys() {
        let lines = drawn(usize::MAX, 80, 24);
        assert_eq!(lines[0], "Nodes: 30. Cards: 240. Waiting pods: 1");
        assert!(lines[22].contains("-0029 ") && lines[23].ends_with("q quit"), "{lines:#?}");
        assert_eq!([1, 2, 300].map(|height| drawn(usize::MAX, 1, height).len()), [1, 2, 300]);
    }
}
