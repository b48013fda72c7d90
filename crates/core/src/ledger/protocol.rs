//! The reservation protocol: no lock between members, and right wherever a member stops or dies.
//!
//! Each member's `held` is the truth, and `total` a cache of their sum. A member raises its own
//! figure before the total, and lowers it after, so the total is never below what the living were
//! granted. It may be above: then the members are added up.

use std::sync::atomic::AtomicU64;

use super::MAX_LINKS;
use crate::store::{ORDERING, Word};

const BYTES_BITS: u32 = 48;
/// The most that a total can count. The bits above it mark a recount in progress.
pub const MAX_BYTES: u64 = (1 << BYTES_BITS) - 1;
/// Rivals may all back off. A few more rounds let one through.
const ROUNDS: usize = 4;

/// An atomic word; the model checker brings its own.
pub trait Counter {
    fn read(&self) -> u64;
    /// Applies `change` in one step, and returns the value from before.
    fn change(&self, change: impl Fn(u64) -> u64) -> u64;
}

impl Counter for AtomicU64 {
    fn read(&self) -> u64 {
        self.load(ORDERING)
    }

    fn change(&self, change: impl Fn(u64) -> u64) -> u64 {
        let (Ok(before) | Err(before)) =
            self.fetch_update(ORDERING, ORDERING, |it| Some(change(it)));
        before
    }
}

impl Counter for Word {
    fn read(&self) -> u64 {
        self.0.read()
    }

    fn change(&self, change: impl Fn(u64) -> u64) -> u64 {
        self.0.change(change)
    }
}

/// One member's part of what is held on one card, in one ledger.
pub struct Share<'a, C> {
    pub total: &'a C,
    pub held: &'a C,
}

impl<C: Counter> Share<'_, C> {
    pub fn cached_total(&self) -> u64 {
        self.total.read() & MAX_BYTES
    }

    /// Returns what the member held before, and what the total was.
    pub fn raise(&self, bytes: u64) -> (u64, u64) {
        let raised = |total: u64| (total & MAX_BYTES).saturating_add(bytes).min(MAX_BYTES);
        let held = self.held.change(|held| held.saturating_add(bytes));
        (held, self.total.change(raised) & MAX_BYTES)
    }

    pub fn lower(&self, bytes: u64) {
        self.total
            .change(|total| (total & MAX_BYTES).saturating_sub(bytes));
        self.held.change(|held| held.saturating_sub(bytes));
    }

    /// Sets the total to `sum`, unless anyone moves it meanwhile: every move wipes the mark.
    ///
    /// No two recounts may run at once with the same `mark`, which must not be 0.
    pub fn recount(&self, mark: u16, sum: impl Fn() -> u64) {
        let mark = u64::from(mark) << BYTES_BITS;
        self.total.change(|total| total & MAX_BYTES | mark);
        let sum = sum().min(MAX_BYTES);
        self.total.change(|total| {
            if total & !MAX_BYTES == mark {
                sum
            } else {
                total
            }
        });
    }
}

/// Claims `bytes` in every share, or in none.
///
/// `fits_by_totals` is given what the member holds, and each share's total; a no from it is not
/// final. `fits_by_members` adds up the living, and is told how much is claimed for this request.
pub fn claim<C: Counter>(
    shares: &[Share<C>],
    bytes: u64,
    fits_by_totals: impl Fn(u64, &[u64]) -> bool,
    fits_by_members: impl Fn(u64) -> bool,
) -> bool {
    let by_totals = |figures: &dyn Fn(&Share<C>) -> (u64, u64)| {
        let (mut own, mut totals) = (None, [0; MAX_LINKS]);
        for (share, total) in shares.iter().zip(&mut totals) {
            let found = figures(share);
            (own, *total) = (own.or(Some(found.0)), found.1);
        }
        fits_by_totals(own.unwrap_or(0), &totals)
    };
    for _ in 0..ROUNDS {
        // Looking first keeps a doomed request from ever standing in the way of one that fits.
        if !by_totals(&|it| (it.held.read(), it.cached_total())) && !fits_by_members(0) {
            return false;
        }
        // Claiming before the look that counts means that of two rivals, at least one sees the other.
        if by_totals(&|it| it.raise(bytes)) || fits_by_members(bytes) {
            return true;
        }
        shares.iter().for_each(|it| it.lower(bytes));
    }
    false
}

/// Makes `words` what `source` gives, from the first to the last. Several processes may do so at
/// once, and one that is stopped halfway must not later write what it read long ago.
pub fn copy<const WORDS: usize>(words: &[impl Counter], source: impl Fn() -> [u64; WORDS]) {
    for _ in 0..8 {
        let found: [u64; WORDS] = std::array::from_fn(|index| words[index].read());
        let wanted = source();
        if found == wanted {
            return;
        }
        for (word, (from, to)) in words.iter().zip(found.into_iter().zip(wanted)) {
            if from != to {
                word.change(|now| if now == from { to } else { now });
            }
        }
    }
}
