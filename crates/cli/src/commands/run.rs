//! `vramcap run`: a command under the cap.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use vramcap_core::group::ReserveError;
use vramcap_core::os;
use vramcap_core::settings::LogLevel;
use vramcap_core::settings::warnings::{FAIL_IF_PEAK, STRICT};
use vramcap_report::{Exit, Report};

use crate::cards::Reader;
use crate::exit::{self, NO_ROOM, OWN_FAILURE};
use crate::flags::{SettingFlags, durations};
use crate::job::{CardVariables, Hook, Job, OwnTree, Simulate};
use crate::preload::preloadable;
use crate::process;
use crate::queue::{QueueFlags, QueuedJob};
use crate::reporting::gates::Gates;
use crate::reporting::traces::{self, Tracing};
use crate::run::{CannotStart, End, Life, Manner, Wait};
use crate::stderr::{self, say};
use vramcap_report::verdict::{Verdict, may_have_given_up};

const USUAL_GRACE: Duration = Duration::from_secs(30);
const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// The variables for this run's own flags, which a run inside it must not inherit.
pub const OWN_VARIABLES: [&str; 5] = [
    traces::VARIABLE,
    STRICT,
    FAIL_IF_PEAK,
    "VRAMCAP_QUEUE",
    "VRAMCAP_QUEUE_TIMEOUT",
];

/// Run a command, and everything that it starts, under one cap
#[derive(clap::Args)]
// So that a suggested flag can be added to a command line that has it already.
#[command(args_override_self = true)]
#[command(after_help = "\
Examples:
  vramcap run --limit 8GiB -- python train.py
  vramcap run --limit 8GiB -- docker run --rm --gpus all IMAGE tritonserver
  vramcap run --headroom 256MiB -- trtllm-build --checkpoint_dir ckpt
  vramcap run --group team/job --reserve 4GiB --limit 10GiB --queue -- python train.py
  vramcap run --gpus 1 --reserve 5GiB --preemptible --queue -- python sweep.py
  vramcap run --strict --fail-if-peak 20GiB --report run.json -- pytest
  vramcap run --simulate 12GiB --limit 4GiB -- python probe.py

