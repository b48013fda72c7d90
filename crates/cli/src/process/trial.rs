//! Runs a command as an experiment: with a time limit, and leaving no process behind.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::time::{Duration, Instant};

use libc::c_int;
use vramcap_report::Exit;

use super::signals::{HeldSignals, spawn_thread};
use super::supervisor::{LONGEST_KILL, Supervisor};

/// The longest wait. One that took longer was spent stopped, and counts against a try only as this.
const LONGEST_NAP: Duration = Duration::from_millis(250);
const KEPT_OUTPUT: u64 = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ended(Exit),
    TimedOut,
    /// We were told to stop by this signal.
    Interrupted(c_int),
}

/// What was seen of a trial beside its outcome.
pub struct Course {
    /// Without time spent stopped, as by Ctrl-Z.
    pub took: Duration,
    /// The command's own.
    pub pid: u32,
    /// How the first descendant that outlived the command failed.
    pub crash: Option<Exit>,
}

/// Runs `command`, with no input, until it and all its descendants have ended.
pub fn run(mut command: Command, timeout: Option<Duration>) -> io::Result<(Outcome, Course)> {
    command.stdin(Stdio::null());
    let mut supervisor = Supervisor::experiment_with(command)?;
    let pid = supervisor.command() as u32;
    let (mut took, mut woke) = (Duration::ZERO, Instant::now());
    let mut outcome = loop {
        supervisor.reap();
        if let Some(exit) = supervisor.exit().filter(|_| !supervisor.has_orphans()) {
            let crash = supervisor.crash();
            return Ok((Outcome::Ended(exit), Course { took, pid, crash }));
        }
        let time_left = timeout.unwrap_or(Duration::MAX).saturating_sub(took);
        if time_left.is_zero() {
            break Outcome::TimedOut;
        }
        let signal = supervisor.next_signal(time_left.min(LONGEST_NAP));
        took += woke.elapsed().min(LONGEST_NAP);
        woke = Instant::now();
        if let Some(signal) = signal.filter(|it| it.asks_to_end()) {
            break Outcome::Interrupted(signal.number());
        }
    };
    let since = Instant::now();
    while let left @ [_, ..] = &*supervisor.descendants()
        && since.elapsed() < LONGEST_KILL
    {
        supervisor.send(left, libc::SIGKILL);
        let signal = supervisor.next_signal(LONGEST_NAP);
        if let Some(signal) = signal.filter(|it| it.asks_to_end()) {
            outcome = Outcome::Interrupted(signal.number());
        }
        supervisor.reap();
    }
    let crash = None;
    Ok((outcome, Course { took, pid, crash }))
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

    /// A sink whose bytes also go to our stderr, as they come.
    pub fn echoing_sink(&self) -> io::Result<(PipeWriter, Echo)> {
        let ((mut pipe, sink), mut file) = (io::pipe()?, self.0.try_clone()?);
        let ((running, trial), (copying, copier)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
        spawn_thread(move || {
            let (_copying, mut bytes) = (copying, [0; 8192]);
            loop {
                // A process that cannot be killed keeps the pipe open, so its end may never come.
                let is_over = trial.try_recv() == Err(TryRecvError::Disconnected);
                if is_readable(&pipe) {
                    let Ok(count @ 1..) = pipe.read(&mut bytes) else {
                        break;
                    };
                    let _ = file.write_all(&bytes[..count]);
                    let _ = io::stderr().write_all(&bytes[..count]);
                } else if is_over {
                    break;
                }
            }
        });
        Ok((sink, Echo { running, copier }))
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

/// Waits a moment for that.
fn is_readable(pipe: &impl AsRawFd) -> bool {
    let mut wanted = libc::pollfd {
        fd: pipe.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the pointer is to one local pollfd.
    unsafe { libc::poll(&mut wanted, 1, LONGEST_NAP.as_millis() as c_int) > 0 }
}

/// The thread that copies a trial's output. Each side tells the other of its end by hanging up.
pub struct Echo {
    running: Sender<()>,
    copier: Receiver<()>,
}

impl Echo {
    /// Once the trial has ended, waits for the rest of its output, or for one of `signals`.
    pub fn finish(self, signals: &HeldSignals) {
        drop(self.running);
        while self.copier.recv_timeout(LONGEST_NAP) == Err(RecvTimeoutError::Timeout)
            && !signals.is_told_to_end()
        {}
    }
}
