//! The cards' real figures, again and again. A child with no preload reads them, because this
//! process may be under the cap itself, or on another simulated card.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow};

use super::probe::{self, Card, Survey};

pub struct Watcher {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Watcher {
    pub fn start(variables: &[(String, OsString)]) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .arg("doctor")
            .env(probe::VARIABLE, "watch")
            .env_remove("LD_PRELOAD")
            .envs(variables.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self { child, answers })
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
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
