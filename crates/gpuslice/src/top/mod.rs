//! `gpuslice top`: the terminal and its keys.

mod cluster;
mod machine;
mod screen;

use crate::output::print_line;
use anyhow::Result;
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use gpuslice_admin::Client;
use gpuslice_control_plane::cluster_overview;
use ratatui::DefaultTerminal;
use ratatui::backend::Backend;
use ratatui::layout::Size;
use ratatui::text::Line;
use screen::{Order, Screen, TROUBLE, View};
use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

const MACHINE_PERIOD: Duration = Duration::from_secs(1);
/// A cluster is asked less often, since each answer takes a list of all pods.
const CLUSTER_PERIOD: Duration = Duration::from_secs(5);
const REDRAW_PERIOD: Duration = Duration::from_millis(500);

pub fn of_machine(client: Client) -> Result<()> {
    watch("The daemon", MACHINE_PERIOD, move || Ok(client.status()?), machine::screen)
}

pub fn of_cluster(namespace: Option<String>) -> Result<()> {
    let ask = move || cluster_overview(namespace.as_deref());
    watch("The cluster", CLUSTER_PERIOD, ask, |overview, _, size| cluster::screen(overview, size))
}

/// Shows the latest answer of `ask` until the user quits. Into a pipe it prints one frame, for which `screen_of`
/// is given no size.
fn watch<Status: Send + 'static>(
    source: &str,
    period: Duration,
    ask: impl Fn() -> Result<Status> + Send + 'static,
    screen_of: impl Fn(&Status, Order, Option<Size>) -> Screen,
) -> Result<()> {
    let mut status = ask()?;
    let mut view = View::default();
    if !io::stdout().is_terminal() {
        for line in screen_of(&status, view.order, None).lines() {
            print_line(line.trim_end());
        }
        return Ok(());
    }
    let mut heard_at = Instant::now();
    let statuses = keep_asking(period, ask);
    with_terminal(|terminal| {
        loop {
            if let Some(latest) = statuses.try_iter().last() {
                status = latest;
                heard_at = Instant::now();
            }
            let is_stale = heard_at.elapsed() > 3 * period;
            terminal.draw(|frame| {
                let area = frame.area();
                let mut screen = screen_of(&status, view.order, Some(area.as_size()));
                if is_stale && let Some(title) = screen.fixed.first_mut() {
                    let warning = format!("{source} does not answer. These are its last figures.");
                    *title = Line::styled(warning, TROUBLE);
                }
                frame.render_stateful_widget(screen, area, &mut view);
            })?;
            if !event::poll(REDRAW_PERIOD)? {
                continue;
            }
            match event::read()? {
                Event::Key(key) if is_quit(key) => return Ok(()),
                Event::Key(key) => apply_key(&mut view, key.code),
                _ => {}
            }
        }
    })
}

/// Asks on a thread of its own, since the keys must work while the daemon hangs.
fn keep_asking<Status: Send + 'static>(
    period: Duration,
    ask: impl Fn() -> Result<Status> + Send + 'static,
) -> Receiver<Status> {
    let (sender, statuses) = mpsc::channel();
    thread::spawn(move || {
        loop {
            thread::sleep(period);
            // Failures show in the title, once the figures are stale.
            let Ok(status) = ask() else { continue };
            if sender.send(status).is_err() {
                return;
            }
        }
    });
    statuses
}

/// Takes over the terminal for `work`, and then puts it back as it was.
fn with_terminal(work: impl FnOnce(&mut DefaultTerminal) -> io::Result<()>) -> Result<()> {
    let outcome = ratatui::try_init().and_then(|mut terminal| {
        // Blank cells are not drawn, and a terminal without an alternate screen still shows its old text.
        terminal.backend_mut().clear()?;
        let outcome = work(&mut terminal);
        if terminal.show_cursor().is_err() {
            // The terminal is gone. Its destructor would report that with `eprintln!`, which then panics.
            std::mem::forget(terminal);
        }
        outcome
    });
    // The terminal may be gone, and there is then nobody to tell.
    let _ = ratatui::try_restore();
    Ok(outcome?)
}

fn is_quit(key: KeyEvent) -> bool {
    match key.code {
        KeyCode::Char('c') => key.modifiers == KeyModifiers::CONTROL,
        KeyCode::Char('q') | KeyCode::Esc => true,
        _ => false,
    }
}

/// The view may scroll past the last row here. The next frame brings it back.
fn apply_key(view: &mut View, key: KeyCode) {
    match key {
        KeyCode::Char('s') => {
            view.order = view.order.next();
            view.first = 0;
        }
        KeyCode::Down | KeyCode::Char('j') => view.first += 1,
        KeyCode::Up | KeyCode::Char('k') => view.first = view.first.saturating_sub(1),
        KeyCode::PageDown | KeyCode::Char(' ') => view.first += view.page,
        KeyCode::PageUp => view.first = view.first.saturating_sub(view.page),
        KeyCode::Home => view.first = 0,
        KeyCode::End => view.first = usize::MAX,
        _ => {}
    }
}
