//! Runs the tries of a search, and says how each one went.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use serde::Serialize;
use vramcap_core::settings::{Key, Origin, Settings};
use vramcap_core::units::{Human, Size};
use vramcap_report::{Exit, Report};

use super::failure::{Failure, Routine, Sign};
use super::{Vary, most, peak};
use crate::job::{Hook, Job, Simulate};
use crate::process::HeldSignals;
use crate::process::trial::{self, Capture, Outcome};
use crate::reporting::inbox::Inbox;
use crate::stderr::say;
use vramcap_report::verdict::text::{Span, ending};

const LINES_OF_A_FAILURE: usize = 15;

/// Why there will be no more tries.
pub enum Stop {
    CannotStart(io::Error),
    Signal(i32),
    Error(anyhow::Error),
}

impl<Cause: Into<anyhow::Error>> From<Cause> for Stop {
    fn from(cause: Cause) -> Self {
        Self::Error(cause.into())
    }
}

/// How a try differs from the command line.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Nothing,
    Limit(u64),
    /// With this much headroom, if any is given.
    Value(&'a Vary, u64, Option<u64>),
}

#[derive(Serialize)]
pub struct Summary {
    /// None where it was the one in the settings.
    limit: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    headroom: Option<u64>,
    passed: bool,
    exit: Exit,
    peak: u64,
    duration_ms: u64,
}

pub struct Try {
    pub report: Report,
    pub failure: Option<Failure>,
    pub took: Duration,
    /// How much of the peak it could have done without, where its framework has said.
    pub cache: Option<u64>,
    output: Capture,
    was_shown: bool,
}

impl Try {
    /// What it would take without its cache, to reach `peak`. Some of a cache is gaps that stay.
    pub fn without_cache(&self, peak: u64) -> Option<u64> {
        let live = peak.saturating_sub(self.cache?);
        Some(peak.min(live.saturating_add(live / 40)))
    }

    /// What ties its failure to memory, beside the refusals that are `routine`.
    pub fn sign(&self, routine: &Routine) -> Option<Sign> {
        match most(&self.report, |it| it.refusals) == 0 && self.says_out_of_memory() {
            true => Some(Sign::RanOut),
            false => Sign::of(self.failure.as_ref()?, &self.report, routine),
        }
    }

    /// A framework with a limit of its own fails without asking the driver, and says so like this.
    fn says_out_of_memory(&self) -> bool {
        let lines = self.output.tail(LINES_OF_A_FAILURE).unwrap_or_default();
        lines.iter().any(|it| it.contains("CUDA out of memory"))
    }

    pub fn say_output(&self) -> io::Result<()> {
        if self.was_shown {
            return Ok(());
        }
        let lines = self.output.tail(LINES_OF_A_FAILURE)?;
        lines
            .iter()
            .for_each(|line| say(format_args!("  | {line}")));
        Ok(())
    }
}

pub struct Tries<'a> {
    pub settings: &'a Settings,
    pub simulate: &'a Simulate,
    pub hook: Hook,
    pub command: &'a [OsString],
    /// Those that ask to end, for the whole search. Nothing in it waits for the driver.
    pub signals: &'a HeldSignals,
    pub shows_output: bool,
    /// The user vouches for the workers of the first try.
    pub trusts_first_try: bool,
    pub routine: Routine,
    pub done: Vec<Summary>,
    /// The hook's notes that have been passed on from a try's hidden output.
    pub notes_said: Vec<String>,
}

