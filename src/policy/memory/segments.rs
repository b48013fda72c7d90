//! Keeps PyTorch's expandable segments from filling up.
//!
//! PyTorch reserves addresses for 9/8 of the card's total, then makes the handles for a tensor one
//! by one. For a tensor larger than that range it fills all of it, and then follows a null pointer.
//! A real card runs out first. With slack or spill ours would not, so the last handle is refused.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Mutex;

use vramcap_core::size::Human;

use crate::policy::base::lock;

thread_local! {
    /// The range that this thread reserved last, while it has mapped nothing since, and the bytes
    /// of the handles that it has made.
    static FILLING: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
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
        FILLING.set(FILLING.get().map(|(range, made)| (range, made + size)));
    }

    pub fn mapped(&self) {
        FILLING.set(None);
    }

    /// The size of the segment that a handle of `size` would fill to its end, if there is one.
    pub fn filled_by(&self, size: u64) -> Option<u64> {
        let (range, made) = FILLING.get()?;
        if made == 0 || range.checked_sub(made) != Some(size) {
            return None;
        }
        let is_its_range = |total: &u64| (total + total / 8).next_multiple_of(size) == range;
        let total = lock(&self.totals_shown)
            .iter()
            .copied()
            .find(is_its_range)?;
        FILLING.set(None);
        tracing::debug!(
            "one tensor would fill the addresses kept for a card of {}",
            Human(total)
        );
        Some(range)
    }
}
