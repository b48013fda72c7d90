//! Looking at living groups from outside. A reader is no member: it takes no lock, and keeps no
//! group alive.

pub mod health;
pub mod http;
pub mod listing;
pub mod metrics;
pub mod screen;
pub mod snapshot;
pub mod table;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use vramcap_core::group;
use vramcap_core::ledger::Ledger;
use vramcap_core::settings::{Key, Settings};
use vramcap_core::text::printable;

use crate::flags::KeySet;
use crate::users;

/// The settings that say where groups live.
pub struct Whereabouts;

impl KeySet for Whereabouts {
    const KEYS: &[Key] = &[Key::StateDir, Key::Config];
}

/// Runs a subcommand about one group as that group's user, and passes on what it says.
pub fn as_user(
    name: &str,
    settings: &Settings,
    mut arguments: Vec<OsString>,
) -> anyhow::Result<ExitCode> {
    let user = users::find(name)?;
    users::require_root("--user")?;
    if settings.origins.contains_key(&Key::StateDir) {
        arguments.extend(["--state-dir".into(), settings.state_dir.clone().into()]);
    }
    let answer = users::run_as(user, &arguments)?;
    for line in answer.stderr.lines() {
        crate::say(line.trim_start_matches("vramcap: "));
    }
    for line in answer.stdout.lines() {
        // The exit status stands even if nobody reads this.
        let _ = writeln!(io::stdout(), "{}", printable(line));
    }
    Ok(answer.code.into())
}

/// Refuses a name that no group can have.
pub fn check_name(name: &str) -> anyhow::Result<&str> {
    group::check_name(name).map_err(|cause| anyhow::anyhow!("invalid group {name:?}: {cause}"))
}

/// The group, which must be living.
pub fn open(state_dir: &Path, name: &str) -> io::Result<Ledger> {
    group::open(state_dir, name)?.ok_or_else(|| {
        let message = format!("no such group: {name:?} in state_dir {state_dir:?}");
        io::Error::new(io::ErrorKind::NotFound, message)
    })
}

/// The group named `only`, or else every living one. Each may fail to open by itself.
fn open_each(
    state_dir: &Path,
    only: Option<&str>,
) -> io::Result<Vec<(String, io::Result<Ledger>)>> {
    if let Some(name) = only {
        return Ok(vec![(name.into(), open(state_dir, name))]);
    }
    let living = |name: String| {
        let ledger = group::open(state_dir, &name).transpose()?;
        Some((name, ledger))
    };
    Ok(group::names(state_dir)?
        .into_iter()
        .filter_map(living)
        .collect())
}
