//! A report's lines as cells, for people or for CSV.

use super::period::date;
use anyhow::Result;
use gpuslice_allocation::Bytes;
use gpuslice_daemon::history::report::Line;

/// The cells of one line, each after its column's name.
pub type Cells = Vec<(&'static str, String)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Table,
    Csv,
}

impl Form {
    pub fn hours(self, hours: f64) -> String {
        match self {
            Self::Table => format!("{hours:.2}"),
            Self::Csv => format!("{hours:.6}"),
        }
    }

    pub fn memory(self, bytes: u64) -> String {
        match self {
            Self::Table => Bytes(bytes).to_string(),
            Self::Csv => bytes.to_string(),
        }
    }

    /// Keeps the columns that have a cell. Each column comes with its name in CSV and its heading in a table.
    pub fn cells(self, columns: impl IntoIterator<Item = ([&'static str; 2], Option<String>)>) -> Cells {
        let named = |([name, heading], cell): ([&'static str; 2], Option<String>)| {
            Some((if self == Self::Csv { name } else { heading }, cell?))
        };
        columns.into_iter().filter_map(named).collect()
    }
}

pub fn cells(line: &Line, form: Form) -> Cells {
    let hours = |hours: f64| form.hours(hours);
    let memory = |bytes: i64| form.memory(bytes as u64);
    let all = [
        (["tenant", "TENANT"], line.tenant.clone()),
        (["user", "USER"], line.user.clone()),
        (["group", "GROUP"], line.group.clone()),
        (["card", "CARD"], line.card.map(|card| card.to_string())),
        (["command", "COMMAND"], line.command.clone()),
        (["started", "STARTED"], line.started.map(date)),
        (["last_seen", ""], line.last_seen.map(date).filter(|_| form == Form::Csv)),
        (["card_hours_booked", "CARD-H BOOKED"], Some(hours(line.card_hours_booked))),
        (["card_hours_used", "USED"], Some(hours(line.card_hours_used))),
        (["gib_hours_booked", "GIB-H BOOKED"], Some(hours(line.gib_hours_booked))),
        (["gib_hours_used", "USED"], Some(hours(line.gib_hours_used))),
        (["memory_quota_bytes", "QUOTA"], line.memory_quota_bytes.map(memory)),
        (["memory_peak_bytes", "PEAK"], Some(memory(line.memory_peak_bytes))),
        (
            ["card_hours_occupied", "CARD-H OCCUPIED"],
            Some(line.card_hours_occupied.map(hours).unwrap_or_default()),
        ),
        (["percent_of_capacity", "% OF CAPACITY"], line.percent_of_capacity.map(hours)),
        (["hours_waited", "H WAITED"], Some(hours(line.hours_waited))),
    ];
    form.cells(all)
}

/// Returns the headings, and the rows with the total last. `lines` must not be empty.
pub fn table(lines: &[Line], total: &Line) -> (Vec<&'static str>, Vec<Vec<String>>) {
    let values = |line| Vec::from_iter(cells(line, Form::Table).into_iter().map(|(_, cell)| cell));
    let header = Vec::from_iter(cells(&lines[0], Form::Table).into_iter().map(|(name, _)| name));
    // The total has only some of the columns. They are matched in order, since two have the same heading.
    let mut sums = cells(total, Form::Table).into_iter().peekable();
    let mut last = Vec::new();
    for heading in &header {
        let sum = sums.next_if(|(own, _)| own == heading);
        last.push(sum.map(|(_, cell)| cell).unwrap_or_default());
    }
    last[0] = "TOTAL".into();
    (header, lines.iter().map(values).chain([last]).collect())
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: String) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']) {
        format!("'{cell}")
    } else {
        cell
    }
}

pub fn csv(lines: &[Line]) -> Result<String> {
    write_csv(lines.iter().map(|line| cells(line, Form::Csv)).collect())
}

pub fn write_csv(rows: Vec<Cells>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    if let Some(first) = rows.first() {
        writer.write_record(first.iter().map(|(name, _)| name))?;
    }
    for row in rows {
        writer.write_record(row.into_iter().map(|(_, cell)| as_text(cell)))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
