//! Whether a refusal mattered, judged by what the program did afterwards.

use crate::{Afterwards, Exit, LimitChange};
use vramcap_core::units::MIB;

use super::asker::Asker;
use super::shortage::Shortage;

/// Taking this much more after a refusal shows that the program got past it.
const PROGRESS: u64 = 64 * MIB;
/// A program that dies of a refusal may first flush a cache and ask again, but not this often.
const HABIT: u64 = 4;
/// A program that dies of a refusal has usually ended by then.
const LONGEST_DEATH_MS: u64 = 30_000;
/// What a program does this long after a refusal is no longer cleaning up.
const LONGEST_CLEANING_MS: u64 = 1000;
const MOST_WAITS_IN_CLEANING: u64 = 16;
/// Refusals that go on for this long, with no work between them, are a server's failing requests.
const SHORTEST_OUTAGE_MS: u64 = 2000;

#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// The program got past it.
    Harmless,
    /// It ended the job, or failed some of its work.
    Harmful,
    Unclear,
}

impl Shortage<'_> {
    pub fn evidence(&self) -> Evidence {
        let was_growing = self.growth.is_some();
        let is_alone = self.report.processes <= 1;
        // What it did with a higher limit says nothing of how it fared before.
        let was_raised = self.raise().is_some();
        let (went_on, is_habit) = (
            !was_raised && self.went_on(),
            !was_raised && self.is_a_habit(),
        );
        let is_outage = !went_on && !is_habit && (was_growing || was_raised || self.kept_failing());
        let is_long_ago = self.since_ms() > LONGEST_DEATH_MS;
        let has_failed = matches!(self.report.exit, Some(Exit::Code(1..)));
        match self.report.exit {
            // A server that keeps failing large requests still grants small ones.
            _ if !was_raised && self.worked_on() && (has_failed || !self.kept_failing()) => {
                Evidence::Harmless
            }
            // A server outlives the requests that it fails, so there the ending proves nothing.
            _ if is_outage => Evidence::Harmful,
            Some(Exit::Code(0)) => Evidence::Harmless,
            // Among several processes, the one that went on may not be the one that was refused.
            _ if is_alone && (is_habit || (went_on && is_long_ago)) => Evidence::Harmless,
            // Cleaning up after an error takes memory too.
            _ if went_on || is_habit || is_long_ago => Evidence::Unclear,
            Some(Exit::Signal(libc::SIGTERM | libc::SIGKILL | libc::SIGHUP)) => Evidence::Unclear,
            _ => Evidence::Harmful,
        }
    }

    pub fn since_ms(&self) -> u64 {
        self.report.duration_ms.saturating_sub(self.refusal.last_ms)
    }

    /// The change that lifted the limit above the one that it was refused at.
    pub fn raise(&self) -> Option<&LimitChange> {
        let steps = self.device.limits.windows(2);
        let mut later = steps.filter(|pair| pair[1].at_ms >= self.refusal.last_ms);
        later
            .find(|pair| pair[1].limit > pair[0].limit)
            .map(|pair| &pair[1])
    }

    /// The use from which on the program has done more than it had when it was refused.
    fn progress(&self) -> u64 {
        let given_back = if self.refusal.at_least {
            self.refusal.size
        } else {
            0
        };
        self.refusal.used.saturating_add(PROGRESS.max(given_back))
    }

    /// One request or a few waits just after a refusal may be a program cleaning up.
    fn worked_on(&self) -> bool {
        // Destructors in C++ wait for their streams. Python's exit does not.
        let most_waits = if self.asker == Asker::PyTorch {
            1
        } else {
            MOST_WAITS_IN_CLEANING
        };
        let is_work = |it: Afterwards| {
            let is_late = it.until_ms >= self.refusal.last_ms.saturating_add(LONGEST_CLEANING_MS);
            it.grants > 1 || it.synchronisations > most_waits || (it.grants > 0 && is_late)
        };
        self.refusal.afterwards.is_some_and(is_work)
            || self
                .failure
                .is_some_and(|(trace, _)| trace.later_blocks > 1)
    }

    fn went_on(&self) -> bool {
        if self.refusal.afterwards.is_some_and(|it| it.grants == 0) {
            // Whatever grew after it was another process.
            return false;
        }
        let (device, last_ms) = (self.device, self.refusal.last_ms);
        let peaked_later = device.peak_makeup.at_ms > last_ms && device.peak >= self.progress();
        let mut samples = device.timeline.iter();
        self.refusal.afterwards.is_some()
            || peaked_later
            || samples.any(|it| it.at_ms > last_ms && it.used >= self.progress())
    }

    fn is_repeated(&self) -> bool {
        self.refusal.count.saturating_sub(self.refusal.recovered) >= HABIT
    }

    /// An autotuner's way: the same large request again and again, with other work between.
    fn is_a_habit(&self) -> bool {
        self.is_repeated()
            && !self.is_piecemeal()
            && self.device.peak_makeup.at_ms >= self.refusal.first_ms
            && self.device.peak >= self.progress()
    }

    fn kept_failing(&self) -> bool {
        let span_ms = self.refusal.last_ms.saturating_sub(self.refusal.first_ms);
        self.is_repeated() && span_ms >= SHORTEST_OUTAGE_MS
    }
}
