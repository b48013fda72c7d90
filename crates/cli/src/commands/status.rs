//! `vramcap status`: the living groups, as a table or as JSON.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use vramcap_core::units::printable;

use crate::exit::OWN_FAILURE;
use crate::flags::SettingFlags;
use crate::monitor::health::{Checkup, Rule};
use crate::monitor::listing::{Reader, Whose};
use crate::monitor::versions::other_versions;
use crate::monitor::{self, Whereabouts, table};
use crate::stderr::say;

/// Show the living groups, what each user holds, and the queue
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap status
  vramcap status triton --json | jq '.groups[0].devices[0].used'

The exit status is 125 if GROUP does not exist, or if a group or the machine's policy cannot be read.")]
pub struct Status {
    /// Show only this group
    group: Option<String>,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    whose: Whose,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
    #[command(flatten)]
    rule: Rule,
}

impl Status {
    pub fn execute(self) -> Result<ExitCode> {
        let only = self.group.as_deref().map(monitor::check_name).transpose()?;
        let settings = self.settings.load()?;
        if !self.json {
            other_versions(&settings.state_dir).iter().for_each(say);
        }
        let reader = Reader::new(settings, self.whose.all_users, self.rule)?;
        let listing = reader.look(only)?;
        listing.unreadable.iter().for_each(|it| say(&it.error));
        listing.policy_error.iter().for_each(say);
        let (all_read, mut out) = (listing.unreadable.is_empty(), io::stdout().lock());
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&listing)?)?;
        } else {
            let groups = listing
                .groups
                .iter()
                .map(|it| as_table(it, reader.all_users));
            let nothing = (listing.groups.is_empty() && all_read).then(|| reader.nothing_found());
            let machine = table::machine(&listing, reader.all_users).into_iter();
            let machine = machine.filter(|_| only.is_none()).map(|it| it.join("\n"));
            let parts: Vec<String> = groups.chain(nothing).chain(machine).collect();
            if !parts.is_empty() {
                writeln!(out, "{}", parts.join("\n\n"))?;
            }
        }
        let is_whole = all_read && listing.policy_error.is_none();
        Ok(ExitCode::from(if is_whole { 0 } else { OWN_FAILURE }))
    }
}

fn as_table(
    Checkup {
        group, complaint, ..
    }: &Checkup,
    with_user: bool,
) -> String {
    let health = match complaint {
        Some(reason) => format!("  unhealthy: {}", printable(reason)),
        None => "  healthy".into(),
    };
    let parts = [
        vec![table::title(group, with_user)],
        table::devices(group),
        table::members(group),
        table::waiting(group),
        table::shown(group),
        vec![health],
    ];
    parts.concat().join("\n")
}
