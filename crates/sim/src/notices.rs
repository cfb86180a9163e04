//! The lines that the stand-in libraries print for a program's user.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Mutex;

const VARIABLE: &str = "GPUSLICE_NAME_UNSUPPORTED";

pub fn say_once(line: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // A fork may have caught the lock held.
    let Ok(mut said) = SAID.try_lock() else { return };
    let is_new = said.insert(line.clone());
    drop(said);
    if is_new {
        // A closed stderr must not harm the program.
        let _ = writeln!(io::stderr(), "gpuslice: {line}");
    }
}

/// Names the function only if the user has asked for that, since monitors try many calls that they can do without.
pub fn note_unmodelled(function: &str) {
    if std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty()) {
        say_once(format!("{function} is not simulated"));
    }
}
