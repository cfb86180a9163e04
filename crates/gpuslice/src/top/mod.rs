//! `gpuslice top`: the terminal and its keys.

mod cluster;
mod screen;

use anyhow::Result;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::{cursor, execute, queue, terminal};
use gpuslice_admin::Client;
use gpuslice_control_plane::cluster_overview;
use screen::{Look, View};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};
use std::{sync::mpsc, thread};

const PERIOD: Duration = Duration::from_secs(1);
/// Each look lists all pods.
const CLUSTER_PERIOD: Duration = Duration::from_secs(5);
const PIPED_WIDTH: usize = 120;

/// Puts the terminal back as it was.
struct Takeover;

impl Takeover {
    fn begin() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let takeover = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide).map(|()| takeover)
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        // The terminal may be gone, and there is then nobody to tell.
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

fn draw(frame: Vec<(String, Look)>, width: usize) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout());
    for (row, (line, look)) in (0..).zip(frame) {
        let attribute = match look {
            Look::Plain => Attribute::Reset,
            Look::Heading => Attribute::Reverse,
            Look::Trouble => Attribute::Bold,
        };
        let line = Print(format!("{line:width$.width$}"));
        queue!(out, cursor::MoveTo(0, row), SetAttribute(attribute), line, SetAttribute(Attribute::Reset))?;
    }
    out.flush()
}

pub fn of_machine(client: Client) -> Result<()> {
    watch("The daemon", PERIOD, move || Ok(client.status()?), View::frame)
}

pub fn of_cluster(namespace: Option<String>) -> Result<()> {
    watch("The cluster", CLUSTER_PERIOD, move || cluster_overview(namespace.as_deref()), cluster::frame)
}

/// `frame_of` takes the width and the height. Into a pipe, it prints one frame with everything.
fn watch<Status: Send + 'static>(
    source: &str,
    period: Duration,
    ask: impl Fn() -> Result<Status> + Send + 'static,
    frame_of: impl Fn(&mut View, &Status, usize, Option<usize>) -> Vec<(String, Look)>,
) -> Result<()> {
    let (mut status, mut view) = (ask()?, View::default());
    if !io::stdout().is_terminal() {
        let _ = frame_of(&mut view, &status, PIPED_WIDTH, None)
            .iter()
            .try_for_each(|(line, _)| writeln!(io::stdout(), "{}", line.trim_end()));
        return Ok(());
    }
    let (_takeover, mut heard_at, (sender, statuses)) = (Takeover::begin()?, Instant::now(), mpsc::channel());
    // Keys must work while the daemon hangs.
    thread::spawn(move || {
        loop {
            thread::sleep(period);
            ask().into_iter().for_each(|status| _ = sender.send(status));
        }
    });
    loop {
        if let Some(new) = statuses.try_iter().last() {
            (status, heard_at) = (new, Instant::now());
        }
        let is_stale = heard_at.elapsed() > 3 * period;
        let (width, height) = terminal::size()?;
        let mut frame = frame_of(&mut view, &status, width.into(), Some(height.into()));
        if let Some(title) = frame.first_mut().filter(|_| is_stale) {
            *title = (format!("{source} does not answer. These are its last figures."), Look::Trouble);
        }
        draw(frame, width.into())?;
        if !event::poll(PERIOD / 2)? {
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        view.first = match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('s') => {
                view.order = view.order.next();
                0
            }
            KeyCode::Down | KeyCode::Char('j') => view.first + 1,
            KeyCode::Up | KeyCode::Char('k') => view.first.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => view.first + view.page,
            KeyCode::PageUp => view.first.saturating_sub(view.page),
            KeyCode::Home => 0,
            KeyCode::End => usize::MAX,
            _ => view.first,
        };
    }
}
