//! The layout of `top`: fixed lines, rows that scroll below them, and a line of keys. No I/O.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Text};
use ratatui::widgets::{StatefulWidget, Widget};
use std::ops::Range;

pub const HEADING: Style = Style::new().reversed();
pub const TROUBLE: Style = Style::new().bold();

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
        match self {
            Self::Trouble => Self::Time,
            Self::Time => Self::Memory,
            Self::Memory => Self::Card,
            Self::Card => Self::Trouble,
        }
    }
}

/// The user's choices, which last from one frame to the next.
#[derive(Default)]
pub struct View {
    pub order: Order,
    /// The index of the first row that is shown.
    pub first: usize,
    /// The number of rows that the last frame had room for.
    pub page: usize,
}

/// The content of one frame. Its lines are finished text, so that a pipe gets the same columns as a terminal.
pub struct Screen {
    pub fixed: Vec<Line<'static>>,
    pub rows: Vec<Line<'static>>,
    /// Writes the last line from the rows that are shown, the number of all rows, and their order.
    pub keys: fn(Range<usize>, usize, Order) -> String,
}

impl Screen {
    /// Returns every line but the keys, without styles.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.fixed.iter().chain(&self.rows).map(Line::to_string)
    }
}

impl StatefulWidget for Screen {
    type State = View;

    fn render(mut self, area: Rect, buffer: &mut Buffer, view: &mut View) {
        let fixed_height = u16::try_from(self.fixed.len()).unwrap_or(u16::MAX);
        let layout =
            Layout::vertical([Constraint::Max(fixed_height), Constraint::Fill(1), Constraint::Length(1)]);
        let [fixed_area, rows_area, keys_area] = layout.areas(area);

        let row_count = self.rows.len();
        view.page = rows_area.height.into();
        view.first = view.first.min(row_count.saturating_sub(view.page));
        let shown = view.first..row_count.min(view.first + view.page);
        let keys = (self.keys)(shown.clone(), row_count, view.order);

        Text::from(self.fixed).render(fixed_area, buffer);
        Text::from_iter(self.rows.drain(shown)).render(rows_area, buffer);
        Line::styled(keys, HEADING).render(keys_area, buffer);
    }
}

#[cfg(test)]
impl Screen {
    /// Returns the lines that a terminal shows when it is scrolled to the row `first`.
    pub fn drawn(self, first: usize, size: ratatui::layout::Size) -> Vec<String> {
        let area = Rect::from(size);
        let mut buffer = Buffer::empty(area);
        self.render(area, &mut buffer, &mut View { first, ..View::default() });
        let text_of = |row: Rect| String::from_iter(row.positions().map(|cell| buffer[cell].symbol()));
        area.rows().map(|row| text_of(row).trim_end().into()).collect()
    }
}
