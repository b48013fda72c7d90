//! Finds memory that kept growing, and tells that from a model being loaded.
//!
//! The two look alike to the driver. What sets a leak apart is that it lasts, or that it grows
//! beside memory which the program already works with.

use crate::{Device, Line, Moment, RefusalGroup, Sample, Trace};
use vramcap_core::units::{BytesByKind, Human, Kind, MIB};

use super::asker::Asker;
use super::text::{file_and_line, rise};

const LEAST_STEPS: usize = 6;
const LEAST_RISE: u64 = 32 * MIB;
/// Any shorter climb of plain blocks is taken for loading.
const SHORTEST_MS: u64 = 2000;
/// The same, where pieces are the design: in a virtual buffer, and in a framework's cache.
const SHORTEST_UNPROVEN_MS: u64 = 30_000;
/// The same, for a climb that began with nothing on the card.
const LONGEST_LOAD_MS: u64 = 600_000;
/// A pool that fills faster than this may leave too few samples to show its steps.
const TOO_QUICK_TO_SEE_MS: u64 = 1000;

pub struct Growth {
    /// The kind that grew most.
    kind: String,
    /// The line that holds it, where the run was traced.
    pub line: Option<String>,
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
        let by_line =
            failure.and_then(|(trace, moment)| Self::of_line(trace, moment, &refusal.used_by_kind));
        let is_pytorch = asker == Asker::PyTorch;
        let is_proven = |it: &Self| {
            let is_sooner =
                it.is_pool() || (it.over_ms >= SHORTEST_MS && it.kind != Kind::Vmm.name());
            it.has_lasted() || (it.has_a_base && is_sooner && !is_pytorch)
        };
        by_line
            .or_else(|| Self::up_to(device, refusal.first_ms).filter(is_proven))
            .or_else(|| Self::of_quick_pool(device, refusal).filter(|_| !is_pytorch))
            .filter(|growth| refusal.size <= growth.bytes / 2)
    }

    /// Growth that was still going on when the report was made.
    pub fn lasting(device: &Device, duration_ms: u64, has_ended: bool) -> Option<Self> {
        let living = device.traces.iter().filter(|_| !has_ended);
        let by_line = living.filter_map(|it| Self::of_line(it, &it.latest, &device.used_by_kind));
        by_line.max_by_key(|it| it.bytes).or_else(|| {
            Self::up_to(device, duration_ms).filter(|it| {
                let is_sooner = it.is_pool() && it.has_a_base && it.over_ms >= SHORTEST_MS;
                it.over_ms >= duration_ms / 2 && (it.has_lasted() || is_sooner)
            })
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

    fn is_pool(&self) -> bool {
        self.kind == Kind::Pool.name()
    }

    /// As in `the memory pool grew steadily, by 4 GiB in 20 min (204.8 MiB/min)`.
    pub fn describe(&self) -> String {
        let what = match &self.line {
            Some(line) => {
                return format!(
                    "what {line} holds grew steadily, {}",
                    rise(self.bytes, self.over_ms)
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

    /// The line that keeps adding blocks of one size beside other memory, or has grown for long.
    /// A forward pass adds blocks of many sizes, and a load has nothing beside it.
    fn of_line(trace: &Trace, moment: &Moment, kinds: &BytesByKind) -> Option<Self> {
        let most = trace
            .peak
            .live
            .saturating_add(trace.peak.cached)
            .max(without_overhead(kinds));
        let of = |line: &Line| {
            let growth = line
                .growth
                .filter(|it| it.bytes >= LEAST_RISE && !line.file.is_empty())?;
            // A cache rounds up, which is not other memory.
            let beside = most.saturating_sub(line.bytes);
            let found = Self {
                kind: String::new(),
                line: Some(file_and_line(line)),
                bytes: growth.bytes,
                over_ms: growth.over_ms,
                has_a_base: beside > (line.bytes / line.blocks.max(1)).saturating_mul(2),
            };
            (found.has_lasted() || (found.has_a_base && growth.is_even)).then_some(found)
        };
        let large = |it: &Self| it.bytes >= moment.live / 50;
        moment
            .lines
            .iter()
            .filter_map(of)
            .filter(large)
            .max_by_key(|it| it.bytes)
    }

    /// The longest run of new highs, ending near `end_ms`, that is even in size and in time.
    fn up_to(device: &Device, end_ms: u64) -> Option<Self> {
        let highs = new_highs(device, end_ms);
        let last = highs.last()?;
        let (mut largest_step, mut longest) = (0, None);
        for (index, pair) in highs.windows(2).enumerate().rev() {
            let (first, run) = (pair[0], &highs[index..]);
            largest_step = largest_step.max(pair[1].used - first.used);
            let (bytes, over_ms) = (last.used - first.used, last.at_ms - first.at_ms);
            let halfway = run.partition_point(|high| high.at_ms <= first.at_ms + over_ms / 2);
            let early_rise = run[halfway - 1].used - first.used;
            let is_steady = run.len() > LEAST_STEPS
                && bytes >= LEAST_RISE.max(last.used / 100)
                && largest_step <= bytes / 4
                && (bytes / 5..=bytes / 5 * 4).contains(&early_rise)
                && end_ms - last.at_ms <= (over_ms / 2).max(TOO_QUICK_TO_SEE_MS);
            if is_steady {
                longest = Some(first);
            }
        }
        let first = longest?;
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
            bytes: last.used - first.used,
            over_ms: last.at_ms - first.at_ms,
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

fn without_overhead(kinds: &BytesByKind) -> u64 {
    let others = kinds
        .iter()
        .filter(|(kind, _)| *kind != Kind::Overhead.name());
    others.map(|(_, bytes)| *bytes).fold(0, u64::saturating_add)
}

/// Samples that rise strictly in both time and use, whatever order the report has them in.
fn new_highs(device: &Device, end_ms: u64) -> Vec<&Sample> {
    let mut highs: Vec<&Sample> = Vec::new();
    for sample in &device.timeline {
        let passes = |high: &&Sample| sample.used > high.used && sample.at_ms > high.at_ms;
        if sample.at_ms <= end_ms && highs.last().is_none_or(passes) {
            highs.push(sample);
        }
    }
    highs
}
