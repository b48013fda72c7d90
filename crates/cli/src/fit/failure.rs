//! What became of a try's whole job. The command's exit status is only a part of that.

use vramcap_core::units::Human;
use vramcap_report::verdict::text::{asked, ending, member};
use vramcap_report::verdict::{final_refusals, overflow, ran_out};
use vramcap_report::{Device, Exit, RefusalGroup, Report};

use crate::process::trial::Course;

/// Why a try does not count as a success.
pub enum Failure {
    TimedOut,
    /// Of the command, or of a descendant that outlived it.
    Exit(Exit),
    /// A process whose exit status only its launcher saw was refused, and did no more.
    WorkerStopped(Box<RefusalGroup>),
    /// A context or a module is charged afterwards, and so can pass a limit unrefused.
    PastTheLimit(u64),
    /// WSL's driver granted this much more than the card had room for.
    Overflowed(u64),
}

impl Failure {
    pub fn of(report: &Report, exit: Exit, course: &Course) -> Option<Self> {
        let failed = Some(exit).filter(|it| *it != Exit::Code(0));
        let stopped = || {
            let worker = final_refusals(report).find(|it| it.pid != course.pid)?;
            Some(Self::WorkerStopped(Box::new(worker.clone())))
        };
        let most =
            |figure: fn(&Device) -> u64| Some(super::most(report, figure)).filter(|it| *it > 0);
        // Whoever asks for spill has asked for WSL's overflow too.
        let overflowed = |it: &Device| if it.spill > 0 { 0 } else { overflow(it) };
        let past = |it: &Device| match it.capped && it.spilled_peak == 0 {
            true => it.peak.saturating_sub(it.limit),
            false => 0,
        };
        failed
            .or(course.crash)
            .map(Self::Exit)
            .or_else(stopped)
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
            Self::WorkerStopped(refusal) => format!(
                "{} was refused {}, and ended with no more work",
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

/// What ties a failure to GPU memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    RanOut,
    /// It went on for a while after a refusal, as a program that cleans up does.
    FailedAfterARefusal,
    /// Some programs look at what is free, and give up without asking.
    FailedAfterALook,
}

impl Sign {
    /// `passed` is a try that succeeded: its refusals are routine, and explain nothing.
    pub fn of(failure: &Failure, report: &Report, passed: Option<&Report>) -> Option<Self> {
        let is_routine = |refusal: &RefusalGroup| {
            let mut earlier = passed.into_iter().flat_map(unrecovered);
            earlier.any(|it| (it.size, &it.caller) == (refusal.size, &refusal.caller))
        };
        if !matches!(failure, Failure::Exit(_) | Failure::TimedOut) || ran_out(report) {
            Some(Self::RanOut)
        } else if !unrecovered(report).all(is_routine) {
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
            Self::FailedAfterALook => "asks what is free and then fails, unrefused,",
        }
    }
}

fn unrecovered(report: &Report) -> impl Iterator<Item = &RefusalGroup> {
    let all = report.devices.iter().flat_map(|it| &it.refusal_groups);
    all.filter(|it| it.recovered < it.count)
}
