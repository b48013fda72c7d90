//! Looking at living groups from outside. A reader is no member: it takes no lock, and keeps no
//! group alive.

pub mod above;
mod forecast;
pub mod health;
pub mod http;
pub mod listing;
pub mod machine;
pub mod metrics;
mod reach;
pub mod screen;
pub mod snapshot;
pub mod table;
mod users;
pub mod versions;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use vramcap_core::ledger::Ledger;
use vramcap_core::settings::{Key, Settings};
use vramcap_core::store::StateDir;
use vramcap_core::units::{check_group_name, printable};

use crate::flags::KeySet;
use crate::stderr::say;

/// The settings that say where groups live.
pub struct Whereabouts;

impl KeySet for Whereabouts {
    const KEYS: &[Key] = &[Key::StateDir, Key::Config];
}

/// Runs a subcommand about one group as that group's user, and passes on what it says.
pub fn as_user(name: &str, settings: &Settings, mut arguments: Vec<OsString>) -> Result<ExitCode> {
    let user = users::find(name)?;
    users::require_root("--user")?;
    if settings.origins.contains_key(&Key::StateDir) {
        arguments.extend(["--state-dir".into(), settings.state_dir.clone().into()]);
    }
    let answer = users::run_as(user, &arguments)?;
    for line in answer.stderr.lines() {
        say(line.trim_start_matches("vramcap: "));
    }
    for line in answer.stdout.lines() {
        // The exit status stands even if nobody reads this.
        let _ = writeln!(io::stdout(), "{}", printable(line));
    }
    Ok(answer.code.into())
}

/// Refuses a name that no group can have.
pub fn check_name(name: &str) -> Result<&str> {
    check_group_name(name).map_err(|cause| anyhow::anyhow!("invalid group {name:?}: {cause}"))
}

/// The group, which must be living.
pub fn open(state_dir: &Path, name: &str) -> Result<Ledger> {
    let found = StateDir::new(state_dir).open(name)?.map(Ledger::from);
    found.with_context(|| format!("no such group: {name:?} in state_dir {state_dir:?}"))
}

/// The group named `only`, or else every living one. Each may fail to open by itself.
fn open_each(state_dir: &Path, only: Option<&str>) -> Result<Vec<(String, Result<Ledger>)>> {
    if let Some(name) = only {
        return Ok(vec![(name.into(), open(state_dir, name))]);
    }
    let folder = StateDir::new(state_dir);
    let living = |name: String| {
        let store = folder.open(&name).transpose()?;
        Some((name, store.map(Ledger::from).map_err(Into::into)))
    };
    let names = folder
        .group_names()
        .with_context(|| format!("state_dir {state_dir:?}"))?;
    Ok(names.into_iter().filter_map(living).collect())
}
