//! `vramcap run`: a command under the cap.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result};
use vramcap_core::report::{Exit, Report};

use crate::flags::SettingFlags;
use crate::launch::{self, Job, Simulate};

/// Run a command, and everything that it starts, under one cap
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap run --limit 8GiB -- python train.py
  vramcap run --headroom 256MiB --spill 4GiB -- trtllm-build --checkpoint_dir ckpt
  vramcap run --simulate 12GiB --limit 4GiB -- python probe.py

The exit status is the command's; 125 if vramcap failed, 126 if the command cannot be executed,
127 if it was not found.")]
pub struct Run {
    /// Wait for every descendant, not only for the command
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    simulate: Simulate,
    #[command(flatten)]
    settings: SettingFlags,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        let settings = self.settings.load()?;
        let report_path = settings.report.clone();
        let job = Job::prepare(settings, &self.simulate)?;
        let wait_for_all = self.wait || report_path.is_some();
        let exit = match launch::supervise(job.command(&self.command), wait_for_all) {
            Ok(exit) => exit,
            Err(error) => return Ok(launch::could_not_start(&self.command[0], &error)),
        };
        if let Some(path) = report_path {
            let written = self.report(&job, exit)?.write(&path);
            written.with_context(|| format!("cannot write the report to {path:?}"))?;
        }
        drop(job);
        Ok(launch::end_as(exit))
    }

    fn report(&self, job: &Job, exit: Exit) -> Result<Report> {
        let command = self
            .command
            .iter()
            .map(|word| word.to_string_lossy().into())
            .collect();
        Ok(Report {
            command,
            exit: Some(exit),
            ..Report::of(job.ledger())?
        })
    }
}
