//! How many refusals still stand from each recent second, which is what health goes by.

use super::Refusals;
use crate::history::History;
use crate::ledger::protocol::Counter;
use crate::store::{Word, record};

const HEALTH_SECONDS: usize = 4096;
/// A refusal is recovered if the same process gets at least that size within this time.
pub const RECOVERY_US: u64 = 1_000_000;
/// How far back health can look.
pub const LONGEST_WINDOW_S: u64 = HEALTH_SECONDS as u64 - 1;

record! {
    struct Seconds in SECONDS {
        tallies: [Word; HEALTH_SECONDS],
    }
}

/// The refusals of one second that still stand, in one word.
struct Tally {
    second: u64,
    /// When within the second the latest came.
    latest_ms: u64,
    count: u64,
}

impl Tally {
    const MAX_COUNT: u64 = (1 << 22) - 1;

    fn unpack(word: u64) -> Self {
        Self {
            second: word >> 32,
            latest_ms: (word >> 22) & 0x3ff,
            count: word & Self::MAX_COUNT,
        }
    }

    fn pack(&self) -> u64 {
        (self.second << 32) | (self.latest_ms << 22) | self.count.min(Self::MAX_COUNT)
    }
}

impl Refusals<'_> {
    fn change_tally(self, second: u64, change: impl Fn(&mut Tally)) {
        let word = &self.0.store.only::<Seconds>().tallies[second as usize % HEALTH_SECONDS];
        word.0.change(|word| {
            let mut tally = Tally::unpack(word);
            change(&mut tally);
            tally.pack()
        });
    }

    /// Returns the number of that second.
    pub(super) fn count_in_its_second(self, now_ms: u64) -> u64 {
        let second = now_ms / 1000;
        self.change_tally(second, |it| {
            it.count = if it.second == second { it.count + 1 } else { 1 };
            (it.second, it.latest_ms) = (second, now_ms % 1000);
        });
        second
    }

    pub(super) fn take_from_its_second(self, second: u64, count: u64) {
        self.change_tally(second, |it| {
            if it.second == second {
                it.count = it.count.saturating_sub(count);
            }
        });
    }

    /// In how many different seconds of the window a refusal went unrecovered.
    ///
    /// Refusals that may yet be recovered count only beside one that no longer can.
    pub fn unrecovered_seconds(self, window_s: u64) -> usize {
        let (now_ms, words) = (
            History(self.0).elapsed_ms(),
            &self.0.store.only::<Seconds>().tallies,
        );
        let tallies = words.iter().map(|word| Tally::unpack(word.get()));
        let ages_ms: Vec<u64> = tallies
            .filter(|it| it.count > 0)
            .map(|it| now_ms.saturating_sub(it.second * 1000 + it.latest_ms))
            .filter(|age_ms| *age_ms <= window_s.saturating_mul(1000))
            .collect();
        let is_any_final = ages_ms.iter().any(|age_ms| *age_ms >= RECOVERY_US / 1000);
        if is_any_final { ages_ms.len() } else { 0 }
    }
}