impl Tries<'_> {
    /// What the tries so far have shown, for a search that is cut short.
    pub fn bounds(&self, vary: Option<&Vary>) -> Option<String> {
        let those = |passed: bool| {
            let all = self.done.iter();
            all.filter(move |it| it.passed == passed && it.headroom.is_none())
        };
        let (passed, failed) = match vary {
            Some(Vary { name, .. }) => {
                let (values, spell) = (
                    |passed| those(passed).filter_map(|it| it.value),
                    |it| format!("{name}={it}"),
                );
                (
                    values(true).max().map(spell),
                    values(false).min().map(spell),
                )
            }
            None => {
                let limits = |passed| those(passed).filter_map(|it| it.limit);
                let spell = |bytes| format!("--limit {}", Size::Bytes(bytes));
                let first = those(true)
                    .next()
                    .map(|it| format!("a peak of {}", Human(it.peak)));
                (
                    limits(true).min().map(spell).or(first),
                    limits(false).max().map(spell),
                )
            }
        };
        let failed = failed.map(|it| format!(", and has failed with {it}"));
        Some(format!(
            "it has succeeded with {}{}",
            passed?,
            failed.unwrap_or_default()
        ))
    }

    pub fn stop_if_told(&self) -> Result<(), Stop> {
        let signal = self.signals.next_number(Duration::ZERO);
        signal.map_or(Ok(()), |it| Err(Stop::Signal(it)))
    }

    pub fn run(&mut self, change: Change, timeout: Option<Duration>) -> Result<Try, Stop> {
        let (mut settings, mut words) = (self.settings.clone(), self.command.to_vec());
        // A reserve above the limit that is being tried would be refused.
        settings.set(Key::Reserve, "none".as_ref(), Origin::Flag)?;
        let (limit, value, headroom) = match change {
            Change::Nothing => (None, None, None),
            Change::Limit(bytes) => (Some(bytes), None, None),
            Change::Value(_, number, headroom) => (None, Some(number), headroom),
        };
        for (key, bytes) in [(Key::Limit, limit), (Key::Headroom, headroom)] {
            if let Some(bytes) = bytes {
                settings.budget.set(key, &Size::Bytes(bytes).to_string())?;
                settings.origins.insert(key, Origin::Flag);
            }
        }
        let title = if let Change::Value(vary, number, _) = change {
            words = vary.put(number, &words);
            let margin = headroom.map_or("", |_| ", keeping the margin free");
            format!("{}={number}{margin}", vary.name)
        } else {
            let under = settings.value(Key::Limit).unwrap_or_else(|| "none".into());
            format!("limit {}", under.display())
        };
        let job = Job::prepare(settings, self.simulate, &words)?.with_hook(self.hook)?;
        let (mut command, output) = (job.command(&words), Capture::new()?);
        let echo = if self.shows_output {
            let (sink, echo) = output.echoing_sink()?;
            command.stdout(sink.try_clone()?).stderr(sink);
            Some(echo)
        } else {
            command.stdout(output.sink()?).stderr(output.sink()?);
            None
        };
        self.stop_if_told()?;
        say(format_args!("try {}, {title} ...", self.done.len() + 1));
        job.hand_over_on_request();
        let (outcome, course) = trial::run(command, timeout).map_err(Stop::CannotStart)?;
        let (exit, result) = match outcome {
            Outcome::Ended(exit) => (exit, ending(exit)),
            Outcome::TimedOut => (Exit::Signal(libc::SIGKILL), "timed out".into()),
            Outcome::Interrupted(signal) => return Err(Stop::Signal(signal)),
        };
        if let Some(echo) = echo {
            echo.finish(self.signals);
        }
        // One to the whole process group may be what has ended the command.
        self.stop_if_told()?;
        let report = job.report(&words, Some(exit))?;
        if self.trusts_first_try && self.done.is_empty() && exit == Exit::Code(0) {
            self.routine.learn(&report);
        }
        let failure = match outcome {
            Outcome::TimedOut => Some(Failure::TimedOut),
            _ => Failure::of(&report, exit, &course, &self.routine),
        };
        let (passed, peak, took) = (failure.is_none(), peak(&report), course.took);
        let duration_ms = took.as_millis() as u64;
        for note in job.inbox().into_iter().flat_map(Inbox::notes) {
            if !self.shows_output && !self.notes_said.contains(&note) {
                say(&note);
                self.notes_said.push(note);
            }
        }
        say(format_args!(
            "  {result} after {}, with a peak of {}",
            Span(duration_ms),
            Human(peak)
        ));
        if let Some(remark) = failure.as_ref().and_then(|it| it.remark(exit)) {
            say(format_args!("  that counts as a failure: {remark}"));
        }
        match failure {
            None => self.routine.learn(&report),
            Some(Failure::WorkerRefused(_)) if self.done.is_empty() => {
                say("  if you know that it survives that refusal, add --trust-first-try");
            }
            Some(_) => {}
        }
        self.done.push(Summary {
            limit,
            value,
            headroom,
            passed,
            exit,
            peak,
            duration_ms,
        });
        Ok(Try {
            report,
            failure,
            took,
            cache: job.inbox().and_then(Inbox::cache),
            output,
            was_shown: self.shows_output,
        })
    }
}
