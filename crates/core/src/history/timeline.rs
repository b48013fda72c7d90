//! Use over time, in a fixed number of buckets that each keep their highest value.
//!
//! Buckets are 1 ms wide at first and double whenever the elapsed time does, so a run of any
//! length is drawn to within 1/64 of it, and nobody ever has to compact shared memory.

use super::History;
use super::records::Sample;
use crate::ledger::CardEntry;
use crate::store::{Kinds, Maybe, Word, record};
use crate::units::{ByKind, MIB};

const TICK_MS: u64 = 250;
const BUCKETS: usize = 2048;
pub(super) const PERIODS: usize = 128;
const BUCKETS_PER_DOUBLING: u64 = 64;
pub(super) const PERIODS_PER_DOUBLING: usize = BUCKETS_PER_DOUBLING as usize * PERIODS / BUCKETS;

record! {
    struct Stored in TIMELINE {
        buckets: [Bucket; BUCKETS],
        /// The highest use in each of the latest ticks in which it grew.
        ticks: [Word; 256],
    }
}

record! {
    struct Bucket {
        /// Unknown if nothing happened in this stretch.
        highest: Maybe,
        /// Unknown if use was not followed.
        latest: Maybe,
        kinds: Kinds,
    }
}

fn bucket_at(ms: u64) -> usize {
    let doublings = (ms / BUCKETS_PER_DOUBLING).checked_ilog2().unwrap_or(0);
    let index = u64::from(doublings) * BUCKETS_PER_DOUBLING + (ms >> doublings);
    (index as usize).min(BUCKETS - 1)
}

/// The same scale, coarser.
pub(super) fn period_at(ms: u64) -> usize {
    bucket_at(ms) / (BUCKETS / PERIODS)
}

fn start_of(bucket: usize) -> u64 {
    let doublings = (bucket as u64 / BUCKETS_PER_DOUBLING).saturating_sub(1);
    (bucket as u64 - doublings * BUCKETS_PER_DOUBLING) << doublings
}

#[derive(Clone, Copy)]
pub struct Timeline<'a>(pub CardEntry<'a>);

impl<'a> Timeline<'a> {
    fn buckets(self) -> &'a [Bucket] {
        &self.0.record::<Stored>().buckets
    }

    pub(super) fn plot(self, at_ms: u64, kinds: ByKind) {
        let bucket = &self.buckets()[bucket_at(at_ms)];
        if bucket.highest.raise(kinds.sum()) {
            bucket.kinds.set(kinds);
        }
        if History(self.0.ledger).is_reporting() {
            bucket.latest.set(Some(kinds.sum()));
        }
    }

    /// Plots the card's use now.
    pub(crate) fn follow(self) {
        let now_ms = History(self.0.ledger).elapsed_ms();
        // What a dead member held must not be drawn as a new high.
        if Some(self.0.used()) > self.buckets()[bucket_at(now_ms)].highest.get() {
            self.0.ledger.members().sweep_if_due();
        }
        self.plot(now_ms, self.0.by_kind());
    }

    /// The buckets of an old group are too wide to show a quick leak, so the latest growth is also
    /// kept in ticks: each word has the tick's number above the highest use in MiB.
    pub(crate) fn note_growth(self, used: u64) {
        let (ticks, tick) = (self.ticks(), History(self.0.ledger).elapsed_ms() / TICK_MS);
        ticks[tick as usize % ticks.len()].raise(tick << 32 | (used / MIB));
    }

    fn ticks(self) -> &'a [Word] {
        &self.0.record::<Stored>().ticks
    }

    /// When use lately grew, and to what, oldest first.
    pub fn recent_growth(self) -> Vec<(u64, u64)> {
        let words = self.ticks().iter().map(Word::get).filter(|it| *it != 0);
        let mut points: Vec<_> = words
            .map(|it| ((it >> 32) * TICK_MS, u64::from(it as u32) * MIB))
            .collect();
        points.sort_unstable();
        points
    }

    /// Every change while reporting; otherwise only new peaks and refusals.
    pub fn samples(self) -> Vec<Sample> {
        let sample = |(index, bucket): (usize, &Bucket)| {
            Some(Sample {
                at_ms: start_of(index),
                until_ms: start_of(index + 1),
                used: bucket.highest.get()?,
                by_kind: bucket.kinds.get().named(),
                after: bucket.latest.get(),
            })
        };
        self.buckets()
            .iter()
            .enumerate()
            .filter_map(sample)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_tile_years_without_gaps() {
        for bucket in 0..BUCKETS {
            assert_eq!(bucket_at(start_of(bucket)), bucket);
            assert_eq!(bucket_at(start_of(bucket + 1) - 1), bucket);
        }
        assert!(start_of(BUCKETS - 1) > 4 * 365 * 24 * 3_600_000);
    }
}