A command that fails gives its own exit status. Otherwise it is 3 for --fail-if-peak; 75 if the reserve
cannot be had or the job stepped aside; 125 for --strict or if vramcap failed; 126 if the command cannot
be executed; 127 if it was not found.")]
pub struct Run {
    /// Wait for every descendant, and fail if one that outlives the command crashes
    #[arg(long)]
    wait: bool,
    /// End the descendants that still hold GPU memory when the command ends
    #[arg(long, conflicts_with = "wait")]
    kill_orphans: bool,
    /// The time between SIGTERM and SIGKILL, for --preemptible and --kill-orphans [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = durations::parse)]
    grace: Option<Duration>,
    #[command(flatten)]
    gates: Gates,
    #[command(flatten)]
    tracing: Tracing,
    #[command(flatten)]
    simulate: Simulate,
    #[command(flatten)]
    queue: QueueFlags,
    #[command(flatten)]
    settings: SettingFlags,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", help_heading = None)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        process::end_at_signals_as_pid_1()?;
        ensure!(
            self.grace.is_none() || self.queue.preemptible || self.kill_orphans,
            "--grace is for --preemptible or --kill-orphans: give one of them"
        );
        let mut settings = self.settings.load()?;
        let within = (!settings.enclosing.is_empty()).then_some(settings.from_run.job);
        if self.queue.preemptible {
            settings.from_run.job = os::unique_number();
        }
        let hook = Hook {
            simulated: self.simulate.is_given(),
            trace: self.tracing.trace,
            cache: false,
        };
        let own_tree = OwnTree::mark(&mut settings);
        stderr::never_block();
        let job = Job::prepare(settings, &self.simulate, &self.command)?.with_hook(hook)?;
        let (reader, path) = (Arc::new(job.reader()), job.settings.report.as_deref());
        let queued = QueuedJob::new(&self.queue, job.chain(), &job.settings, &reader, within)?;
        // From the start, so that an earlier run's report never passes for this one's.
        let before = job.report(&self.command, None)?;
        write(&before, path)?;
        job.follow_the_policy();
        let ending = self.see_through(&job, reader.clone(), queued);
        drop(reader);
        let exit = match ending {
            Ok((End::Exited(exit), strays)) => self
                .conclude(&job, (&before, own_tree), exit, &strays)
                .unwrap_or_else(|error| {
                    say(format_args!("{error:#}"));
                    if exit == Exit::Code(0) {
                        Exit::Code(OWN_FAILURE.into())
                    } else {
                        exit
                    }
                }),
            ending => self.conclude_unfinished(&job, ending.map(|it| it.0)),
        };
        drop(job);
        stderr::flush();
        Ok(exit::end_as(exit))
    }

    /// For a job whose command has not run to its own end. Writes the report, and gives the exit.
    fn conclude_unfinished(&self, job: &Job, ending: Result<End>) -> Exit {
        let exit = match &ending {
            Ok(End::Cancelled(signal)) => Exit::Signal(*signal),
            Ok(_) => Exit::Code(NO_ROOM.into()),
            Err(error) => Exit::Code(self.say_why_not(error).into()),
        };
        let reported = match ending {
            Ok(End::SteppedAside(commands)) => commands,
            _ => exit,
        };
        if let Some(path) = &job.settings.report {
            let report = job.report(&self.command, Some(reported));
            let written = report.and_then(|it| write(&it, Some(path)));
            written.unwrap_or_else(|error| say(format_args!("{error:#}")));
        }
        exit
    }

    /// Gives the exit status.
    fn say_why_not(&self, error: &anyhow::Error) -> u8 {
        if let Some(CannotStart(cause)) = error.downcast_ref() {
            return exit::could_not_start(&self.command[0], cause);
        }
        match error
            .downcast_ref()
            .filter(|it: &&ReserveError| it.is_for_lack_of_room())
        {
            Some(why) => {
                say(why.as_refusal());
                NO_ROOM
            }
            None => {
                say(format_args!("{error:#}"));
                OWN_FAILURE
            }
        }
    }

    fn manner(&self, has_report: bool) -> Manner {
        Manner {
            wait: match self.gates.is_any() || has_report {
                _ if self.wait => Wait::Yes,
                true => Wait::UntilSignalled,
                false => Wait::No,
            },
            grace: self.grace.unwrap_or(USUAL_GRACE),
            kills_orphans: self.kill_orphans,
            queues: self.queue.waits(),
            queue_timeout: self.queue.queue_timeout,
        }
    }

    /// Runs the job, and keeps its report recent meanwhile, in case this process is killed.
    fn see_through(
        &self,
        job: &Job,
        reader: Arc<Reader>,
        queued: Option<QueuedJob>,
    ) -> Result<(End, Vec<String>)> {
        let path = job.settings.report.as_deref();
        if job.settings.log >= LogLevel::Warn && job.launch().is_none() {
            preloadable::warning(&self.command[0]).inspect(|warning| say(warning));
        }
        let command = |cards: CardVariables| {
            let mut command = job.command_on(&self.command, cards)?;
            for name in OWN_VARIABLES {
                command.env_remove(name);
            }
            Ok(command)
        };
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            // A failure that lasts is said at the end.
            let keep_recent = move || {
                while ended.recv_timeout(REPORT_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    let _ = job.report(&self.command, None).map(|it| write(&it, path));
                }
            };
            let on_start = || {
                job.hand_over_on_request();
                let _ = path.map(|_| thread::Builder::new().spawn_scoped(scope, keep_recent));
            };
            let manner = self.manner(path.is_some());
            Life::new(job, manner, (reader, queued), command, on_start).see_through()
        })
    }

    /// Says the verdict, judges the gates and writes the report. Gives the exit that follows.
    fn conclude(
        &self,
        job: &Job,
        (before, own_tree): (&Report, Option<OwnTree>),
        exit: Exit,
        strays: &[String],
    ) -> Result<Exit> {
        let (path, log) = (job.settings.report.as_deref(), job.settings.log);
        let mut report = match job.report(&self.command, Some(exit)) {
            Err(_) if path.is_none() && !self.gates.is_any() => return Ok(exit),
            report => report?,
        };
        self.tracing.check(&mut report, log);
        // A named group may have a past, and other runs in it.
        let nothing = Report::default();
        let own_part = own_tree.and_then(|it| it.part_of(&report, job));
        let (own, before) = own_part
            .as_ref()
            .map_or((&report, before), |it| (it, &nothing));
        let refusals = |report: &Report| {
            report
                .devices
                .iter()
                .map(|it| it.refusals)
                .fold(0, u64::saturating_add)
        };
        let hooks_fired = own.processes > before.processes;
        let has_a_lead =
            refusals(own) > refusals(before) || (hooks_fired && may_have_given_up(own));
        let is_expected = matches!(
            exit,
            Exit::Code(0) | Exit::Signal(libc::SIGINT | libc::SIGPIPE)
        );
        if has_a_lead && !is_expected && log > LogLevel::Off {
            say_verdict(own, path);
        }
        let exit = self.gates.judge(&mut report, exit, hooks_fired, strays);
        report
            .notes
            .extend(strays.iter().map(|it| format!("{it}.")));
        write(&report, path).map(|()| exit)
    }
}

fn write(report: &Report, path: Option<&Path>) -> Result<()> {
    Ok(path.map_or(Ok(()), |path| report.write(path))?)
}

fn say_verdict(report: &Report, path: Option<&Path>) {
    Verdict::of(report).lines().for_each(say);
    match path {
        Some(path) => say(format_args!("  More: `vramcap explain {path:?}`")),
        None => say("  For who held what, add `--report FILE`, then run `vramcap explain FILE`."),
    }
}
