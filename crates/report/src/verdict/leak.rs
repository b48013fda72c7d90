//! Tells growth that may be a leak from a model being loaded.
//!
//! A trace sees the turns of the program's loops, and is believed. To the driver alone the two look
//! alike, and a leak is what lasts, or grows beside memory which the program already works with.

use crate::growth::{self, Point};
use crate::{Device, Line, Moment, RefusalGroup, Sample, Source, Trace};
use vramcap_core::units::{BytesByKind, Human, Kind, MIB};

use super::asker::Asker;
use super::text::{counted, file_and_line, pace, rise};

const LEAST_STEPS: usize = 6;
const LEAST_RISE: u64 = 32 * MIB;
/// Any shorter climb is taken for loading, unless it is a pool's.
const SHORTEST_MS: u64 = 2000;
/// The same, in PyTorch's cache, and where nothing was refused.
const SHORTEST_UNPROVEN_MS: u64 = 30_000;
/// The same, for a climb that began with nothing on the card.
const LONGEST_LOAD_MS: u64 = 600_000;
/// A pool that fills faster than this may leave too few samples to show its steps.
const TOO_QUICK_TO_SEE_MS: u64 = 1000;

pub struct Growth {
    /// The kind that grew most.
    kind: String,
    /// The line that holds it, where the run was traced.
    pub line: Option<Line>,
    pub bytes: u64,
    over_ms: u64,
    /// Whether there was other memory before it, contexts aside.
    has_a_base: bool,
}

impl Growth {
    /// The growth that used up the room which `refusal` lacked.
    pub fn leading_to(
        device: &Device,
        refusal: &RefusalGroup,
        asker: Asker,
        failure: Option<(&Trace, &Moment)>,
    ) -> Option<Self> {
        if let Some((trace, moment)) = failure {
            let by_line = Self::of_line(trace, moment, &refusal.used_by_kind);
            let has_seen_most = moment.live > without_overhead(&refusal.used_by_kind) / 2;
            if by_line.is_some() || (has_seen_most && trace.source == Source::Pytorch) {
                return by_line;
            }
        }
        let is_pytorch = asker == Asker::PyTorch;
        let is_proven = |it: &Self| {
            let is_sooner = it.is_pool() || it.over_ms >= SHORTEST_MS;
            it.has_lasted() || (it.has_a_base && is_sooner && !is_pytorch)
        };
        Self::up_to(device, met_the_ceiling_ms(device, refusal))
            .filter(is_proven)
            .or_else(|| Self::of_quick_pool(device, refusal).filter(|_| !is_pytorch))
            .filter(|growth| refusal.size <= growth.bytes / 2)
    }

    /// Growth that was still going on when the report was made.
    pub fn lasting(device: &Device, duration_ms: u64, has_ended: bool) -> Option<Self> {
        let living = device.traces.iter().filter(|_| !has_ended);
        let by_line = living.filter_map(|it| Self::of_line(it, &it.latest, &device.used_by_kind));
        by_line.max_by_key(|it| it.bytes).or_else(|| {
            Self::up_to(device, duration_ms)
                .filter(|it| it.over_ms >= duration_ms / 2 && it.has_lasted())
        })
    }

    fn has_lasted(&self) -> bool {
        self.over_ms
            >= if self.has_a_base {
                SHORTEST_UNPROVEN_MS
            } else {
                LONGEST_LOAD_MS
            }
    }

    /// Whether it has gone on for longer than a model takes to load, or a line was seen to keep it.
    pub fn outlasts_any_load(&self) -> bool {
        self.over_ms >= LONGEST_LOAD_MS || self.line.is_some()
    }

    fn is_pool(&self) -> bool {
        self.kind == Kind::Pool.name()
    }

    /// As in `the memory pool grew steadily, by 4 GiB in 20 min (204.8 MiB/min)`.
    pub fn describe(&self) -> String {
        let what = match &self.line {
            Some(line) => {
                let rise = line.growth.unwrap_or_default();
                let (name, bytes) = (file_and_line(line), Human(self.bytes));
                let (turns, each) = (counted(rise.turns, "turn"), pace(rise));
                return format!(
                    "what {name} holds grew steadily, by {bytes} in {turns} of its loop ({each})"
                );
            }
            None if self.is_pool() => "the memory pool".into(),
            None => format!("{} memory", self.kind),
        };
        // So short a time is below what the timeline can measure.
        match self.over_ms < TOO_QUICK_TO_SEE_MS / 2 {
            true => format!(
                "{what} grew by {} in many small requests",
                Human(self.bytes)
            ),
            false => format!("{what} grew steadily, {}", rise(self.bytes, self.over_ms)),
        }
    }

