//! The parts of the node that watch its tenants' use, and that report on it.

use crate::audit::{auditor::Auditor, survey::Survey};
use crate::history::recorder::Recorder;
use crate::notices::Notices;
use crate::suspension::announcer::Announcer;

pub struct Watch {
    /// The latest survey.
    pub survey: Survey,
    pub auditor: Auditor,
    pub recorder: Recorder,
    pub announcer: Announcer,
    pub notices: Notices,
    /// Why the settings file is not wholly in force.
    pub settings_problem: Option<String>,
}
