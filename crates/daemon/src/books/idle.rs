//! Decides when a job that runs no kernel is suspended, warned or ended. Times are in seconds of being idle.

/// The longest time between the warning and the end.
const LONGEST_NOTICE: u64 = 600;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Suspend,
    /// Tell the job that it will be ended after so many more seconds.
    Warn(u64),
    End,
}

/// One unbroken time without a kernel.
#[derive(Default)]
pub struct IdleSpell {
    length: u64,
    suspended_at: u64,
    warned_at: Option<u64>,
}

impl IdleSpell {
    /// Notes that the job has now been idle for `length`, and returns the step that is due.
    ///
    /// A job that was woken without running a kernel is suspended again. No job is ended without its notice.
    pub fn advance(
        &mut self,
        length: u64,
        suspend_after: Option<u64>,
        end_after: Option<u64>,
    ) -> Option<Step> {
        if length < self.length {
            *self = Self::default();
        }
        self.length = length;
        if let Some(timeout) = end_after {
            let notice = timeout.div_ceil(2).min(LONGEST_NOTICE);
            match self.warned_at {
                None if length + notice >= timeout && length > 0 => {
                    self.warned_at = Some(length);
                    return Some(Step::Warn(notice));
                }
                Some(warned_at) if length >= timeout.max(warned_at + notice) => return Some(Step::End),
                _ => {}
            }
        }
        if length - self.suspended_at < suspend_after? {
            return None;
        }
        self.suspended_at = length;
        Some(Step::Suspend)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(lengths: impl Iterator<Item = u64>, suspend_after: Option<u64>) -> Vec<(u64, Step)> {
        let mut spell = IdleSpell::default();
        lengths
            .filter_map(|length| Some((length, spell.advance(length, suspend_after, Some(3600))?)))
            .collect()
    }

    #[test]
    fn work_after_a_warning_starts_the_count_again() {
        let expected = [(3000, Step::Warn(600)), (3000, Step::Warn(600)), (3600, Step::End)];
        assert_eq!(steps((0..3500).chain(0..=3600), None), expected);
    }

    #[test]
    fn a_job_that_is_past_a_new_timeout_still_gets_its_notice() {
        let expected = [(9000, Step::Warn(600)), (9001, Step::Suspend), (9600, Step::End)];
        assert_eq!(steps(9000..=9600, Some(1000)), expected);
    }
}
