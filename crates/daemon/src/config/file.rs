//! `config.toml`: the daemon's options, and the rules for users.

use super::simulation::Simulation;
use crate::audit::violations::OnViolation;
use crate::error::{Error, OnPath};
use crate::state::files::write_atomically;
use crate::state::writer::Writer;
use gpuslice_admin::Home;
use gpuslice_allocation::{Bytes, Factor, Memory, Share, Strategy};
use gpuslice_timeshare::Policy;
use serde::{Deserialize, Deserializer, de::Error as _};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt::Display, fs, io::ErrorKind, net::SocketAddr, str::FromStr};

pub const SYSTEM_FILE: &str = "/etc/gpuslice/config.toml";
pub const METRICS_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 2112);
/// This file in the state folder keeps the last settings that had no mistake.
const LAST_GOOD: &str = "last-good-config.toml";
const LARGEST_FILE: u64 = 1 << 20;

/// Reads a value as the command line would give it, whether or not the file has it in quotes.
fn text<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(value)? {
        toml::Value::String(text) => text,
        toml::Value::Array(list) => {
            let word = |item: &toml::Value| item.as_str().map_or_else(|| item.to_string(), String::from);
            Vec::from_iter(list.iter().map(word)).join(",")
        }
        other => other.to_string(),
    })
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(value: D) -> Result<Option<T>, D::Error> {
    text(value)?.trim().parse().map(Some).map_err(D::Error::custom)
}

fn switch<'de, D: Deserializer<'de>>(value: D) -> Result<Option<bool>, D::Error> {
    text(value)?.trim().to_lowercase().parse().map(Some).map_err(|_| D::Error::custom("give true or false"))
}

fn count<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u32>, D::Error> {
    let given = text(value)?;
    let digits = given.trim().trim_end_matches('%').trim_end();
    digits.parse().map(Some).map_err(|_| D::Error::custom("give a whole number"))
}

fn amount<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Bytes>, D::Error> {
    match text(value)?.parse().map_err(D::Error::custom)? {
        Memory::Amount(bytes) => Ok(Some(bytes)),
        Memory::Millionths(_) => {
            Err(D::Error::custom("a limit is over all cards, so give an amount such as 40Gi"))
        }
    }
}

/// `none` is read as the longest time, so that it lifts a limit that a more general section sets.
fn span<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    // In lower case, `M` is minutes and not months.
    match text(value)?.trim().to_lowercase().as_str() {
        "none" => Ok(Some(Duration::MAX)),
        given => match humantime::parse_duration(given) {
            Ok(span) if span.as_secs() > 0 => Ok(Some(span)),
            _ => Err(D::Error::custom("give a time with its unit, such as 90m, 12h or 7d, or none")),
        },
    }
}

fn weight<'de, D: Deserializer<'de>>(value: D) -> Result<Option<f64>, D::Error> {
    let weight = text(value)?.trim().parse().ok().filter(|weight| (0.01..=1000.0).contains(weight));
    weight.map(Some).ok_or(D::Error::custom("give a number from 0.01 to 1000"))
}

fn card_indices<'de, D: Deserializer<'de>>(value: D) -> Result<Option<BTreeSet<u32>>, D::Error> {
    let unreadable = || D::Error::custom("give cards' numbers, such as \"0-3,6\" or [0, 1]");
    let mut indices = BTreeSet::new();
    for entry in text(value)?.split(',').filter(|entry| !entry.trim().is_empty()) {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        match [first, last].map(|index| index.trim().parse::<u32>()) {
            [Ok(first), Ok(last)] if first <= last && last < u64::BITS => indices.extend(first..=last),
            _ => return Err(unreadable()),
        }
    }
    Ok(Some(indices))
}

fn default_policy<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Policy>, D::Error> {
    parsed(value)?.map(Policy::as_default).transpose().map_err(serde::de::Error::custom)
}

fn cards<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<Simulation>, D::Error> {
    let list = text(value)?;
    list.split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(|name| name.parse().map_err(D::Error::custom))
        .collect()
}

fn address<'de, D: Deserializer<'de>>(value: D) -> Result<Option<SocketAddr>, D::Error> {
    match text(value)?.trim() {
        "true" => Ok(Some(METRICS_ADDRESS)),
        "false" => Ok(None),
        given => given
            .parse()
            .map(Some)
            .map_err(|_| D::Error::custom("give true, or an address such as 127.0.0.1:2112")),
    }
}

