//! Initialisation that never waits: a child forked in the middle of a `OnceLock` would hang on it.

use std::sync::atomic::{AtomicPtr, Ordering};

/// A value that racing threads may each compute; the first to finish wins, for good.
pub struct RacyOnce<T>(AtomicPtr<T>);

impl<T: Send + Sync> RacyOnce<T> {
    /// An empty cell.
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// The value, if there is one yet.
    pub fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null or a leaked box that is never replaced.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    /// The value, made by `make` if there is none yet.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        if let Some(value) = self.get() {
            return value;
        }
        let ours = Box::into_raw(Box::new(make()));
        let null = std::ptr::null_mut();
        if self
            .0
            .compare_exchange(null, ours, Ordering::AcqRel, Ordering::Acquire)
            .is_err()
        {
            // SAFETY: the box lost the race, so nobody else has seen it.
            drop(unsafe { Box::from_raw(ours) });
        }
        self.get().expect("this thread or another has just set it")
    }
}
