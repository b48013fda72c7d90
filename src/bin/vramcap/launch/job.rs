//! A process tree's group, and the environment that puts a command in it.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use vramcap_core::group;
use vramcap_core::ledger::Ledger;
use vramcap_core::report::{Exit, Report};
use vramcap_core::settings::{Key, Origin, Settings};

use super::{Simulate, libraries};

/// Keeps the group alive, so that its ledger can be read however the command ends.
pub struct Job {
    ledger: Ledger,
    variables: Vec<(String, OsString)>,
    // After the ledger: fields are dropped in order, and only a group that we have left can end.
    _leftovers: Leftovers,
}

impl Job {
    /// Checks all that can be checked before anything starts.
    pub fn prepare(mut settings: Settings, simulate: &Simulate) -> Result<Self> {
        check_outputs(&settings)?;
        let library = libraries::preload()?;
        let name = enter_group(&mut settings)?;
        let ledger = group::join(&settings.state_dir, &name, settings.founding_budget())?;
        if settings.report.is_some() {
            ledger.start_reporting();
        }
        let card_folder = settings
            .state_dir
            .join(format!(".card-{}", group::unique_suffix()));
        let mut variables = settings.variables();
        let preloads = libraries::ld_preload_with(&library, &simulate.runtime()?);
        variables.push(("LD_PRELOAD".into(), preloads));
        variables.extend(simulate.variables(&card_folder)?);
        let _leftovers = Leftovers {
            state_dir: settings.state_dir,
            name,
            card_folder,
        };
        Ok(Self {
            ledger,
            variables,
            _leftovers,
        })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// What the group has done so far, as the doing of the command `words`.
    pub fn report(&self, words: &[OsString], exit: Exit) -> Result<Report> {
        let command = words.iter().map(|word| word.to_string_lossy().into());
        Ok(Report {
            command: command.collect(),
            exit: Some(exit),
            ..Report::of(&self.ledger)?
        })
    }

    /// `words` is the program and its arguments.
    pub fn command(&self, words: &[OsString]) -> Command {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .envs(self.variables.iter().map(|(name, value)| (name, value)));
        command
    }
}

fn check_outputs(settings: &Settings) -> Result<()> {
    if let Some(path) = &settings.report {
        Report::check_writable(path).map_err(anyhow::Error::msg)?;
    }
    if let Some(path) = settings
        .log_file
        .as_ref()
        .filter(|path| path.is_file() || path.is_dir() || !path.exists())
    {
        let opened = OpenOptions::new().append(true).create(true).open(path);
        opened.with_context(|| format!("cannot write to log_file {path:?}"))?;
    }
    Ok(())
}

/// Settles which group the tree belongs to. Inside another `run` that is the outer one's, because
/// any other would be a way out of its cap.
fn enter_group(settings: &mut Settings) -> Result<String> {
    if !settings.enclosing.is_empty()
        && let Settings {
            group: Some(outer),
            state_dir,
            ..
        } = Settings::load(&[])?
    {
        if settings.group.as_ref() != Some(&outer) || settings.state_dir != state_dir {
            crate::say(format_args!(
                "groups do not nest: staying in group {outer:?}"
            ));
        }
        (settings.group, settings.state_dir) = (Some(outer), state_dir);
    }
    let unnamed = || {
        format!(
            "run-{}-{}",
            std::process::id(),
            &group::unique_suffix()[..6]
        )
    };
    let name = settings.group.get_or_insert_with(unnamed).clone();
    settings.origins.entry(Key::Group).or_insert(Origin::Flag);
    settings.enclosing.push(settings.budget.clone());
    Ok(name)
}

struct Leftovers {
    state_dir: PathBuf,
    name: String,
    card_folder: PathBuf,
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        group::tidy(&self.state_dir);
        if !self.state_dir.join(&self.name).exists() {
            let _ = fs::remove_dir_all(&self.card_folder);
        }
    }
}
