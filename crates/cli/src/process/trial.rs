//! Runs a command as an experiment: with a time limit, and leaving no process behind.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use libc::{c_int, pid_t};
use vramcap_report::Exit;

use super::signals::{HeldSignals, asks_to_end};
use super::tree::{adopt_orphans, children, exit_of, reap, send};
use crate::preload::preloadable;

/// Left to their defaults, so that the shell sees the job stop and go on.
const JOB_CONTROL: [c_int; 4] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT];
/// A process that is stuck in the driver cannot be killed, and is given up on after this.
const LONGEST_KILL: Duration = Duration::from_secs(5);
/// No more than this of a time in which we were stopped counts against a try.
const LONGEST_NAP: Duration = Duration::from_millis(250);
const KEPT_OUTPUT: u64 = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ended(Exit),
    TimedOut,
    /// We were told to stop by this signal.
    Interrupted(c_int),
}

/// Runs `command`, with no input, until it and all its descendants have ended.
pub fn run(
    command: Command,
    timeout: Option<Duration>,
    on_start: impl FnOnce(),
) -> io::Result<Outcome> {
    run_timed(command, timeout, on_start).map(|(outcome, _)| outcome)
}

/// The same, and for how long it ran. Time spent stopped, as by Ctrl-Z, is left out.
pub fn run_timed(
    mut command: Command,
    timeout: Option<Duration>,
    on_start: impl FnOnce(),
) -> io::Result<(Outcome, Duration)> {
    preloadable::hide_from_musl(&mut command)?;
    let signals = HeldSignals::hold_all_but(&JOB_CONTROL);
    adopt_orphans();
    let strangers = children();
    let ours = || {
        let all = children().into_iter();
        all.filter(|pid| !strangers.contains(pid)).collect()
    };
    let (mut took, mut woke) = (Duration::ZERO, Instant::now());
    let child = signals.spawn(command.stdin(Stdio::null()))?;
    on_start();
    let mut exit = None;
    let outcome = loop {
        reap(|pid, status| exit = exit.or(exit_of(status).filter(|_| pid == child)));
        let left: Vec<pid_t> = ours();
        if let Some(exit) = exit.filter(|_| left.is_empty()) {
            return Ok((Outcome::Ended(exit), took));
        }
        let time_left = timeout.map(|timeout| timeout.saturating_sub(took));
        if time_left.is_some_and(|left| left.is_zero()) {
            break Outcome::TimedOut;
        }
        let signal = signals.next_within(time_left.unwrap_or(LONGEST_NAP).min(LONGEST_NAP));
        took += std::mem::replace(&mut woke, Instant::now())
            .elapsed()
            .min(LONGEST_NAP);
        if let Some(signal) = signal
            .map(|signal| signal.number())
            .filter(|signal| asks_to_end(*signal))
        {
            break Outcome::Interrupted(signal);
        }
    };
    if exit.is_none() {
        kill(child);
    }
    kill_all(&signals, ours);
    Ok((outcome, took))
}

fn kill(child: pid_t) {
    send(child, libc::SIGKILL);
}

/// Each death makes the next generation our children.
fn kill_all(signals: &HeldSignals, ours: impl Fn() -> Vec<pid_t>) {
    let started = Instant::now();
    loop {
        reap(|_, _| ());
        let left = ours();
        if left.is_empty() || started.elapsed() > LONGEST_KILL {
            return;
        }
        left.into_iter().for_each(kill);
        signals.next_within(Duration::from_millis(100));
    }
}

/// Holds a trial's output. Unlike a pipe, it never fills up.
pub struct Capture(File);

impl Capture {
    pub fn new() -> io::Result<Self> {
        tempfile::tempfile().map(Self).map_err(|error| {
            let message = format!("cannot make a temporary file; set TMPDIR: {error}");
            io::Error::other(message)
        })
    }

    pub fn sink(&self) -> io::Result<Stdio> {
        self.0.try_clone().map(Stdio::from)
    }

    /// The last `count` lines.
    pub fn tail(&self, count: usize) -> io::Result<Vec<String>> {
        let start = self.0.metadata()?.len().saturating_sub(KEPT_OUTPUT);
        (&self.0).seek(SeekFrom::Start(start))?;
        let mut bytes = Vec::new();
        (&self.0).take(KEPT_OUTPUT).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let skipped = text.lines().count().saturating_sub(count);
        Ok(text.lines().skip(skipped).map(str::to_owned).collect())
    }
}
