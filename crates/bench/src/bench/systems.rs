//! The ways in which a tenant can be put on the card.

use super::plan::Words;
use crate::stage::Stage;
use gpuslice_timeshare::Policy;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::{path::Path, process::Command};

/// Ends the command's whole process group once our end of its stdin closes, however we end.
const GUARD: &str = r#"exec 3<&0
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep 2; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-"#;

#[derive(Debug, Clone, Copy)]
pub enum System<'a> {
    Bare,
    Gpuslice,
    Other(&'a Words),
}

pub struct Quota<'a> {
    pub number: usize,
    pub mib: usize,
    pub core: Option<u32>,
    pub high_priority: bool,
    pub policy: Policy,
    /// An empty folder that all tenants of the run share.
    pub folder: &'a Path,
}

impl System<'_> {
    pub const BARE: &'static str = "bare card";
    pub const GPUSLICE: &'static str = "gpuslice";
    pub const OTHER: &'static str = "compared";

    pub fn name(&self) -> &'static str {
        match self {
            Self::Bare => Self::BARE,
            Self::Gpuslice => Self::GPUSLICE,
            Self::Other(_) => Self::OTHER,
        }
    }

    fn prefix(&self, stage: &Stage, quota: &Quota) -> Vec<OsString> {
        let priority = if quota.high_priority { "high" } else { "normal" };
        match self {
            Self::Bare => Vec::new(),
            Self::Gpuslice => {
                let mut words: Vec<OsString> = vec![stage.program.clone().into(), "run".into()];
                words.push(format!("--memory={}Mi", quota.mib).into());
                words.push(format!("--priority={priority}").into());
                if let Some(core) = quota.core {
                    words.push(format!("--core={core}").into());
                }
                words.push("--".into());
                words
            }
            Self::Other(Words(words)) => {
                let values = [
                    ("{mem}", quota.mib.to_string()),
                    ("{core}", quota.core.unwrap_or(100).to_string()),
                    ("{priority}", priority.into()),
                    ("{policy}", (quota.policy as u8).to_string()),
                    ("{seat}", quota.number.to_string()),
                    ("{dir}", quota.folder.display().to_string()),
                ];
                let fill = |word: &String| {
                    values.iter().fold(word.clone(), |word, (name, value)| word.replace(name, value))
                };
                words.iter().map(|word| fill(word).into()).collect()
            }
        }
    }

    pub fn command(&self, stage: &Stage, quota: &Quota, words: Vec<OsString>) -> Command {
        let mut command = stage.bare("sh");
        command.args(["-c", GUARD, "sh"]).args(self.prefix(stage, quota)).args(words).process_group(0);
        command
    }
}
