//! `vramcap doctor`: what holds on this machine.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::doctor::{Findings, Probe, text};
use crate::flags::SettingFlags;
use crate::flags::durations::parse_timeout;
use crate::job::Simulate;

/// Try every route and each kind of spill against the installed driver, and say what holds here
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap doctor
  vramcap doctor --json > doctor.json
  vramcap doctor --spill 16GiB
  vramcap doctor --simulate 12GiB

Routes and spill are tried on CUDA's first device. Spill pins host memory for a moment: up to
--spill, or else the lesser of the card's size and half of what the host has available.
The exit status is 1 if there is no GPU, or a problem was found.")]
pub struct Doctor {
    /// Print the findings as JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    /// Call it a hang when one experiment takes longer than this
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    simulate: Simulate,
    #[command(flatten)]
    settings: SettingFlags,
}

impl Doctor {
    pub fn execute(self) -> Result<ExitCode> {
        if let Some(probe) = Probe::asked_for() {
            return probe?.execute();
        }
        let found = Findings::gather(self.settings.load(), &self.simulate, self.timeout)?;
        let mut out = io::stdout().lock();
        let written = if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&found)?)
        } else {
            text::write(&mut out, &found)
        };
        // A problem stands even if nobody reads of it.
        if !found.problems.is_empty() {
            return Ok(ExitCode::FAILURE);
        }
        written?;
        Ok(ExitCode::SUCCESS)
    }
}