/// One section's rules. A rule that it leaves out comes from a more general section.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UserRules {
    #[serde(alias = "default-memory", deserialize_with = "parsed")]
    pub default_memory: Option<Memory>,
    #[serde(alias = "default-core", deserialize_with = "parsed")]
    pub default_core: Option<Share>,
    #[serde(alias = "max-memory", deserialize_with = "amount")]
    pub max_memory: Option<Bytes>,
    #[serde(alias = "max-core", deserialize_with = "count")]
    pub max_core: Option<u32>,
    #[serde(alias = "max-slices", deserialize_with = "count")]
    pub max_slices: Option<u32>,
    /// The three totals limit the sum over all users whom the section covers.
    #[serde(alias = "total-memory", deserialize_with = "amount")]
    pub total_memory: Option<Bytes>,
    #[serde(alias = "total-core", deserialize_with = "count")]
    pub total_core: Option<u32>,
    #[serde(alias = "total-slices", deserialize_with = "count")]
    pub total_slices: Option<u32>,
    #[serde(alias = "high-priority", deserialize_with = "switch")]
    pub high_priority: Option<bool>,
    /// This is the default for slices whose request does not say.
    #[serde(deserialize_with = "switch")]
    pub suspendable: Option<bool>,
    /// How far a slice of `gpuslice auto` may grow.
    #[serde(alias = "auto-memory-limit", deserialize_with = "parsed")]
    pub auto_memory_limit: Option<Memory>,
    #[serde(alias = "max-time", deserialize_with = "span")]
    pub max_time: Option<Duration>,
    #[serde(alias = "default-time", deserialize_with = "span")]
    pub default_time: Option<Duration>,
    #[serde(alias = "suspend-idle-after", deserialize_with = "span")]
    pub suspend_idle_after: Option<Duration>,
    #[serde(alias = "end-idle-after", deserialize_with = "span")]
    pub end_idle_after: Option<Duration>,
    #[serde(alias = "max-cards", deserialize_with = "count")]
    pub max_cards: Option<u32>,
    #[serde(deserialize_with = "card_indices")]
    pub cards: Option<BTreeSet<u32>>,
    #[serde(alias = "may-create", deserialize_with = "switch")]
    pub may_create: Option<bool>,
    #[serde(deserialize_with = "weight")]
    pub weight: Option<f64>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "default_policy")]
    pub policy: Option<Policy>,
    #[serde(deserialize_with = "parsed")]
    pub placement: Option<Strategy>,
    #[serde(alias = "spare-cards", deserialize_with = "count")]
    pub spare_cards: Option<u32>,
    #[serde(deserialize_with = "parsed")]
    pub overbook: Option<Factor>,
    #[serde(alias = "on-violation", deserialize_with = "parsed")]
    pub on_violation: Option<OnViolation>,
    #[serde(deserialize_with = "address")]
    pub metrics: Option<SocketAddr>,
    #[serde(alias = "cdi-folder")]
    pub cdi_folder: Option<PathBuf>,
    #[serde(alias = "runtime-folder")]
    pub runtime_folder: Option<PathBuf>,
    #[serde(alias = "log-json", deserialize_with = "switch")]
    pub log_json: Option<bool>,
    #[serde(deserialize_with = "cards")]
    pub simulate: Vec<Simulation>,
    pub everyone: UserRules,
    /// The keys of `group` and `user` are names or numbers.
    #[serde(alias = "groups")]
    pub group: BTreeMap<String, UserRules>,
    #[serde(alias = "users")]
    pub user: BTreeMap<String, UserRules>,
}

fn parse(text: &str, path: &Path) -> Result<Config, Error> {
    toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let index = text.get(..offset).unwrap_or(text).matches('\n').count();
        let line = text.lines().nth(index).unwrap_or_default().trim();
        let cause = error.message().replace('\n', "; ");
        let message = format!("{}, line {} ({line:.80}): {cause}", path.display(), index + 1);
        Error::BadSettings(message.replace(char::is_control, "?"))
    })
}

/// Where a daemon's settings come from.
#[derive(Debug, Clone)]
pub struct ConfigSource {
    home: Home,
    /// The file that the command line names, if it names one.
    path: Option<PathBuf>,
    /// The command line's options, which go before the file's.
    options: Config,
}

pub struct Loaded {
    pub config: Config,
    /// The file's mistake, if the last good settings stand in for it.
    pub problem: Option<String>,
    text: Option<String>,
}

