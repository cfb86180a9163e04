//! A stand-in for `nvidia-cuda-mps-control` and `nvidia-cuda-mps-server`. Its file's name says which it is.
//!
//! Clients still take turns on a simulated card, so nothing here shows what MPS gains.

mod control;

use gpuslice_sim::{BOARD_FILE, Board, MIB, MPS_SERVER, mps_socket, visible_cards};
use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

/// Reported: the server holds this much of each card.
const SERVER_MEMORY: u64 = 30 * MIB;

fn board() -> io::Result<Board> {
    Board::open(&std::env::current_exe()?.with_file_name(BOARD_FILE))
}

/// Prints the server's seat on the board and its cards, and holds those cards until the control daemon ends.
fn serve() -> io::Result<()> {
    let board = board()?;
    let own = board.join().ok_or(io::ErrorKind::OutOfMemory)?;
    let mut line = own.to_string();
    for place in visible_cards(&board) {
        let is_open = board.card(place, |card| {
            if card.open_context(own, None).is_err() {
                return false;
            }
            card.take(own, SERVER_MEMORY)
        });
        if !is_open {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        line += &format!(" {place}");
    }
    println!("{line}");
    io::read_to_string(io::stdin()).map(drop)
}

/// Passes each line of stdin to the control daemon, and prints its answers.
fn give_commands() -> io::Result<()> {
    for command in io::stdin().lock().lines() {
        let mut control = UnixStream::connect(mps_socket())
            .map_err(|_| io::Error::other("Cannot find MPS control daemon process"))?;
        writeln!(control, "{}", command?)?;
        io::copy(&mut control, &mut io::stdout())?;
    }
    Ok(())
}

fn run() -> io::Result<()> {
    let has = |options: &[&str]| std::env::args().any(|word| options.contains(&&*word));
    if std::env::current_exe()?.ends_with(MPS_SERVER) {
        serve()
    } else if has(&["-d"]) {
        control::start_in_background()
    } else if has(&["-f"]) {
        control::run(board()?, has(&["-M", "--multiuser-server"]))
    } else {
        give_commands()
    }
}

fn main() -> ExitCode {
    let Err(cause) = run() else { return ExitCode::SUCCESS };
    eprintln!("{cause}");
    ExitCode::FAILURE
}
