//! `vramcap health`: a verdict on one group, for probes and scripts.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::flags::SettingFlags;
use crate::monitor::health::Rule;
use crate::monitor::{self, Whereabouts};

/// Say whether a group gets the memory that it asks for: exit 0 if so, or 1 with the reason
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap health triton
  vramcap health triton --refusals 10 --window 5m --above 95

A group that does not exist is unhealthy. A refusal is recovered, and does not count, when the same
process gets at least that size within a second.")]
pub struct Health {
    /// The group to check
    group: String,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
    #[command(flatten)]
    rule: Rule,
}

impl Health {
    pub fn execute(self) -> Result<ExitCode> {
        let (name, rule) = (monitor::check_name(&self.group)?, self.rule.checked()?);
        let state_dir = self.settings.load()?.state_dir;
        let verdict = rule.verdict(name, monitor::open(&state_dir, name));
        let (Ok(line) | Err(line)) = &verdict;
        // The verdict stands even if nobody reads it.
        let _ = writeln!(io::stdout(), "{line}");
        Ok(ExitCode::from(u8::from(verdict.is_err())))
    }
}
