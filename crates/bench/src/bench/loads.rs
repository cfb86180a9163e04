//! The programs that a trial can run.

use super::plan::Plan;
use crate::workers::Shape;
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::{fmt, path::Path, time::Duration};

const MODELS: &str = include_str!("models.py");
pub const PROCESSES: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Load {
    Shape(Shape),
    /// The program runs `mid`, after it has been idle for the first part of the trial.
    Late,
    /// The program has the card open, and launches nothing.
    Idle,
    /// Several processes run `mid` in one tenant.
    Processes,
    Server {
        request_millis: u32,
    },
    Burner,
    GpuBurn,
    Model(&'static str),
    Command,
}

impl Load {
    /// The load that does the same work and fills the bare card by itself.
    pub fn yardstick(self) -> Self {
        match self {
            Self::Late | Self::Idle | Self::Processes | Self::Server { .. } => Self::Shape(Shape::Mid),
            Self::Shape(shape) if shape.rests() => Self::Shape(Shape::Mid),
            load => load,
        }
    }

    /// Returns the quota that the load is given, where the card has room.
    pub fn mib(self) -> usize {
        match self {
            Self::Model(_) | Self::Command => 16 << 10,
            Self::Processes => 4096,
            _ => 3072,
        }
    }

    pub fn words(self, plan: &Plan, mib: usize, rest: Duration, computes: bool) -> Result<Vec<OsString>> {
        let own = std::env::current_exe()?.into_os_string();
        let worker = |words: String| {
            let words: Vec<OsString> = words.split(' ').map(Into::into).collect();
            [own.clone(), "worker".into()].into_iter().chain(words)
        };
        let shell = |script: &str| ["sh", "-c", script, "sh"].map(OsString::from).into_iter();
        // Both burners take the same memory everywhere, so that their passes are as long on the bare card.
        let burned = mib / 2;
        Ok(match self {
            Self::Shape(shape) => worker(format!("load {shape}")).collect(),
            Self::Late => worker(format!("load mid --rest-millis {}", rest.as_millis())).collect(),
            Self::Idle => {
                worker(format!("load mid --rest-millis {}", Duration::from_hours(1).as_millis())).collect()
            }
            Self::Processes => shell(&format!("{}wait", r#""$@" & "#.repeat(PROCESSES)))
                .chain(worker("load mid".into()))
                .collect(),
            Self::Server { request_millis } => worker(format!("server {request_millis}")).collect(),
            Self::Burner => {
                worker(format!("burner --most-mib {burned}{}", if computes { " --check" } else { "" }))
                    .collect()
            }
            Self::GpuBurn => {
                let program = plan.extras.gpu_burn.as_deref().unwrap_or(Path::new("gpu_burn"));
                let program = program.canonicalize().with_context(|| format!("--gpu-burn {program:?}"))?;
                // gpu_burn looks for its comparison kernel in the current folder.
                let script = format!(r#"cd "${{1%/*}}" && exec "$1" -m {burned} 86400"#);
                shell(&script).chain([program.into()]).collect()
            }
            Self::Model(name) => {
                vec![plan.extras.python.clone().into(), "-c".into(), MODELS.into(), name.into()]
            }
            Self::Command => {
                let words = plan.command.iter().flat_map(|words| &words.0);
                words.map(|word| word.replace("{mem}", &mib.to_string()).into()).collect()
            }
        })
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shape(shape) => write!(f, "{shape}"),
            Self::Late => write!(f, "mid, idle at first"),
            Self::Idle => write!(f, "idle"),
            Self::Processes => write!(f, "{PROCESSES} processes"),
            Self::Server { request_millis } => write!(f, "serve {request_millis} ms"),
            Self::Burner => write!(f, "burner"),
            Self::GpuBurn => write!(f, "gpu_burn"),
            Self::Model(name) => write!(f, "{name}"),
            Self::Command => write!(f, "command"),
        }
    }
}
