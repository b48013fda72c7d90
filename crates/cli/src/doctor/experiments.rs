//! Runs probes in child processes, so that a driver which crashes or hangs is only a finding.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use vramcap_core::settings::{Key, Settings};
use vramcap_report::{Exit, Report};

use crate::exit;
use crate::job::{Job, Simulate};
use crate::process::trial::{self, Capture, Outcome};
use vramcap_report::verdict::text::{Span, ending};

/// A probe's answer, or what went wrong in it.
pub type Answer<T> = Result<T, String>;

pub struct Experiments<'a> {
    simulate: &'a Simulate,
    state_dir: PathBuf,
    timeout: Duration,
}

impl<'a> Experiments<'a> {
    pub fn new(simulate: &'a Simulate, state_dir: PathBuf, timeout: Duration) -> Self {
        Self {
            simulate,
            state_dir,
            timeout,
        }
    }

    /// With the driver's own figures.
    pub fn without_preload<T: DeserializeOwned>(&self, probe: &[&str]) -> Result<Answer<T>> {
        let card_folder = tempfile::tempdir()?;
        let mut command = Command::new(env::current_exe()?);
        command.arg("doctor").env_remove("LD_PRELOAD");
        command.envs(self.simulate.machine()?.map(|it| ("LD_PRELOAD", it)));
        command.envs(self.simulate.variables(card_folder.path())?);
        self.ask(command, probe)
    }

    /// Under these settings alone, whatever the user's are. The report is the library's side of it.
    pub fn under<T: DeserializeOwned>(
        &self,
        settings: &[(Key, String)],
        probe: &[&str],
    ) -> Result<(Answer<T>, Report)> {
        let given = settings.iter().map(|(key, value)| (*key, value.into()));
        let flags: Vec<(Key, OsString)> = given
            .chain([
                (Key::Config, "/dev/null".into()),
                (Key::StateDir, self.state_dir.clone().into()),
            ])
            .collect();
        let settings = Settings::from_sources(&flags, &Default::default())?;
        let job = Job::prepare(settings, self.simulate, &[])?;
        let mut command = job.command(&[env::current_exe()?.into(), "doctor".into()]);
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            let is_setting = text.starts_with("VRAMCAP_") && !text.starts_with("VRAMCAP_SIM_");
            if is_setting && command.get_envs().all(|(set, _)| set != name) {
                command.env_remove(name);
            }
        }
        Ok((self.ask(command, probe)?, Report::of(job.ledger())?))
    }

    fn ask<T: DeserializeOwned>(&self, mut command: Command, probe: &[&str]) -> Result<Answer<T>> {
        command.env(super::probe::VARIABLE, probe.join(" "));
        let (output, errors) = (Capture::new()?, Capture::new()?);
        command.stdout(output.sink()?).stderr(errors.sink()?);
        let failure = match trial::run(command, Some(self.timeout))?.0 {
            Outcome::Ended(Exit::Code(0)) => {
                let lines = output.tail(8)?;
                match lines
                    .iter()
                    .find_map(|line| serde_json::from_str(line).ok())
                {
                    Some(answer) => return Ok(answer),
                    None => "it ended with no answer".into(),
                }
            }
            Outcome::Ended(exit) => format!("it crashed: the probe {}", ending(exit)),
            Outcome::TimedOut => {
                let waited = Span(self.timeout.as_millis() as u64);
                format!("it hung: no answer in {waited}")
            }
            Outcome::Interrupted(signal) => {
                exit::end_as(Exit::Signal(signal));
                anyhow::bail!("interrupted");
            }
        };
        Ok(Err(match errors.tail(1)?.pop() {
            Some(last_words) => format!("{failure} ({last_words})"),
            None => failure,
        }))
    }
}
