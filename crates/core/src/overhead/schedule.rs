//! When to ask NVML what the process holds. It can take a millisecond, so it is rationed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::coarse_now_us;
use crate::size::MIB;

/// Any allocation brings on a check after this long.
const PERIOD_US: u64 = 1_000_000;
/// Early checks come at this rate in the long run, and up to a burst at once.
const EARLY_INTERVAL_US: u64 = 250_000;
const EARLY_BURST: u64 = 64;
/// A request from this size on is worth an early check.
const LARGE: u64 = 32 * MIB;

#[derive(Default)]
pub struct Schedule {
    next_us: AtomicU64,
    /// When the early checks so far will have been paid off.
    in_debt_until_us: AtomicU64,
}

impl Schedule {
    /// Whether to check before growing by `bytes`.
    pub fn is_due(&self, bytes: u64) -> bool {
        let now = coarse_now_us();
        if now >= self.next_us.load(Relaxed) {
            self.next_us.store(now + PERIOD_US, Relaxed);
            return true;
        }
        bytes >= LARGE && self.take_early_check(now)
    }

    /// Whether a check may be made now, for a caller that would like fresh figures.
    pub fn may_check_early(&self) -> bool {
        self.take_early_check(coarse_now_us())
    }

    fn take_early_check(&self, now: u64) -> bool {
        let debt = self.in_debt_until_us.load(Relaxed).max(now);
        let allowed = debt < now + EARLY_BURST * EARLY_INTERVAL_US;
        if allowed {
            self.in_debt_until_us
                .store(debt + EARLY_INTERVAL_US, Relaxed);
        }
        allowed
    }
}
