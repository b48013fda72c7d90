//! Runs of handles: those that a thread makes before it maps any are one request in pieces.
//!
//! PyTorch reserves addresses for 9/8 of the card's total, then makes the handles for a tensor one
//! by one. For a tensor larger than that range it fills all of it, and then follows a null pointer.
//! A real card runs out first. With slack or spill ours would not, so the last handle is refused.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::policy::base::lock;

thread_local! {
    /// The range that this thread reserved last, while it has mapped nothing since, and the bytes
    /// of the handles that it has made.
    static FILLING: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
    /// The bytes of the handles that this thread has made since it last mapped or released one.
    static RUN: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Segments {
    /// PyTorch asks once, so a total that has changed since still counts.
    totals_shown: Mutex<BTreeSet<u64>>,
}

impl Segments {
    pub fn total_shown(&self, total: u64) {
        lock(&self.totals_shown).insert(total);
    }

    pub fn addresses_reserved(&self, size: u64) {
        FILLING.set(Some((size, 0)));
    }

    pub fn handle_made(&self, size: u64) {
        RUN.set(RUN.get().saturating_add(size));
        FILLING.set(FILLING.get().map(|(range, made)| (range, made + size)));
    }

    pub fn run(&self) -> u64 {
        RUN.get()
    }

    /// After a run is rolled back, the next one fills the same range.
    pub fn released(&self) {
        RUN.set(0);
        FILLING.set(FILLING.get().map(|(range, _)| (range, 0)));
    }

    /// Returns the bytes of the run that this completes.
    pub fn mapped(&self) -> u64 {
        FILLING.set(None);
        RUN.take()
    }

    /// Whether a handle of `size` would fill a segment to its end.
    pub fn is_filled_by(&self, size: u64) -> bool {
        FILLING.get().is_some_and(|(range, made)| {
            let is_its_range = |total: &u64| (total + total / 8).next_multiple_of(size) == range;
            made > 0
                && range.checked_sub(made) == Some(size)
                && lock(&self.totals_shown).iter().any(is_its_range)
        })
    }
}
