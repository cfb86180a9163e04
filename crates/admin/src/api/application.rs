//! Requests for slices, as the daemon takes them and as they travel.

use crate::api::admit_request::MemoryLimit as WireLimit;
use crate::api::{self, admit_request::Memory as WireMemory, resize_request::Memory as NewMemory};
use gpuslice_allocation::{CardCount, Change, InvalidValue, Memory, Priority, Share, TenantName};

const LONGEST_COMMAND: usize = 80;
const LONGEST_TEXT: usize = 1024;

/// The request of a would-be tenant. `AdmitRequest` in `proto/admin.proto` explains the fields.
#[derive(Debug, Clone)]
pub struct Application {
    pub name: Option<TenantName>,
    pub program: String,
    pub command: String,
    pub memory: Option<Memory>,
    pub memory_limit: Option<Memory>,
    pub core: Option<Share>,
    pub cards: CardCount,
    pub priority: Priority,
    pub candidates: Option<String>,
    /// The UUID of the card that the daemon has shown a program already. It is not sent over the API.
    pub chosen_card: Option<String>,
    pub without_shim: bool,
    pub request_id: Option<String>,
    pub wait: bool,
    pub time_limit_seconds: Option<u64>,
    pub for_parent: bool,
    pub owner: Option<String>,
    pub suspendable: Option<bool>,
    pub isolated: bool,
    /// The tenant's programs would find an MPS control daemon. Our daemon finds that out itself.
    pub reaches_mps: bool,
}

impl Application {
    /// This works only in the daemon, whose server has replaced the owner's name by the user's number.
    pub fn owners_uid(&self) -> Option<u32> {
        self.owner.as_ref()?.parse().ok()
    }

    /// Asks for one slice of the user's default size.
    pub fn for_command(words: &[String]) -> Self {
        Self {
            name: None,
            program: format!("{:.LONGEST_TEXT$}", words.first().map_or("", |word| word)),
            command: command_label(words),
            memory: None,
            memory_limit: None,
            core: None,
            cards: CardCount::ONE,
            priority: Priority::Normal,
            candidates: None,
            chosen_card: None,
            without_shim: false,
            request_id: None,
            wait: false,
            time_limit_seconds: None,
            for_parent: false,
            owner: None,
            suspendable: None,
            isolated: false,
            reaches_mps: false,
        }
    }
}

