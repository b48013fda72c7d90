//! Why a run ran out of memory, and what to change, from its report alone.
//!
//! A report's figures need not add up, so all arithmetic here saturates.

mod asker;
mod causes;
mod evidence;
mod facts;
mod leak;
mod levels;
mod outcome;
mod remedies;
mod shortage;
mod sizes;
mod spill;
mod step;
#[cfg(test)]
mod tests;
pub mod text;
mod unified;
mod waiting;
mod wording;

use crate::{Device, Exit, RefusalGroup, Report};
use serde::Serialize;
use vramcap_core::units::{Human, check_group_name};

use evidence::Evidence;
pub use outcome::{may_have_given_up, overflow};
use shortage::Shortage;
pub use sizes::HEADROOM;
use step::{Advice, Step};
use text::{Span, counted, ending};

/// How many processes' refusals are weighed, the latest first.
const MOST_PROCESSES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NoCuda,
    NotYet,
    Waiting,
    Gate,
    NoRefusal,
    Spilled,
    Overflowed,
    Routine,
    BadSize,
    TooLarge,
    NearMiss,
    FarMiss,
    Fragmented,
    Crowded,
    Others,
    Growth,
    Filled,
    PinnedHost,
    PageCache,
    Unknown,
    UnknownSize,
    Managed,
    Reserved,
    Unclear,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub cause: Cause,
    /// The index of the card that it is about.
    pub device: Option<u32>,
    pub headline: String,
    pub facts: Vec<String>,
    /// The likeliest to help comes first.
    pub steps: Vec<Step>,
}

impl Verdict {
    pub fn of(report: &Report) -> Self {
        let mut verdict = match standing_shortage(report) {
            Some((shortage, evidence)) => Self::of_shortage(&shortage, evidence),
            None => waiting::verdict(report).unwrap_or_else(|| outcome::without_shortage(report)),
        };
        // The name goes into a command, and a report may come from anywhere.
        let group = report
            .group
            .as_deref()
            .filter(|name| check_group_name(name).is_ok());
        if let Some(group) = group.filter(|_| report.group_lives_on) {
            verdict.steps.iter_mut().for_each(|step| step.aim_at(group));
        }
        let mut failed = report.gates.iter().filter(|gate| !gate.passed);
        if let Some(gate) = failed.next() {
            verdict.lead_with_gate(
                &gate.name,
                gate.reason.as_deref().unwrap_or("no reason is on record"),
            );
        }
        verdict
    }

    /// A gate that failed is what its reader came for.
    pub fn lead_with_gate(&mut self, name: &str, reason: &str) {
        let headline = format!("The gate --{name} failed: {reason}.");
        self.facts
            .insert(0, std::mem::replace(&mut self.headline, headline));
        if matches!(self.cause, Cause::NoRefusal | Cause::Routine) {
            self.steps = vec![Advice::CompareWithBaseline.into()];
        }
        self.cause = Cause::Gate;
    }

    fn of_shortage(shortage: &Shortage, evidence: Evidence) -> Self {
        let mut verdict = causes::verdict(shortage);
        unified::amend(shortage, &mut verdict);
        if let Some(raise) = shortage.raise() {
            let (times, limit) = (
                counted(shortage.device.refusals, "refusal"),
                Human(raise.limit),
            );
            let at = Span(raise.at_ms);
            verdict.facts.push(format!(
                "After {times}, the limit was raised to {limit} at {at}."
            ));
        }
        match shortage.report.exit {
            _ if evidence == Evidence::Unclear => verdict.doubt(shortage),
            Some(Exit::Code(0)) => verdict.facts.push("The command succeeded all the same, but some of its work may have failed.".into()),
            None if verdict.cause != Cause::Growth => verdict.facts.push("The program had not ended, or the report does not say how: it may have survived this.".into()),
            _ => {}
        }
        verdict
    }

    /// Keeps the figures and the remedies, for a reader who can see what the program printed.
    fn doubt(&mut self, shortage: &Shortage) {
        let (index, since) = (shortage.device.index, Span(shortage.since_ms()));
        self.cause = Cause::Unclear;
        self.headline = match shortage.report.exit {
            Some(exit) => format!(
                "The command {} {since} after a refusal on GPU {index}; vramcap cannot tell whether that is why.",
                ending(exit)
            ),
            None => format!(
                "The program has gone on for {since} since a refusal on GPU {index}; vramcap cannot tell whether that did harm."
            ),
        };
        self.steps.insert(0, Advice::AppliesIfItRanOut.into());
    }

    /// The few lines that follow a failed command.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let facts = self.facts.iter().map(|fact| format!("  {fact}"));
        let steps = self.steps.iter().map(|step| format!("  {step}"));
        [self.headline.clone()]
            .into_iter()
            .chain(facts)
            .chain(steps)
    }
}

/// The card on which a refusal may have ended the job, and what it would have held with that request.
pub fn fatal_need(report: &Report) -> Option<(&Device, u64)> {
    standing_shortage(report).map(|(shortage, _)| (shortage.device, shortage.need))
}

/// The refusals after which a process was not seen to work on, the latest first.
pub fn final_refusals(report: &Report) -> impl Iterator<Item = &RefusalGroup> {
    let is_last = |it: &Shortage| {
        report.died_out_of_memory.contains(&it.refusal.pid) || !evidence::worked_on(it)
    };
    each_last(report).filter(is_last).map(|it| it.refusal)
}

/// The refusals of which a process may have died, for all that it did afterwards.
pub fn doubtful_refusals(report: &Report) -> impl Iterator<Item = &RefusalGroup> {
    let doubtful = each_last(report).filter(|it| !evidence::surely_survived(it));
    doubtful.map(|it| it.refusal)
}

/// Whether a refusal has done harm, as far as that can be told.
pub fn ran_out(report: &Report) -> bool {
    standing_shortage(report).is_some_and(|(_, evidence)| evidence == Evidence::Harmful)
}

/// The latest refusal that has done harm, or else the latest that may have.
fn standing_shortage(report: &Report) -> Option<(Shortage<'_>, Evidence)> {
    let weighed = each_last(report).map(|shortage| {
        let evidence = Evidence::of(&shortage);
        (shortage, evidence)
    });
    let gravest = weighed.min_by_key(|(_, evidence)| *evidence);
    gravest.filter(|(_, evidence)| *evidence != Evidence::Harmless)
}

/// Each process's last refusal that was not made good, the latest first. A process that is refused
/// again has outlived the refusals before.
fn each_last(report: &Report) -> impl Iterator<Item = Shortage<'_>> {
    let on_each_card = report.devices.iter().flat_map(|device| {
        device
            .refusal_groups
            .iter()
            .map(move |group| (device, group))
    });
    let mut standing: Vec<_> = on_each_card
        .filter(|(_, it)| it.recovered < it.count)
        .collect();
    standing.sort_by_key(|(_, group)| group.last_ms);
    let mut seen = std::collections::BTreeSet::new();
    standing
        .into_iter()
        .rev()
        .filter(move |(_, it)| seen.insert(it.pid))
        .take(MOST_PROCESSES)
        .map(move |(device, refusal)| Shortage::new(report, device, refusal))
}
