//! What the stand-in libraries tell a program's user.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Mutex;

const VARIABLE: &str = "GPUSLICE_NAME_UNSUPPORTED";

pub fn say_once(line: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // A fork may have caught the lock held.
    if SAID.try_lock().is_ok_and(|mut said| said.insert(line.clone())) {
        let _ = writeln!(io::stderr(), "gpuslice: {line}");
    }
}

/// Only on request, since monitors ask for much that they can do without.
pub fn note_unmodelled(function: &str) {
    if std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty()) {
        say_once(format!("{function} is not simulated"));
    }
}
