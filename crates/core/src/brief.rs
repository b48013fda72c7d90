//! A mutex for the records that every allocation touches, and that are held only briefly.
//!
//! The cost targets need it. `std`'s takes a second locked instruction to unlock, and its waiters
//! pull the records from core to core at every call, where these stand back for a while.

use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Each is twice as long as the one before, and the first takes a few microseconds.
const PAUSES_BEFORE_SLEEP: u32 = 3;
const FIRST_PAUSE: u32 = 256;

#[derive(Default)]
pub struct Brief<T>(SpinMutex<T>);

pub type Guard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> Brief<T> {
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        let mut pauses = 0;
        loop {
            match self.0.try_lock() {
                Some(guard) => return guard,
                None if pauses < PAUSES_BEFORE_SLEEP => pause(pauses),
                // The holder may have lost its core, perhaps to this very thread.
                None => std::thread::sleep(Duration::from_micros(50)),
            }
            pauses = pauses.saturating_add(1);
        }
    }
}

/// Leaves a contested word to its rival for a moment.
#[cold]
pub(crate) fn pause(earlier_pauses: u32) {
    (0..FIRST_PAUSE << earlier_pauses).for_each(|_| std::hint::spin_loop());
}
