//! What an answer from a simulated card means for a real one.

use serde::Serialize;
use vramcap_core::units::{Human, Kind, MIB};
use vramcap_report::{Device, Report};
use vramcap_sim_card::{MODELS, Model};

use super::Answer;
use crate::stderr::say;

/// The error that the forecast of a program's own memory aims to stay within.
const ERROR_PERCENT: u64 = 5;
/// The libraries for which the Python hook has a stand-in, by the first word of its notes.
const REPLACED: [&str; 3] = ["cuDNN", "NCCL", "cuFFT"];
/// Assumed, for the workspaces or buffers of each.
const FOR_A_LIBRARY: u64 = 512 * MIB;

/// For the fullest card. Sizes are bytes.
#[derive(Serialize)]
pub struct Forecast {
    need: u64,
    /// The part of `need` that is contexts and loaded code.
    overhead: u64,
    /// The part of `need` that the try had in host memory.
    spilled: u64,
    margin: u64,
    margin_parts: Vec<MarginPart>,
    /// The named cards with room for the need and the margin, smallest first.
    fits: Vec<&'static str>,
    /// Those with room for the need alone.
    tight: Vec<&'static str>,
}

#[derive(Serialize)]
struct MarginPart {
    bytes: u64,
    reason: String,
}

/// What a job brings to any card.
struct Demand {
    own: u64,
    contexts: u64,
    replaced: Vec<&'static str>,
}

impl Demand {
    fn overhead_on(&self, card: &Model) -> u64 {
        self.contexts * (card.context + card.first_launch)
    }

    fn margin_parts(&self, overhead: u64) -> Vec<MarginPart> {
        let part = |bytes, reason| MarginPart { bytes, reason };
        let mut parts = vec![
            part(
                self.own * ERROR_PERCENT / 100,
                format!("{ERROR_PERCENT}% of the program's own memory, the error that is aimed at"),
            ),
            part(
                overhead,
                "the contexts and code once more, as their size is assumed".into(),
            ),
        ];
        parts.extend(self.replaced.iter().map(|library| {
            let reason = format!("an assumed allowance for {library}, which did not run");
            part(FOR_A_LIBRARY, reason)
        }));
        parts
    }

    fn margin(&self, overhead: u64) -> u64 {
        let bytes = self.margin_parts(overhead).iter().map(|it| it.bytes).sum();
        u64::next_multiple_of(bytes, MIB)
    }
}

fn room(card: &Model) -> u64 {
    card.cuda_total - card.desktop
}

impl Forecast {
    /// Makes the forecast from the try that `answer` rests on, and says it.
    pub fn give(answer: &Answer, report: &Report) -> Option<Self> {
        let fullest = report.devices.iter().max_by_key(|device| device.peak)?;
        let held = match answer {
            Answer::Limit { limit, .. } => (*limit)?.max(fullest.peak),
            Answer::Value { .. } => fullest.peak,
        };
        let forecast = Self::of(held, fullest, &report.notes);
        forecast.say();
        if let Answer::Value {
            largest_with_margin,
            ..
        } = answer
        {
            match largest_with_margin {
                Some(value) => say(format_args!(
                    "the largest value that keeps the margin free on this card is {value}"
                )),
                None => say("no value was found that keeps the margin free on this card"),
            }
        }
        Some(forecast)
    }

    /// The margin for a try, unless its peak has left that much free.
    pub fn margin_lacking(report: &Report) -> Option<u64> {
        let fullest = report.devices.iter().max_by_key(|device| device.peak)?;
        let margin = Self::of(fullest.peak, fullest, &report.notes).margin;
        (!Self::leaves_free(report, margin)).then_some(margin)
    }

    pub fn leaves_free(report: &Report, bytes: u64) -> bool {
        let taken = |it: &Device| it.peak + it.others.unwrap_or(0);
        report
            .devices
            .iter()
            .all(|it| taken(it) + bytes <= it.real_total)
    }

    fn of(held: u64, device: &Device, notes: &[String]) -> Self {
        let makeup = &device.peak_makeup;
        let charged = makeup.by_kind.get(Kind::Overhead.name()).copied();
        let is_noted = |library: &&str| notes.iter().any(|note| note.starts_with(library));
        let demand = Demand {
            own: held.saturating_sub(charged.unwrap_or(0)) + device.spilled_peak,
            contexts: makeup.by_process.len().max(1) as u64,
            replaced: REPLACED.into_iter().filter(is_noted).collect(),
        };
        // A bare size charges nothing for a context, and a GPU does.
        let dearest = MODELS.iter().map(|card| demand.overhead_on(card)).max();
        let overhead = charged.filter(|&it| it > 0).or(dearest).unwrap_or(0);
        let need_on = |card: &Model| demand.own + demand.overhead_on(card);
        let mut cards = MODELS.to_vec();
        cards.retain(|card| need_on(card) <= room(card));
        cards.sort_by_key(room);
        let (fits, tight): (Vec<Model>, _) = cards.into_iter().partition(|card| {
            need_on(card) + demand.margin(demand.overhead_on(card)) <= room(card)
        });
        let keys = |cards: Vec<Model>| cards.iter().map(|card| card.key).collect();
        Self {
            need: demand.own + overhead,
            overhead,
            spilled: device.spilled_peak,
            margin: demand.margin(overhead),
            margin_parts: demand.margin_parts(overhead),
            fits: keys(fits),
            tight: keys(tight),
        }
    }

    fn say(&self) {
        say(format_args!(
            "forecast for a real card: it needs {}, of which {} is contexts and loaded code",
            Human(self.need),
            Human(self.overhead)
        ));
        if self.spilled > 0 {
            say(format_args!(
                "that is without --spill: it includes the {} that went to host memory",
                Human(self.spilled)
            ));
        }
        say(format_args!(
            "plan for {}, with a margin of {}:",
            Human(self.need + self.margin),
            Human(self.margin)
        ));
        for MarginPart { bytes, reason } in &self.margin_parts {
            say(format_args!("  {}: {reason}", Human(*bytes)));
        }
        match self.fits.as_slice() {
            [] => say("with the margin, it fits none of the named cards"),
            fits => say(format_args!("with the margin, it fits {}", fits.join(", "))),
        }
        if !self.tight.is_empty() {
            let tight = self.tight.join(", ");
            say(format_args!("it fits {tight} only without the margin"));
        }
    }
}
