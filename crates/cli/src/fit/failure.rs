//! What became of a try's whole job. The command's exit status is only a part of that.

use std::collections::BTreeSet;

use vramcap_core::units::{Human, Kind};
use vramcap_report::verdict::text::{asked, ending, member};
use vramcap_report::verdict::{doubtful_refusals, overflow, ran_out};
use vramcap_report::{Device, Exit, RefusalGroup, Report};

use crate::process::trial::Course;

/// Why a try does not count as a success.
pub enum Failure {
    TimedOut,
    /// Of the command, or of a descendant that outlived it.
    Exit(Exit),
    /// The process with this PID ended with an uncaught out-of-memory error.
    WorkerDied(u32),
    /// A process whose exit status only its launcher saw was refused, and may have died of that.
    WorkerRefused(Box<RefusalGroup>),
    /// A context or a module is charged afterwards, and so can pass a limit unrefused.
    PastTheLimit(u64),
    /// WSL's driver granted this much more than the card had room for.
    Overflowed(u64),
}

/// The sizes and callers of the refusals that the job is known to succeed with.
#[derive(Default)]
pub struct Routine(BTreeSet<(u64, String)>);

impl Routine {
    /// Takes in those of a try that succeeded.
    pub fn learn(&mut self, report: &Report) {
        let kinds = unrecovered(report).map(|it| (it.size, it.caller.clone()));
        self.0.extend(kinds);
    }

    fn has(&self, refusal: &RefusalGroup) -> bool {
        self.0.contains(&(refusal.size, refusal.caller.clone()))
    }
}

impl Failure {
    pub fn of(report: &Report, exit: Exit, course: &Course, routine: &Routine) -> Option<Self> {
        let failed = Some(exit).filter(|it| *it != Exit::Code(0));
        let died = report
            .died_out_of_memory
            .iter()
            .find(|it| **it != course.pid);
        let refused = || {
            let mut doubtful = doubtful_refusals(report);
            let worker = doubtful.find(|it| it.pid != course.pid && !routine.has(it))?;
            Some(Self::WorkerRefused(Box::new(worker.clone())))
        };
        let most =
            |figure: fn(&Device) -> u64| Some(super::most(report, figure)).filter(|it| *it > 0);
        // Whoever asks for spill has asked for WSL's overflow too.
        let overflowed = |it: &Device| if it.spill > 0 { 0 } else { overflow(it) };
        let past = |it: &Device| match it.capped {
            true => must_be_on_the_card(it).saturating_sub(it.limit),
            false => 0,
        };
        failed
            .or(course.crash)
            .map(Self::Exit)
            .or(died.copied().map(Self::WorkerDied))
            .or_else(refused)
            .or_else(|| most(past).map(Self::PastTheLimit))
            .or_else(|| most(overflowed).map(Self::Overflowed))
    }

    /// What is to be said of a try whose command ended with `exit`, beyond that.
    pub fn remark(&self, exit: Exit) -> Option<String> {
        Some(match self {
            Self::Exit(crash) if *crash != exit => {
                format!("a process that outlived the command {}", ending(*crash))
            }
            Self::Exit(_) | Self::TimedOut => return None,
            Self::WorkerDied(pid) => format!("pid {pid} ended with an uncaught OutOfMemoryError"),
            Self::WorkerRefused(refusal) => format!(
                "{} was refused {} and may have died of that; only its launcher saw how it ended",
                member(refusal),
                asked(refusal)
            ),
            Self::PastTheLimit(bytes) => {
                format!(
                    "what the driver took for it went {} past the limit",
                    Human(*bytes)
                )
            }
            Self::Overflowed(bytes) => {
                format!("it held {} more than the card had room for", Human(*bytes))
            }
        })
    }
}

/// A job that spills fills the card to any limit, and code that loads later always passes that. What
/// the driver takes for itself can never spill.
fn must_be_on_the_card(device: &Device) -> u64 {
    let overhead = device.peak_makeup.by_kind.get(Kind::Overhead.name());
    match device.spilled_peak {
        0 => device.peak,
        _ => overhead.copied().unwrap_or(0),
    }
}

/// What ties a failure to GPU memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    RanOut,
    /// It went on for a while after a refusal, as a program that cleans up does.
    FailedAfterARefusal,
    WorkerRefused,
    /// Some programs look at what is free, and give up without asking.
    FailedAfterALook,
}

impl Sign {
    pub fn of(failure: &Failure, report: &Report, routine: &Routine) -> Option<Self> {
        if matches!(failure, Failure::WorkerRefused(_)) {
            Some(Self::WorkerRefused)
        } else if !matches!(failure, Failure::Exit(_) | Failure::TimedOut) || ran_out(report) {
            Some(Self::RanOut)
        } else if !unrecovered(report).all(|it| routine.has(it)) {
            Some(Self::FailedAfterARefusal)
        } else {
            let has_looked = report.devices.iter().any(|it| it.last_free.is_some());
            has_looked.then_some(Self::FailedAfterALook)
        }
    }

    /// Follows "it", and comes before "with n=5".
    pub fn words(self) -> &'static str {
        match self {
            Self::RanOut => "runs out of memory",
            Self::FailedAfterARefusal => "is refused memory and later fails",
            Self::WorkerRefused => "has a worker that is refused memory",
            Self::FailedAfterALook => "asks what is free and then fails, unrefused,",
        }
    }
}

fn unrecovered(report: &Report) -> impl Iterator<Item = &RefusalGroup> {
    let all = report.devices.iter().flat_map(|it| &it.refusal_groups);
    all.filter(|it| it.recovered < it.count)
}
