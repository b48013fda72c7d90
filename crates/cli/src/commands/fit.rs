//! `vramcap fit`: the smallest limit under which a command succeeds, or the largest value.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use vramcap_core::settings::Settings;
use vramcap_core::units::Size;
use vramcap_report::{Exit, Report};

use crate::exit;
use crate::fit::{Answer, Forecast, Stop, Summary, Tries, Vary, largest_value, smallest_limit};
use crate::flags::SettingFlags;
use crate::flags::durations::parse_timeout;
use crate::job::{Hook, Simulate};
use crate::preload::preloadable;
use crate::process::HeldSignals;
use crate::reporting::traces::Tracing;
use crate::stderr::{self, say};
use vramcap_report::verdict::text::{largest_lines, parts};

/// Find the smallest limit or the largest batch that works, by running a command several times
#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(after_help = "\
Examples:
  vramcap fit -- python train.py --steps 10
  vramcap fit --limit 8GiB --vary b=1..256 -- python train.py --batch {b}
  vramcap fit --precision 256MiB --timeout 10m -- ./build-engine.sh
  vramcap run --limit \"$(vramcap fit -- ./job)\" -- ./job

The answer goes to stdout and progress to stderr. Without --vary, --limit is where the search starts
from. --report gets the report of the best try. The exit status is 1 if there is no answer.")]
pub struct Fit {
    /// Find the largest whole number, put in place of {NAME} in CMD, with which it succeeds
    #[arg(long, value_name = "NAME=LOW..HIGH", conflicts_with = "precision")]
    vary: Option<Vary>,
    /// Stop once the limit is known to within this much
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_precision)]
    precision: u64,
    /// Kill a try that has run for this long: 90s, 10m or 2h
    /// [default: a minute more than ten times the first try]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Take it that the first try's workers survive their refusals, which are then routine
    #[arg(long)]
    trust_first_try: bool,
    /// Pass the command's output on to stderr
    #[arg(long)]
    show_output: bool,
    /// Print the answer and each try as JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tracing: Tracing,
    #[command(flatten)]
    simulate: Simulate,
    #[command(flatten)]
    settings: SettingFlags,
    /// The command and its arguments; it gets no input
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn parse_precision(text: &str) -> Result<u64, String> {
    match text.parse::<Size>().map_err(|error| error.to_string())? {
        Size::Bytes(bytes @ 1..) => Ok(bytes),
        _ => Err("expected a size above 0, such as 64MiB".into()),
    }
}

/// What `--json` prints.
#[derive(Serialize)]
struct Findings {
    #[serde(flatten)]
    answer: Answer,
    #[serde(skip_serializing_if = "Option::is_none")]
    forecast: Option<Forecast>,
    tries: Vec<Summary>,
}

impl Fit {
    pub fn execute(self) -> Result<ExitCode> {
        let settings = self.settings.load()?;
        self.check(&settings)?;
        stderr::never_block();
        let signals = HeldSignals::hold_those_that_end();
        let mut tries = Tries {
            signals: &signals,
            settings: &settings,
            simulate: &self.simulate,
            hook: Hook {
                simulated: self.simulate.is_given(),
                trace: self.tracing.trace,
                cache: true,
            },
            command: &self.command,
            shows_output: self.show_output,
            trusts_first_try: self.trust_first_try,
            routine: Default::default(),
            done: Vec::new(),
            notes_said: Vec::new(),
        };
        let searched = match &self.vary {
            Some(vary) => largest_value(&mut tries, vary, self.timeout),
            None => smallest_limit(&mut tries, self.precision, self.timeout),
        };
        let searched = tries.stop_if_told().and(searched);
        if let (Err(Stop::Signal(_)), Some(bounds)) = (&searched, tries.bounds(self.vary.as_ref()))
        {
            say(format_args!("the search was cut short; {bounds}"));
        }
        let tries = tries.done;
        stderr::flush();
        signals.release();
        let (answer, mut report) = match searched {
            Ok(found) => found,
            Err(Stop::CannotStart(error)) => {
                return Ok(exit::could_not_start(&self.command[0], &error).into());
            }
            Err(Stop::Signal(signal)) => return Ok(exit::end_as(Exit::Signal(signal))),
            Err(Stop::Error(error)) => return Err(error),
        };
        if let Some(report) = &mut report {
            self.tracing.check(report, settings.log);
            let traces = report.devices.iter().flat_map(|it| &it.traces);
            let peak = traces.map(|it| &it.peak).max_by_key(|it| it.live);
            let lines = peak.into_iter().flat_map(largest_lines);
            for line in lines.chain(peak.and_then(parts)) {
                say(format_args!("at the peak, {line}"));
            }
        }
        if let Some((path, report)) = settings.report.as_ref().zip(report.as_ref()) {
            report.write(path)?;
        }
        let simulated = report.as_ref().filter(|_| self.simulate.is_given());
        self.print(&Findings {
            forecast: simulated.and_then(|report| Forecast::give(&answer, report)),
            answer,
            tries,
        })?;
        Ok(report.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS))
    }

    fn check(&self, settings: &Settings) -> Result<()> {
        ensure!(
            settings.group.is_none(),
            "fit gives each try a group of its own, so it cannot run with the setting `group` or \
             inside `vramcap run`"
        );
        if let Some(vary) = &self.vary {
            ensure!(
                vary.put(0, &self.command) != self.command,
                "--vary has nothing to change: write {} in the command, where the number goes",
                vary.placeholder()
            );
        }
        preloadable::warning(&self.command[0]).inspect(|warning| say(warning));
        if let Some(path) = &settings.report {
            // If there is no answer, an earlier run's report must not pass for this one's.
            Report::check_writable(path)?;
            let _ = std::fs::canonicalize(path).and_then(std::fs::remove_file);
        }
        Ok(())
    }

    fn print(&self, found: &Findings) -> Result<()> {
        stderr::flush();
        let text = match found.answer {
            _ if self.json => Some(serde_json::to_string_pretty(found)?),
            Answer::Limit { limit, .. } => limit.map(|bytes| Size::Bytes(bytes).to_string()),
            Answer::Value { largest, .. } => largest.map(|value| value.to_string()),
        };
        Ok(text.map_or(Ok(()), |text| writeln!(io::stdout(), "{text}"))?)
    }
}
