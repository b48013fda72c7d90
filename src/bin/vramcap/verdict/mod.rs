//! Why a run ran out of memory, and what to change, from its report alone.
//!
//! A report's figures need not add up, so all arithmetic here saturates.

mod growth;
mod outcome;
mod remedies;
mod shortage;
pub mod text;

use serde::Serialize;
use vramcap_core::report::{Device, Exit, RefusalGroup, Report};
use vramcap_core::size::MIB;

use growth::Growth;
pub use remedies::HEADROOM;
use shortage::Shortage;
use text::Span;

/// Taking this much more after a refusal shows that the program got past it.
const PROGRESS: u64 = 64 * MIB;
/// A program that dies of a refusal may first flush a cache and ask again, but not this often.
const HABIT: u64 = 4;
/// A program that dies of a refusal has usually ended by then.
const LONGEST_DEATH_MS: u64 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NoCuda,
    NoRefusal,
    Spilled,
    Routine,
    TooLarge,
    NearMiss,
    FarMiss,
    Others,
    Growth,
    Filled,
    PinnedHost,
    Unknown,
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

#[derive(Debug, Serialize)]
pub struct Step {
    /// Flags to add to `vramcap run`; none where the step is not one of our settings.
    pub flags: Option<String>,
    pub text: String,
}

impl Step {
    fn advice(text: impl Into<String>) -> Self {
        Self {
            flags: None,
            text: text.into(),
        }
    }

    fn setting(flags: String, text: impl Into<String>) -> Self {
        Self {
            flags: Some(flags),
            text: text.into(),
        }
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.flags {
            Some(flags) => write!(out, "Try `{flags}`: {}", self.text),
            None => out.write_str(&self.text),
        }
    }
}

impl Verdict {
    pub fn of(report: &Report) -> Self {
        let Some((device, refusal)) = last_standing_refusal(report) else {
            return outcome::without_shortage(report);
        };
        let shortage = Shortage::new(report, device, refusal);
        let growth = Growth::leading_to(device, refusal);
        let went_on = went_on(device, refusal) || is_a_habit(&shortage);
        // Among several processes, the one that went on may not be the one that was refused.
        let survived = succeeded(report) || (went_on && report.processes <= 1);
        // A server outlives the requests that it fails, so there success proves nothing.
        if survived && (growth.is_none() || went_on) {
            return outcome::without_shortage(report);
        }
        let mut verdict = shortage.verdict(growth);
        if survived {
            let fact = "The command succeeded all the same, but some of its work may have failed.";
            verdict.facts.push(fact.into());
        } else if verdict.cause != Cause::Growth {
            verdict.facts.extend(doubt(report, refusal, went_on));
        }
        verdict
    }

    /// The few lines that follow a failed command.
    pub fn say(&self) {
        crate::say(&self.headline);
        for fact in &self.facts {
            crate::say(format_args!("  {fact}"));
        }
        for step in &self.steps {
            crate::say(format_args!("  {step}"));
        }
    }
}

fn succeeded(report: &Report) -> bool {
    report.exit == Some(Exit::Code(0))
}

/// The latest refusal that no retry made good.
fn last_standing_refusal(report: &Report) -> Option<(&Device, &RefusalGroup)> {
    let refusals = report.devices.iter().flat_map(|device| {
        let groups = device.refusal_groups.iter();
        groups.map(move |group| (device, group))
    });
    refusals
        .filter(|(_, group)| group.recovered < group.count)
        .max_by_key(|(_, group)| group.last_ms)
}

fn went_on(device: &Device, refusal: &RefusalGroup) -> bool {
    let progress = refusal.used.saturating_add(PROGRESS);
    let peaked_later = device.peak_makeup.at_ms > refusal.last_ms && device.peak >= progress;
    let mut samples = device.timeline.iter();
    peaked_later || samples.any(|sample| sample.at_ms > refusal.last_ms && sample.used >= progress)
}

/// An autotuner's way: the same large request again and again, with other work between.
fn is_a_habit(shortage: &Shortage) -> bool {
    let (device, refusal) = (shortage.device, shortage.refusal);
    refusal.count.saturating_sub(refusal.recovered) >= HABIT
        && !shortage.is_piecemeal()
        && device.peak_makeup.at_ms >= refusal.first_ms
        && device.peak >= refusal.used.saturating_add(PROGRESS)
}

fn doubt(report: &Report, refusal: &RefusalGroup, went_on: bool) -> Option<String> {
    let since_ms = report.duration_ms.saturating_sub(refusal.last_ms);
    if report.exit.is_none() {
        Some("The report does not say how the program ended: it may have survived this.".into())
    } else if went_on {
        Some("The job went on taking memory, so this may not be why it failed.".into())
    } else if since_ms > LONGEST_DEATH_MS {
        Some(format!(
            "The job ran for {} more, so vramcap cannot tell whether this is why it failed.",
            Span(since_ms)
        ))
    } else {
        None
    }
}