impl ConfigSource {
    pub fn new(home: Home, path: Option<PathBuf>, options: Config) -> Self {
        Self { home, path, options }
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// Returns the file's settings and its text.
    /// Only the machine's own daemon reads the system's file, which may be missing.
    fn read(&self) -> Result<(Config, Option<String>), Error> {
        let system_file = self.home.is_system().then_some(Path::new(SYSTEM_FILE));
        let Some(path) = self.path.as_deref().or(system_file) else { return Ok((Config::default(), None)) };
        match fs::metadata(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && self.path.is_none() => {
                Ok((Config::default(), Some(String::new())))
            }
            Ok(file) if file.len() > LARGEST_FILE => {
                Err(Error::BadSettings(format!("{} is larger than 1 MiB", path.display())))
            }
            _ => {
                let text = String::from_utf8_lossy(&fs::read(path).on("read", path)?).into_owned();
                Ok((parse(&text, path)?, Some(text)))
            }
        }
    }

    fn with_options(&self, file: Config) -> Config {
        let given = self.options.clone();
        Config {
            policy: given.policy.or(file.policy),
            placement: given.placement.or(file.placement),
            overbook: given.overbook.or(file.overbook),
            on_violation: given.on_violation.or(file.on_violation),
            // A bare `--metrics` only switches the metrics on, so the file's address goes before the default one.
            metrics: given
                .metrics
                .filter(|address| *address != METRICS_ADDRESS)
                .or(file.metrics)
                .or(given.metrics),
            cdi_folder: given.cdi_folder.or(file.cdi_folder),
            runtime_folder: given.runtime_folder.or(file.runtime_folder),
            log_json: given.log_json.or(file.log_json),
            simulate: if given.simulate.is_empty() { file.simulate } else { given.simulate },
            ..file
        }
    }

    /// Reads the settings for a running daemon. It fails on a mistake, and the daemon keeps those that it has.
    pub fn reload(&self) -> Result<Loaded, Error> {
        let (file, text) = self.read()?;
        Ok(Loaded { config: self.with_options(file), problem: None, text })
    }

    /// Reads the settings for a start.
    /// The last good ones stand in for a file with a mistake, since tenants need their daemon.
    pub fn load(&self) -> Result<Loaded, Error> {
        self.reload().or_else(|mistake| {
            let path = self.home.path().join(LAST_GOOD);
            let Some(file) = fs::read_to_string(&path).ok().and_then(|text| parse(&text, &path).ok()) else {
                return Err(mistake);
            };
            Ok(Loaded { config: self.with_options(file), problem: Some(mistake.to_string()), text: None })
        })
    }

    /// Saves the file's text as the last good settings.
    pub(crate) fn keep(&self, loaded: &Loaded, writer: &Writer) {
        if let Some(text) = loaded.text.clone() {
            let path = self.home.path().join(LAST_GOOD);
            writer.change(path, move |path| write_atomically(path, text.as_bytes(), 0o600));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_type_it_means_the_same() {
        let read = |text: &str| format!("{:?}", parse(text, "f".as_ref()).unwrap());
        let clean = read(
            "policy = \"elastic\"\nsimulate = [\"t4\"]\n[user.ann]\nmax_memory = \"40Gi\"\nmax_core = 200\nhigh_priority = true\nmax_time = \"90m\"\ncards = [0, 1, 2, 5]\nweight = 2.0\n",
        );
        let typed = "\u{feff}policy = ' Elastic'\r\nsimulate = 'T4'\r\n[users.\"ann\"] # her\r\n\tmax-memory = '40 GB'\r\nmax-core = '200%'\r\nhigh-priority = 'True'\r\nmax-time = '1H 30 min'\r\ncards = '0 - 2, 5,'\r\nweight = '2'";
        assert_eq!(read(typed), clean);
    }

    #[test]
    fn a_mistake_names_its_line_and_its_cause() {
        for (text, named) in [
            ("\n[everyone]\nmax_memory = 40", "line 3 (max_memory = 40): the number has no unit"),
            ("[everyone]\n\nmax_mem = '1Gi'", "line 3 (max_mem = '1Gi'): unknown field `max_mem`"),
            ("[everyone]\nmax_time = 24", "line 2 (max_time = 24): give a time with its unit"),
            ("[everyone]\ncards = '3-1'", "give cards' numbers"),
            ("[everyone]\nweight = 0", "from 0.01 to 1000"),
            ("policy = 'fair'", "line 1 (policy = 'fair')"),
            ("# a\npolicy = hybrid", "line 2 (policy = hybrid)"),
        ] {
            let error = parse(text, "f".as_ref()).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn the_manuals_files_are_valid() {
        let page = include_str!("../../../../docs/shared-server.md");
        let files: Vec<&str> =
            page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        assert!(!files.is_empty() && files.iter().all(|text| parse(text, "f".as_ref()).is_ok()));
    }
}
