//! The cards' real figures, again and again. A child with no preload reads them, because this
//! process may be under the cap itself, or on another simulated card.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use vramcap_core::units::Identity;

use super::{Card, Survey, survey};

/// Makes this executable the child.
const VARIABLE: &str = "VRAMCAP_CARD_WATCHER";

pub struct Watcher {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Watcher {
    pub fn start(variables: &[(String, OsString)]) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .env(VARIABLE, "1")
            .env_remove("LD_PRELOAD")
            .envs(variables.iter().cloned())
            // Out of reach of the signals that are meant for a job.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self { child, answers })
    }

    pub fn is_this_process() -> bool {
        std::env::var_os(VARIABLE).is_some()
    }

    /// Answers each line of input with a survey.
    pub fn serve() -> io::Result<()> {
        io::stdin().lines().try_for_each(|line| {
            line?;
            let survey = survey::take().map_err(|error| format!("{error:#}"));
            writeln!(io::stdout(), "\n{}", serde_json::to_string(&survey)?)
        })
    }

    /// Those that CUDA can see.
    pub fn cards(&mut self) -> Result<Vec<Card>> {
        let questions = self.child.stdin.as_mut().context("no pipe")?;
        questions
            .write_all(b"\n")
            .map_err(|_| anyhow!("the driver crashed"))?;
        // The driver may print lines of its own.
        let mut lines = (&mut self.answers).lines().map_while(Result::ok);
        let survey =
            lines.find_map(|line| serde_json::from_str::<Result<Survey, String>>(&line).ok());
        let survey = survey.context("the driver crashed")?;
        Ok(survey.map_err(|why| anyhow!(why))?.cards)
    }

    pub fn real_free(&mut self, wanted: &Identity) -> Option<u64> {
        let card = self
            .cards()
            .ok()?
            .into_iter()
            .find(|card| card.uuid == wanted.uuid)?;
        Some(card.total.saturating_sub(card.others?))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // If a supervisor has reaped it already, its PID may be another's.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}