    /// How many milliseconds `bytes` more would last.
    pub fn time_to_use(&self, bytes: u64) -> u64 {
        (bytes as f64 * self.over_ms as f64 / self.bytes as f64) as u64
    }

    /// What the tracer saw outlive the turns of a loop. A loop that does nothing else is loading.
    fn of_line(trace: &Trace, moment: &Moment, kinds: &BytesByKind) -> Option<Self> {
        let line = moment.leak.as_ref().filter(|it| !it.file.is_empty())?;
        let rise = line.growth?;
        let two_blocks = (line.bytes / line.blocks.max(1)).saturating_mul(2);
        // The driver does not see work that is done in memory which the program already has.
        let may_work_unseen = trace.source == Source::Driver
            && without_overhead(kinds).saturating_sub(line.bytes) > two_blocks;
        let has_a_base = rise.is_at_work || may_work_unseen;
        (has_a_base && is_much(rise.bytes, moment.live)).then(|| Self {
            kind: String::new(),
            line: Some(line.clone()),
            bytes: rise.bytes,
            over_ms: rise.over_ms,
            has_a_base,
        })
    }

    /// What was growing on the card at `end_ms`, if that came to much.
    fn up_to(device: &Device, end_ms: u64) -> Option<Self> {
        let samples = &device.timeline[..device.timeline.partition_point(|it| it.at_ms <= end_ms)];
        let point = |it: &Sample| Point {
            at_ms: it.until_ms.min(end_ms) as f64,
            bytes: it.used,
        };
        let points: Vec<Point> = samples.iter().map(point).collect();
        let climb = growth::climb(&points, end_ms as f64)?;
        let (first, last) = (&samples[climb.first], &samples[climb.last]);
        if climb.steps < LEAST_STEPS || !is_much(climb.bytes, last.used) {
            return None;
        }
        let rise = |(kind, bytes): &(&String, &u64)| {
            bytes.saturating_sub(first.by_kind.get(*kind).copied().unwrap_or(0))
        };
        let (kind, grown) = last.by_kind.iter().max_by_key(rise)?;
        let all = without_overhead(&last.by_kind);
        Some(Self {
            has_a_base: without_overhead(&first.by_kind) >= all / 8
                || all.saturating_sub(*grown) >= LEAST_RISE,
            kind: kind.clone(),
            line: None,
            bytes: climb.bytes,
            over_ms: (climb.over_ms as u64).max(1),
        })
    }

    /// A pool that has only just appeared, and is many times the size of what was refused.
    fn of_quick_pool(device: &Device, refusal: &RefusalGroup) -> Option<Self> {
        let pool = |kinds: &BytesByKind| kinds.get(Kind::Pool.name()).copied().unwrap_or(0);
        let bytes = pool(&refusal.used_by_kind);
        let mut samples = device.timeline.iter();
        let appeared = samples.find(|sample| pool(&sample.by_kind) > 0)?;
        let over_ms = refusal.first_ms.saturating_sub(appeared.at_ms).max(1);
        // A pool that holds most of the memory is the cache, and not what crept up beside it.
        let is_growth = (LEAST_RISE..=refusal.used / 2).contains(&bytes)
            && refusal.size <= bytes / 8
            && over_ms <= TOO_QUICK_TO_SEE_MS;
        is_growth.then(|| Self {
            kind: Kind::Pool.name().into(),
            line: None,
            has_a_base: true,
            bytes,
            over_ms,
        })
    }
}

fn is_much(rise: u64, whole: u64) -> bool {
    rise >= LEAST_RISE.max(whole / 100)
}

fn without_overhead(kinds: &BytesByKind) -> u64 {
    let others = kinds
        .iter()
        .filter(|(kind, _)| *kind != Kind::Overhead.name());
    others.map(|(_, bytes)| *bytes).fold(0, u64::saturating_add)
}

/// When use could rise no further. A program that flushes its cache then recovers, and its leak may
/// go on for long in the room that this gives back.
fn met_the_ceiling_ms(device: &Device, refusal: &RefusalGroup) -> u64 {
    let before = device
        .timeline
        .iter()
        .filter(|it| it.at_ms <= refusal.first_ms);
    let peak = before.min_by_key(|it| std::cmp::Reverse(it.used));
    let since_the_peak = peak.map_or(0, |it| it.at_ms)..;
    let firsts = device
        .refusal_groups
        .iter()
        .filter(|it| it.recovered > 0)
        .map(|it| it.first_ms);
    firsts
        .filter(|it| since_the_peak.contains(it))
        .fold(refusal.first_ms, u64::min)
}
