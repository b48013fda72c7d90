//! Whether a refusal mattered, judged by what the program did afterwards.

use vramcap_core::account::MOST_LATER_WORK;
use vramcap_core::units::MIB;

use super::asker::Asker;
use super::shortage::Shortage;
use crate::{Afterwards, Exit, Moment, RefusalGroup, Trace};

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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    /// It ended the job, or failed some of its work.
    Harmful,
    Unclear,
    /// The program got past it.
    Harmless,
}

impl Evidence {
    pub fn of(it: &Shortage) -> Self {
        if it.report.died_out_of_memory.contains(&it.refusal.pid) {
            return Self::Harmful;
        }
        // What it did with a higher limit says nothing of how it fared before.
        let was_raised = it.raise().is_some();
        let went_on = !was_raised && it.refusal.afterwards.is_some_and(|it| it.grants > 0);
        let is_habit = !was_raised && is_a_habit(it);
        let kept_failing = kept_failing(it.refusal);
        let is_outage =
            !went_on && !is_habit && (it.growth.is_some() || was_raised || kept_failing);
        let is_alone = it.report.processes <= 1;
        let is_long_ago = it.since_ms() > LONGEST_DEATH_MS;
        let has_failed = matches!(it.report.exit, Some(Exit::Code(1..)));
        // A server that keeps failing large requests still grants small ones.
        let has_worked = !was_raised && worked_on(it) && (has_failed || !kept_failing);
        match it.report.exit {
            None | Some(Exit::Code(0)) if has_worked => Self::Harmless,
            _ if has_worked && survived(it, LONGEST_CLEANING_MS) => Self::Harmless,
            // A handler that logs or saves before it exits can do any amount of work.
            _ if has_worked => Self::Unclear,
            // A server outlives the requests that it fails, so there the ending proves nothing.
            _ if is_outage => Self::Harmful,
            Some(Exit::Code(0)) => Self::Harmless,
            // Among several processes, the one that went on may not be the one that was refused.
            _ if is_alone && is_habit => Self::Harmless,
            // Cleaning up after an error takes memory too.
            _ if went_on || is_habit || is_long_ago => Self::Unclear,
            Some(Exit::Signal(libc::SIGTERM | libc::SIGKILL | libc::SIGHUP)) => Self::Unclear,
            _ => Self::Harmful,
        }
    }
}

/// One request or a few waits just after a refusal may be a program cleaning up.
pub fn worked_on(it: &Shortage) -> bool {
    // Destructors in C++ wait for their streams. Python's exit does not.
    let most_waits = match it.asker {
        Asker::PyTorch => 1,
        _ => MOST_WAITS_IN_CLEANING,
    };
    let cleaned_by_ms = it.refusal.last_ms.saturating_add(LONGEST_CLEANING_MS);
    let is_work = |later: Afterwards| {
        later.grants > 1
            || later.synchronisations > most_waits
            || (later.grants > 0 && later.until_ms >= cleaned_by_ms)
    };
    it.refusal.afterwards.is_some_and(is_work)
        || it.failure.is_some_and(|(trace, _)| trace.later_blocks > 1)
}

/// For a process whose exit status nobody has seen. Saving a checkpoint can take many seconds.
pub fn surely_survived(it: &Shortage) -> bool {
    is_its_own_habit(it) || (worked_on(it) && survived(it, LONGEST_DEATH_MS))
}

/// Whether its work was an autotuner's, or was more than cleaning up for `cleaning_ms`.
fn survived(it: &Shortage, cleaning_ms: u64) -> bool {
    let lasted = |from: u64, until: u64| until.saturating_sub(from) >= cleaning_ms;
    let by_the_ledger = |later: Afterwards| {
        // Once the count has stopped, the end of the run has to stand in for that of the work.
        let is_untimed = later.grants.saturating_add(later.synchronisations) >= MOST_LATER_WORK;
        lasted(it.refusal.last_ms, later.until_ms)
            || (is_untimed && it.since_ms() > LONGEST_DEATH_MS)
    };
    let by_the_trace = |(trace, failure): (&Trace, &Moment)| {
        trace.later_blocks > 1 && lasted(failure.at_unix_ms, trace.latest.at_unix_ms)
    };
    is_its_own_habit(it)
        || it.refusal.afterwards.is_some_and(by_the_ledger)
        || it.failure.is_some_and(by_the_trace)
}

fn is_repeated(refusal: &RefusalGroup) -> bool {
    refusal.count.saturating_sub(refusal.recovered) >= HABIT
}

/// An autotuner's way: the same large request again and again, with other work between.
fn is_a_habit(it: &Shortage) -> bool {
    let refusal = it.refusal;
    // The pieces of a refused request are in the peak too.
    let pieces = if refusal.at_least { refusal.size } else { 0 };
    is_repeated(refusal)
        && !it.is_piecemeal()
        && it.device.peak_makeup.at_ms >= refusal.first_ms
        && it.device.peak >= refusal.used.saturating_add(PROGRESS.max(pieces))
}

/// Ranks that each die of the same request share one count, which is then nobody's habit.
fn is_its_own_habit(it: &Shortage) -> bool {
    let unrecovered = it.refusal.count.saturating_sub(it.refusal.recovered);
    is_a_habit(it) && unrecovered / it.report.processes.max(1) >= HABIT
}

fn kept_failing(refusal: &RefusalGroup) -> bool {
    is_repeated(refusal) && refusal.last_ms.saturating_sub(refusal.first_ms) >= SHORTEST_OUTAGE_MS
}
