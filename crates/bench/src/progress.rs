//! The reports by which a program tells how far it has got.

use gpuslice_daemon::now;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Read};

const LONGEST_LINE: usize = 4096;

/// Counts since the program began. Times are on the monotonic clock, in nanoseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub at: u64,
    /// Tells apart the processes that share one stream.
    pub source: u32,
    pub work: u64,
    pub faults: u64,
    pub held_mib: usize,
    /// The duration of the request that has just been served.
    pub latency: Option<u64>,
    pub rests_until: Option<u64>,
}

/// The first whole number after `label`.
fn number_after(line: &str, label: &str) -> Option<u64> {
    line.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}

impl Progress {
    pub fn now() -> Self {
        Self { at: now(), source: std::process::id(), ..Self::default() }
    }

    /// A line is our own JSON, a bare count, or gpu_burn's.
    fn parse(line: &str, arrived_at: u64) -> Option<Self> {
        let counted = |work, faults| Self { at: arrived_at, work, faults, ..Self::default() };
        if let Ok(own) = serde_json::from_str::<Self>(line)
            && own.at != 0
        {
            return Some(own);
        }
        if let Ok(work) = line.trim().parse() {
            return Some(counted(work, 0));
        }
        Some(counted(number_after(line, "proc'd:")?, number_after(line, "errors:")?))
    }
}

/// Reads to the end. gpu_burn ends a line only by starting the next, so a line is timed by its first byte.
pub fn read(output: impl Read, mut take: impl FnMut(Progress)) {
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    let mut began_at = 0;
    let mut last: Option<Progress> = None;
    while let Ok(bytes @ [_, ..]) = output.fill_buf() {
        let arrived_at = now();
        let length = bytes.len();
        for &byte in bytes {
            if line.is_empty() {
                began_at = arrived_at;
            }
            if !b"\r\n".contains(&byte) {
                if line.len() < LONGEST_LINE {
                    line.push(byte);
                }
                continue;
            }
            let progress = Progress::parse(&String::from_utf8_lossy(&line), began_at);
            line.clear();
            // A count that is only repeated says nothing of when the work was done.
            let is_news = |new: &Progress| {
                new.source != 0 || last.is_none_or(|last| (last.work, last.faults) != (new.work, new.faults))
            };
            if let Some(progress) = progress.filter(is_news) {
                last = Some(progress);
                take(progress);
            }
        }
        output.consume(length);
    }
}

#[cfg(test)]
mod tests {
    fn counts(output: &[u8]) -> Vec<(u64, u64)> {
        let mut counts = Vec::new();
        super::read(output, |progress| counts.push((progress.work, progress.faults)));
        counts
    }

    #[test]
    fn counts_are_found_among_other_output() {
        assert_eq!(counts(b"loading \xff\r\n 1 \r\n1\n-4\n{}\n2.5\n3\n"), [(1, 0), (3, 0)]);
    }

    #[test]
    fn gpu_burns_lines_give_work_and_errors() {
        let line = |done, errors| {
            format!("\r10.0%  proc'd: {done} (4000 Gflop/s)   errors: {errors}   temps: 50 C ")
        };
        let output =
            [line(3, "0"), line(3, "0"), line(6, "2  (WARNING!)"), "\n\tSummary at:   \n".into()].concat();
        assert_eq!(counts(output.as_bytes()), [(3, 0), (6, 2)]);
    }
}