/// The program, with the script or module that it runs. Other arguments may hold secrets.
pub fn command_label(words: &[String]) -> String {
    let file = |word: &String| word.rsplit('/').next().unwrap_or_default().to_string();
    let is_script = |word: &String| {
        [".py", ".sh", ".ipynb", ".jl", ".R"].iter().any(|end| word.ends_with(end))
            && !word.contains([' ', '='])
    };
    let Some(program) = words.first() else { return String::new() };
    let is_run_by_python = |before: &String, word: &String| {
        program.contains("python") && (before == "-m" || (before == program && word.starts_with('/')))
    };
    let mut first_pairs = words.windows(2).take(3);
    let label = match first_pairs.find(|pair| is_script(&pair[1]) || is_run_by_python(&pair[0], &pair[1])) {
        Some(pair) => format!("{} {}", file(program), file(&pair[1])),
        None => file(program),
    };
    format!("{label:.LONGEST_COMMAND$}")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tenure {
    /// The slices last until the caller and its descendants have ended.
    Process,
    UntilDeleted,
}

impl From<Application> for api::AdmitRequest {
    fn from(application: Application) -> Self {
        Self {
            name: application.name.map(|name| name.to_string()).unwrap_or_default(),
            program: application.program,
            command: application.command,
            memory: application.memory.map(|memory| match memory {
                Memory::Amount(bytes) => WireMemory::MemoryBytes(bytes.0),
                Memory::Millionths(part) => WireMemory::MemoryMillionths(part),
            }),
            memory_limit: application.memory_limit.map(|limit| match limit {
                Memory::Amount(bytes) => WireLimit::MemoryLimitBytes(bytes.0),
                Memory::Millionths(part) => WireLimit::MemoryLimitMillionths(part),
            }),
            core_percent: application.core.map(u32::from),
            cards: application.cards.get(),
            high_priority: application.priority == Priority::High,
            candidates: application.candidates,
            without_shim: application.without_shim,
            request_id: application.request_id,
            wait: application.wait,
            time_limit_seconds: application.time_limit_seconds,
            for_parent: application.for_parent,
            owner: application.owner,
            suspendable: application.suspendable,
            isolated: application.isolated,
        }
    }
}

impl TryFrom<api::AdmitRequest> for Application {
    type Error = InvalidValue;

    fn try_from(wire: api::AdmitRequest) -> Result<Self, InvalidValue> {
        let memory = wire.memory.map(|memory| match memory {
            WireMemory::MemoryBytes(bytes) => Memory::amount(bytes),
            WireMemory::MemoryMillionths(part) => Memory::millionths(part),
        });
        let memory_limit = wire.memory_limit.map(|limit| match limit {
            WireLimit::MemoryLimitBytes(bytes) => Memory::amount(bytes),
            WireLimit::MemoryLimitMillionths(part) => Memory::millionths(part),
        });
        let command = if wire.command.is_empty() {
            command_label(std::slice::from_ref(&wire.program))
        } else {
            wire.command
        };
        // Texts are cut short, since the daemon keeps them for as long as the job waits.
        let short = |text: String| format!("{text:.LONGEST_TEXT$}");
        Ok(Self {
            name: if wire.name.is_empty() { None } else { Some(wire.name.parse()?) },
            program: wire.program,
            command: format!("{command:.LONGEST_COMMAND$}").replace(char::is_control, "?"),
            memory: memory.transpose()?,
            memory_limit: memory_limit.transpose()?,
            core: wire.core_percent.map(TryInto::try_into).transpose()?,
            cards: wire.cards.try_into()?,
            priority: if wire.high_priority { Priority::High } else { Priority::Normal },
            candidates: wire.candidates.map(short),
            chosen_card: None,
            without_shim: wire.without_shim,
            wait: wire.wait && wire.request_id.is_some(),
            request_id: wire.request_id.map(short),
            time_limit_seconds: wire.time_limit_seconds,
            for_parent: wire.for_parent,
            owner: wire.owner,
            suspendable: wire.suspendable,
            isolated: wire.isolated,
            reaches_mps: false,
        })
    }
}

impl api::ResizeRequest {
    pub fn new(name: String, Change { memory, core }: Change) -> Self {
        let memory = memory.map(|memory| match memory {
            Memory::Amount(bytes) => NewMemory::MemoryBytes(bytes.0),
            Memory::Millionths(part) => NewMemory::MemoryMillionths(part),
        });
        Self { name, memory, core_percent: core.map(|share| share.map_or(0, u32::from)) }
    }

    pub fn change(&self) -> Result<Change, InvalidValue> {
        let memory = self.memory.map(|memory| match memory {
            NewMemory::MemoryBytes(bytes) => Memory::amount(bytes),
            NewMemory::MemoryMillionths(part) => Memory::millionths(part),
        });
        let memory = memory.transpose()?;
        let core = match self.core_percent {
            None => None,
            // Zero takes the share away.
            Some(0) => Some(None),
            Some(percent) => Some(Some(percent.try_into()?)),
        };
        Change::new(memory, core)
    }
}

#[cfg(test)]
mod tests {
    use super::command_label;

    #[test]
    fn a_label_has_the_script_and_no_other_argument() {
        for (line, label) in [
            ("/usr/bin/python3 -u jobs/train.py --token secret", "python3 train.py"),
            ("python -m vllm.serve --key secret", "python vllm.serve"),
            ("./server --password=secret.py", "server"),
        ] {
            assert_eq!(command_label(&Vec::from_iter(line.split(' ').map(String::from))), label);
        }
    }
}
