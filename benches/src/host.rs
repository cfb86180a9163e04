//! A host whose processors are all wanted by other programs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

const SPINNERS_PER_CORE: usize = 2;

/// Runs `measure`, if `is_busy` beside threads that never sleep.
pub fn on_host<T>(is_busy: bool, measure: impl FnOnce() -> T) -> T {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..if is_busy { SPINNERS_PER_CORE * cores } else { 0 } {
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
