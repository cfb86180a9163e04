//! A tenant's request.

use crate::quantity::{InvalidValue, Memory, Share};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// Memory and share are per card.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    pub memory: Memory,
    pub core: Option<Share>,
    pub cards: CardCount,
    /// This is only a wish: on a card that cannot suspend, the slice is resident.
    #[serde(default)]
    pub suspendable: bool,
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of memory", self.memory)?;
        if let Some(share) = self.core {
            write!(f, " and {share} of the time")?;
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CardCount(u32);

impl CardCount {
    pub const ONE: Self = Self(1);
    pub const MAX: u32 = 16;
    const OUT_OF_RANGE: InvalidValue = InvalidValue("give a number of cards from 1 to 16");

    pub const fn get(self) -> u32 {
        self.0
    }
}

impl TryFrom<u32> for CardCount {
    type Error = InvalidValue;

    fn try_from(count: u32) -> Result<Self, InvalidValue> {
        (1..=Self::MAX).contains(&count).then_some(Self(count)).ok_or(Self::OUT_OF_RANGE)
    }
}

impl FromStr for CardCount {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.trim().parse::<u32>().map_err(|_| Self::OUT_OF_RANGE)?.try_into()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    Normal,
    High,
}

impl FromStr for Priority {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.trim().to_ascii_lowercase().as_str() {
            // xGPU calls the ordinary priority low.
            "normal" | "low" => Ok(Self::Normal),
            "high" => Ok(Self::High),
            _ => Err(InvalidValue("give high or normal")),
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Normal => "normal",
            Self::High => "high",
        })
    }
}

/// A name that is safe to show in terminals, logs and metrics.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TenantName(String);

impl TenantName {
    const MAX_LENGTH: usize = 63;

    /// The name of a tenant that was given none: its program and process id.
    pub fn derived(program: &str, pid: i32) -> Self {
        let file = program.rsplit('/').next().unwrap_or(program);
        let stem: String = file.chars().filter(|&c| Self::allows(c)).take(40).collect();
        format!("{stem}-{pid}").parse().unwrap_or_else(|_| Self(format!("tenant-{pid}")))
    }

    fn allows(c: char) -> bool {
        c.is_alphanumeric() || matches!(c, '-' | '_' | '.')
    }
}

impl FromStr for TenantName {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let valid = text.starts_with(char::is_alphanumeric)
            && text.chars().count() <= Self::MAX_LENGTH
            && text.chars().all(Self::allows);
        if !valid {
            return Err(InvalidValue(
                "a name has up to 63 letters, digits, '-', '_' or '.', and starts with a letter or digit",
            ));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for TenantName {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        text.parse()
    }
}

impl fmt::Display for TenantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_hold_no_control_characters_or_paths() {
        for text in ["", "a b", "../x", "\u{1b}[31m", "-x", &"n".repeat(64)] {
            assert!(text.parse::<TenantName>().is_err(), "{text:?}");
        }
        assert!("übung_2.a".parse::<TenantName>().is_ok());
    }

    #[test]
    fn any_program_gives_a_valid_name() {
        assert_eq!(TenantName::derived("/usr/bin/python3.11", 7).to_string(), "python3.11-7");
        assert_eq!(TenantName::derived("./my\n job", 7).to_string(), "myjob-7");
        assert_eq!(TenantName::derived("[", 7).to_string(), "tenant-7");
    }
}
