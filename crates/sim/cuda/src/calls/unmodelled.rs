//! The public functions that no other file declares, and the way to the private ones. All answer "not supported".

use crate::ffi::{Error, Outcome};
use gpuslice_sim::notices;

fn refuse(call: &str) -> Outcome {
    notices::note_unmodelled(call);
    Err(Error::NotSupported)
}

include!(concat!(env!("OUT_DIR"), "/unmodelled.rs"));
