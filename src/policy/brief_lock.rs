//! A lock for sections of a few nanoseconds, on the path of every allocation.
//!
//! Letting go is a plain store, where `std`'s mutex needs a second atomic instruction to learn
//! whom to wake. So nobody is woken: a waiter spins, then yields, then naps.

use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(super) type BriefGuard<'a, T> = SpinMutexGuard<'a, T>;

#[derive(Default)]
pub(super) struct BriefLock<T>(SpinMutex<T>);

impl<T> BriefLock<T> {
    #[inline(always)]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.0
            .try_lock()
            .unwrap_or_else(|| wait_for(|| (!self.0.is_locked()).then(|| self.0.try_lock())?))
    }
}

/// Tries until `attempt` succeeds, at growing intervals.
#[cold]
pub(super) fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut round = 0u32;
    loop {
        match round {
            0..3 => (0..64 << round).for_each(|_| std::hint::spin_loop()),
            3..7 => std::thread::yield_now(),
            // Yielding would never let a holder of lower priority run.
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
        if let Some(result) = attempt() {
            return result;
        }
        round = round.saturating_add(1);
    }
}
