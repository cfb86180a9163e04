//! The host's processors: how much others use them, and making them busy on purpose.

use anyhow::Result;
use procfs::{CurrentSI, KernelStats};
use serde::Serialize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fmt, thread, time::Duration};

const SPINNERS_PER_CORE: usize = 2;

/// Runs `measure`. If `is_busy`, threads that never sleep run beside it.
pub fn on_host<T>(is_busy: bool, measure: impl FnOnce() -> T) -> T {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let spinners = if is_busy { SPINNERS_PER_CORE * cores } else { 0 };
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..spinners {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let result = measure();
        is_over.store(true, Relaxed);
        result
    })
}

/// The figures are means over the trials so far.
#[derive(Debug, Default, Serialize)]
pub struct HostLoad {
    pub cores: usize,
    /// The cores' worth that other programs used in the pauses between trials.
    pub cores_used_by_others: f64,
    /// The percentage of their time that a hypervisor took during the trials.
    pub stolen_percent: f64,
    #[serde(skip)]
    trials: u32,
}

/// The processors' ticks since the boot.
struct Ticks {
    all: f64,
    used: f64,
    stolen: f64,
}

impl Ticks {
    fn now() -> Result<Self> {
        let time = KernelStats::current()?.total;
        let used = time.user + time.nice + time.system;
        let stolen = time.steal.unwrap_or(0);
        let all = used + stolen + time.idle + time.iowait.unwrap_or(0);
        Ok(Self { all: all as f64, used: used as f64, stolen: stolen as f64 })
    }
}

impl HostLoad {
    /// Nothing of ours may be running when this is called.
    pub fn watch<T>(&mut self, trial: impl FnOnce() -> T) -> Result<T> {
        let before = Ticks::now()?;
        thread::sleep(Duration::from_millis(300));
        let at_start = Ticks::now()?;
        let outcome = trial();
        let at_end = Ticks::now()?;
        let used_in_pause = (at_start.used - before.used) / (at_start.all - before.all).max(1.0);
        let stolen_in_trial = (at_end.stolen - at_start.stolen) / (at_end.all - at_start.all).max(1.0);
        self.cores = KernelStats::current()?.cpu_time.len();
        self.trials += 1;
        let add = |mean: &mut f64, value: f64| *mean += (value - *mean) / f64::from(self.trials);
        add(&mut self.cores_used_by_others, used_in_pause * self.cores as f64);
        add(&mut self.stolen_percent, stolen_in_trial * 100.0);
        Ok(outcome)
    }

    /// The trials want four cores to themselves, or all that there are.
    pub fn spoils_the_run(&self) -> bool {
        self.cores_used_by_others > self.cores.saturating_sub(4) as f64 + 0.3 || self.stolen_percent >= 5.0
    }
}

impl fmt::Display for HostLoad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cores, cores_used_by_others: used, stolen_percent: stolen, .. } = self;
        write!(
            f,
            "Other programs used {used:.1} of the host's {cores} cores, and a hypervisor took {stolen:.0}% of their time."
        )?;
        let spoilt = " That spoils this run: the speeds that shares are measured against vary too much. Run it again on a quieter host.";
        f.write_str(if self.spoils_the_run() { spoilt } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::HostLoad;

    #[test]
    fn a_load_spoils_a_run_only_where_it_leaves_too_little() {
        let spoils = |(cores, cores_used_by_others, stolen_percent)| {
            HostLoad { cores, cores_used_by_others, stolen_percent, trials: 1 }.to_string().contains("spoils")
        };
        assert_eq!(
            [(2, 0.1, 1.0), (2, 1.0, 0.0), (64, 20.0, 0.0), (64, 0.0, 19.0)].map(spoils),
            [false, true, false, true]
        );
    }
}
