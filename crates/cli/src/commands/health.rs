//! `vramcap health`: a verdict on one group, for probes and scripts.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::flags::SettingFlags;
use crate::monitor::health::Rule;
use crate::monitor::listing::Reader;
use crate::monitor::{self, Whereabouts};
use crate::stderr::say;

/// Say whether a group gets the memory that it asks for: exit 0 if so, or 1 with the reason
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap health triton
  vramcap health triton --refusals 10 --window 5m --above 95
  vramcap health triton --full-within 10m

A group is unhealthy if it does not exist, or if every process that used the GPU in it has ended. A
refusal is recovered, and does not count, when the same process gets at least that size within a second.")]
pub struct Health {
    /// The group to check
    group: String,
    /// Whose group it is; this needs root
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
    #[command(flatten)]
    rule: Rule,
}

impl Health {
    pub fn execute(self) -> Result<ExitCode> {
        let (name, settings) = (monitor::check_name(&self.group)?, self.settings.load()?);
        if let Some(user) = &self.user {
            let arguments = [vec!["health".into(), name.into()], self.rule.flags()].concat();
            return monitor::as_user(user, &settings, arguments);
        }
        let listing = Reader::new(settings, false, self.rule)?.look(Some(name))?;
        // Running jobs keep to the last good policy, so this is no fault of the group's.
        listing.policy_error.iter().for_each(say);
        let (lines, is_healthy) = listing.health();
        // The verdict stands even if nobody reads it.
        let _ = writeln!(io::stdout(), "{}", lines.join("\n"));
        Ok(ExitCode::from(u8::from(!is_healthy)))
    }
}
