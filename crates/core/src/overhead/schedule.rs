//! When to look at the card, far from the ceiling. A look costs a call into the driver, so requests
//! that change little go without.

use super::ration::Ration;
use crate::os::now_us;
use crate::units::MIB;

/// Any request brings on a check after this long.
const PERIOD_US: u64 = 1_000_000;
/// Early checks come at this rate in the long run, and up to a burst at once.
const EARLY_INTERVAL_US: u64 = 250_000;
const EARLY_BURST: u64 = 64;
/// A request from this size on is worth an early check, and so is a climb of this much always.
const LARGE: u64 = 32 * MIB;

#[derive(Default)]
pub struct Schedule {
    next_us: u64,
    /// What the process was to hold at the last check before a request.
    checked_at: u64,
    /// Whether the process has grown since it last gave anything back.
    has_grown: bool,
    early: Ration<EARLY_BURST, EARLY_INTERVAL_US>,
    before_frees: Ration<EARLY_BURST, EARLY_INTERVAL_US>,
}

impl Schedule {
    /// Whether to check before growing by `bytes`, to hold `then`.
    pub fn is_due_before_growth(&mut self, bytes: u64, then: u64) -> bool {
        let (now, is_a_climb) = (now_us(), then >= self.checked_at + LARGE);
        let is_due = now >= self.next_us || is_a_climb || (bytes >= LARGE && self.early.take(now));
        if is_due {
            (self.next_us, self.checked_at) = (now + PERIOD_US, then);
        }
        self.has_grown = true;
        is_due
    }

    /// Whether to check before giving memory back. Code that loaded meanwhile was part of the peak.
    pub fn is_due_before_free(&mut self) -> bool {
        std::mem::take(&mut self.has_grown) && self.before_frees.take(now_us())
    }

    /// Whether a check may be made now, for a caller that would like fresh figures.
    pub fn may_check_early(&mut self) -> bool {
        self.early.take(now_us())
    }
}
