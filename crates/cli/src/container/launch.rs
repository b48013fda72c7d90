//! A job whose command starts a container: that command, with the cap put into it.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use vramcap_core::ledger::RELAY_NAME;
use vramcap_core::os::{HOST_FILE, Host};
use vramcap_core::settings::{
    DECLARED_VARIABLE, ENCLOSING_VARIABLE, FromRun, Key, RUN_VARIABLE, Settings, UserBudget,
};
use vramcap_core::store::{HANDOVER_NAME, Handover};

use super::cdi;
use super::command_line::{self, Obstacle, Start};
use super::engine::{Containers, Engine};
use super::needs::Needs;
use crate::cards::visibility::{DEVICE_ORDER, VISIBLE_DEVICES};
use crate::preload::libraries::{self, Wish};
use crate::stderr::say;

const SETTINGS_NAME: &str = "host.json";

/// For the command line of a job's descendant: a sentence, if it starts a container with no cap.
pub fn started_uncapped(words: &[OsString]) -> Option<String> {
    let start = command_line::find(words).ok()??;
    let carries = |word: &OsString| {
        [HOST_FILE, cdi::KIND]
            .iter()
            .any(|it| word.to_string_lossy().contains(it))
    };
    let tool = start.tool.name();
    (!words.iter().any(carries)).then(|| format!("{tool} has started a container outside the cap"))
}

/// A command that was found to start a container, before the job has its group.
pub struct Found {
    words: Vec<OsString>,
    start: Start,
    engine: Option<Engine>,
}

pub struct Launch {
    found: Found,
    needs: Needs,
    /// It has the container's settings, and so stays for as long as a container could be started
    /// with it. The handover's socket and the relay are there too.
    folder: PathBuf,
    run: u64,
    starts: AtomicU32,
}

impl Launch {
    /// None for any other command. It is an error if a cap was asked for, and cannot be carried.
    pub fn find(
        words: &[OsString],
        settings: &Settings,
        policy: &UserBudget,
    ) -> Result<Option<Found>> {
        let found = command_line::find(words).and_then(|start| {
            let Some(start) = start else { return Ok(None) };
            let (words, engine) = (words.into(), Engine::of(words, &start));
            match engine.as_ref().and_then(Engine::remote_daemon) {
                Some(address) => Err(Obstacle::Remote(address)),
                None => Ok(Some(Found {
                    words,
                    start,
                    engine,
                })),
            }
        });
        let is_asked_for = !settings.budget.is_empty()
            || settings.group.is_some()
            || settings.reserve != <_>::default()
            || policy.is_set();
        match found {
            Err(obstacle) if !is_asked_for => {
                say(format_args!("warning: {obstacle}"));
                Ok(None)
            }
            found => Ok(found?),
        }
    }

    /// `settings` are as the process tree would get them. Also gives the handover that lets the
    /// container's processes in.
    pub fn prepare(found: Found, settings: &Settings) -> Result<(Self, Option<Handover>)> {
        let (library, mut carried) = (libraries::preload(Wish::Lasting)?, settings.clone());
        // `run` writes it.
        carried.report = None;
        // Apptainer gives its containers the host's /dev/shm anyway.
        let needs = Needs::without_file(carried, &library, found.engine.is_some())?;
        // Every user in the container must read the settings, which hold the handover's secret.
        let jobs = libraries::beside_versions(&library, "jobs")?;
        fs::set_permissions(&jobs, Permissions::from_mode(0o700))?;
        let run = settings.from_run.run;
        let mut launch = Self {
            found,
            needs,
            folder: jobs.join(format!("{run:016x}")),
            run,
            starts: 0.into(),
        };
        libraries::make_folder(&launch.folder)?;
        let handover = launch.open_handover()?;
        let from_run = FromRun {
            private_root: None,
            handover: handover.as_ref().map(|it| it.address.clone()),
            ..settings.from_run.clone()
        };
        let variables = &mut launch.needs.host.variables;
        variables.insert(RUN_VARIABLE.into(), serde_json::to_string(&from_run)?);
        launch
            .needs
            .mount_file(&launch.folder.join(SETTINGS_NAME))?;
        launch.needs.mount_job_folder(&launch.folder)?;
        launch.write(&launch.needs.host)?;
        Ok((launch, handover))
    }

