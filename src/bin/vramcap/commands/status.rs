//! `vramcap status`: the living groups, as a table or as JSON.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use vramcap_core::text::printable;

use crate::flags::SettingFlags;
use crate::monitor::snapshot::Group;
use crate::monitor::{self, Whereabouts, table};

const FORMAT_VERSION: u64 = 1;

/// Show the living groups: their members, use, peak and limit
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap status
  vramcap status triton --json | jq '.groups[0].devices[0].used'

The exit status is 125 if GROUP does not exist, or if a group cannot be read.")]
pub struct Status {
    /// Show only this group
    group: Option<String>,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
}

#[derive(Serialize)]
struct Listing {
    format_version: u64,
    groups: Vec<Group>,
}

impl Status {
    pub fn execute(self) -> Result<ExitCode> {
        let only = self.group.as_deref().map(monitor::check_name).transpose()?;
        let state_dir = self.settings.load()?.state_dir;
        let mut groups = Vec::new();
        let mut all_read = true;
        for (_, ledger) in monitor::open_each(&state_dir, only)? {
            match ledger.and_then(|ledger| Group::of(&ledger)) {
                Ok(group) => groups.push(group),
                Err(error) => {
                    crate::say(error);
                    all_read = false;
                }
            }
        }
        let mut out = io::stdout().lock();
        if self.json {
            let listing = Listing {
                format_version: FORMAT_VERSION,
                groups,
            };
            writeln!(out, "{}", serde_json::to_string_pretty(&listing)?)?;
        } else if !groups.is_empty() {
            let tables: Vec<String> = groups.iter().map(as_table).collect();
            writeln!(out, "{}", tables.join("\n\n"))?;
        } else if all_read {
            writeln!(
                out,
                "no groups in {}",
                printable(&state_dir.to_string_lossy())
            )?;
        }
        Ok(ExitCode::from(if all_read {
            0
        } else {
            crate::OWN_FAILURE
        }))
    }
}

fn as_table(group: &Group) -> String {
    let parts = [
        vec![table::title(group)],
        table::devices(group),
        table::members(group),
    ];
    parts.concat().join("\n")
}
