//! Writes to stdout and stderr. Unlike `println!`, these do not panic when the write fails.

use std::fmt::Display;
use std::io::{self, Write};

pub fn print(text: impl AsRef<[u8]>) {
    // A reader such as `head` may leave early, and that is no failure of the command.
    let _ = io::stdout().write_all(text.as_ref());
}

pub fn print_line(line: impl Display) {
    print(format!("{line}\n"));
}

/// Tells the user something, on stderr.
pub fn say(line: &str) {
    // If stderr is closed, there is nowhere to report that.
    let _ = writeln!(io::stderr(), "gpuslice: {line}");
}