    fn open_handover(&self) -> Result<Option<Handover>> {
        match Handover::open_in(&self.folder) {
            Err(error) if self.needs.host.is_relayed => bail!(
                "cannot make a socket for the container in {:?}: {error}; set XDG_DATA_HOME to a \
                 folder on a local disk, or give --group",
                self.folder
            ),
            // Only another user of the container needs it, and says so if there is none.
            opened => Ok(opened.ok()),
        }
    }

    /// The file to copy other roots' pages into. None if the container can read their notices.
    pub fn open_relay(&self) -> Result<Option<File>> {
        if !self.needs.host.is_relayed {
            return Ok(None);
        }
        let relay = File::create_new(self.folder.join(RELAY_NAME))?;
        relay.set_permissions(Permissions::from_mode(0o644))?;
        Ok(Some(relay))
    }

    /// The simulated card and the Python hook come by variables that an image has its own values for.
    pub fn refuse_the_hook(is_wanted: bool) -> Result<()> {
        ensure!(
            !is_wanted,
            "--simulate and --trace cannot be carried into a container; mount the vramcap command \
             there, and put `vramcap run` with that flag before the container's own command"
        );
        Ok(())
    }

    fn write(&self, host: &Host) -> Result<()> {
        libraries::write_unless_there(&self.folder.join(SETTINGS_NAME), &serde_json::to_vec(host)?)
    }

    fn label(&self) -> String {
        format!("vramcap.run={:016x}", self.run)
    }

    /// Tells this start's containers from those that have stepped aside.
    fn label_of_start(&self) -> String {
        format!(
            "vramcap.start={:016x}-{}",
            self.run,
            self.starts.load(Relaxed)
        )
    }

    pub fn command(&self) -> Command {
        self.command_with(&[])
    }

    /// With the variables that say which cards the queue has given it.
    pub fn command_on(&self, cards: &[(&str, String)]) -> Result<Command> {
        let Some((_, from_run)) = cards.iter().find(|it| it.0 == RUN_VARIABLE) else {
            return Ok(self.command());
        };
        let mut host = self.needs.host.clone();
        host.variables.insert(RUN_VARIABLE.into(), from_run.clone());
        self.write(&host)?;
        // Without --gpus, its cards are those that this process is shown.
        let shown = [VISIBLE_DEVICES, DEVICE_ORDER]
            .into_iter()
            .filter_map(|name| {
                let picked = cards.iter().find(|it| it.0 == name).map(|it| it.1.clone());
                Some(format!(
                    "--env={name}={}",
                    picked.or_else(|| env::var(name).ok())?
                ))
            });
        Ok(self.command_with(&Vec::from_iter(shown)))
    }

    fn command_with(&self, flags: &[String]) -> Command {
        self.starts.fetch_add(1, Relaxed);
        let (before, after) = self.found.words.split_at(self.found.start.flags);
        let mut command = Command::new(&before[0]);
        command
            .args(&before[1..])
            .args(self.needs.flags())
            .args(flags);
        if self.found.engine.is_some() {
            command.args([self.label(), self.label_of_start()].map(|it| format!("--label={it}")));
        }
        command.args(after);
        // Apptainer passes our variables on, and they would win over the settings in the file.
        let ours = [RUN_VARIABLE, ENCLOSING_VARIABLE, DECLARED_VARIABLE].map(String::from);
        for name in Key::ALL.iter().map(|it| it.variable()).chain(ours) {
            command.env_remove(name);
        }
        command
    }

    /// Those of the last command. None where they are among its descendants.
    pub fn containers(&self) -> Option<Containers> {
        Some(Containers::new(
            self.found.engine.clone()?,
            self.label_of_start(),
        ))
    }

    pub fn has_an_engine(&self) -> bool {
        self.found.engine.is_some()
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        let engine = self.found.engine.as_ref();
        let left = engine.filter(|_| self.starts.load(Relaxed) > 0);
        let left = left.and_then(|it| it.list(&self.label(), &["--all"]));
        if left.is_none_or(|it| it.is_empty()) {
            let _ = fs::remove_dir_all(&self.folder);
        } else {
            let _ = [HANDOVER_NAME, RELAY_NAME].map(|it| fs::remove_file(self.folder.join(it)));
        }
    }
}
