//! `vramcap run`: a command under the cap.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result};
use vramcap_core::ledger::Ledger;
use vramcap_core::per_device::{Grammar, PerDevice};
use vramcap_core::report::{Exit, Report};
use vramcap_core::settings::LogLevel;
use vramcap_core::size::Human;

use crate::flags::SettingFlags;
use crate::launch::{self, Job, Simulate, preloadable};
use crate::verdict::Verdict;
use crate::{OWN_FAILURE, say};

const PEAK_TOO_HIGH: i32 = 3;
const SUCCESS: Exit = Exit::Code(0);

/// Run a command, and everything that it starts, under one cap
#[derive(clap::Args)]
// So that a suggested flag can be added to a command line that has it already.
#[command(args_override_self = true)]
#[command(after_help = "\
Examples:
  vramcap run --limit 8GiB -- python train.py
  vramcap run --headroom 256MiB --spill 4GiB -- trtllm-build --checkpoint_dir ckpt
  vramcap run --strict --fail-if-peak 20GiB --report run.json -- pytest
  vramcap run --simulate 12GiB --limit 4GiB -- python probe.py

The exit status is the command's; 3 for --fail-if-peak, 125 for --strict or if vramcap failed,
126 if the command cannot be executed, 127 if it was not found.")]
pub struct Run {
    /// Wait for every descendant, not only for the command
    #[arg(long)]
    wait: bool,
    /// Exit 125 if no process ever used CUDA through vramcap
    #[arg(long)]
    strict: bool,
    /// Exit 3 if the command succeeds but used more than this: 20GiB, 75% or 0=8GiB,1=4GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_peak, allow_hyphen_values = true)]
    fail_if_peak: Option<PerDevice>,
    #[command(flatten)]
    simulate: Simulate,
    #[command(flatten)]
    settings: SettingFlags,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn parse_peak(text: &str) -> Result<PerDevice, String> {
    let grammar = Grammar {
        no_size: "none",
        zero_is_fine: false,
    };
    PerDevice::parse(text, grammar)
}

/// Taken before and after the command, since a named group may have a past.
struct Counts {
    joined: u64,
    refusals: u64,
}

impl Counts {
    fn of(ledger: &Ledger) -> Self {
        let refusals = ledger.cards().into_iter().map(|card| ledger.refusals(card));
        Self {
            joined: ledger.joined(),
            refusals: refusals.fold(0, u64::saturating_add),
        }
    }
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        let settings = self.settings.load()?;
        let (report_path, log) = (settings.report.clone(), settings.log);
        let job = Job::prepare(settings, &self.simulate)?;
        if log >= LogLevel::Warn {
            preloadable::warning(&self.command[0]).inspect(|warning| say(warning));
        }
        let wait_for_all =
            self.wait || self.strict || self.fail_if_peak.is_some() || report_path.is_some();
        let before = Counts::of(job.ledger());
        let exit = match launch::supervise(job.command(&self.command), wait_for_all) {
            Ok(exit) => exit,
            Err(error) => return Ok(launch::could_not_start(&self.command[0], &error)),
        };
        let after = Counts::of(job.ledger());

        let was_interrupted = matches!(exit, Exit::Signal(libc::SIGINT | libc::SIGPIPE));
        if exit != SUCCESS
            && !was_interrupted
            && after.refusals > before.refusals
            && log > LogLevel::Off
            && let Ok(report) = job.report(&self.command, exit)
        {
            say_verdict(&report, report_path.as_deref());
        }
        if let Some(path) = report_path {
            let written = job.report(&self.command, exit)?.write(&path);
            written.with_context(|| format!("cannot write the report to {path:?}"))?;
        }
        let exit = self.gate(job.ledger(), exit, after.joined > before.joined);
        drop(job);
        Ok(launch::end_as(exit))
    }

    /// The command's exit, unless `--strict` or `--fail-if-peak` objects to it.
    fn gate(&self, ledger: &Ledger, exit: Exit, hooks_fired: bool) -> Exit {
        if self.strict && !hooks_fired {
            say(
                "--strict: no hook fired, so nothing was capped or measured: the command did not \
                 use a GPU, or dropped LD_PRELOAD (see `vramcap doctor`)",
            );
            return Exit::Code(OWN_FAILURE.into());
        }
        let Some(most) = self.fail_if_peak.as_ref().filter(|_| exit == SUCCESS) else {
            return exit;
        };
        let (mut exit, mut checked) = (exit, false);
        for card in ledger.cards() {
            let (identity, peak) = (ledger.identity(card), ledger.peak(card));
            checked |= most.covers(&identity);
            if let Some(most) = most.bytes(&identity).filter(|most| peak > *most) {
                say(format_args!(
                    "--fail-if-peak: GPU {} peaked at {}, which is {} above {}",
                    identity.index,
                    Human(peak),
                    Human(peak - most),
                    Human(most)
                ));
                exit = Exit::Code(PEAK_TOO_HIGH);
            }
        }
        if !checked {
            say("warning: --fail-if-peak checked nothing: no GPU that it names was used");
        }
        exit
    }
}

fn say_verdict(report: &Report, path: Option<&std::path::Path>) {
    Verdict::of(report).say();
    match path {
        Some(path) => say(format_args!("  More: `vramcap explain {path:?}`")),
        None => say("  For who held what, add `--report FILE`, then run `vramcap explain FILE`."),
    }
}
