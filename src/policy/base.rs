//! What all of the policy's components share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No request this large can succeed. The driver answers it, and no sum of ours can overflow.
pub const ABSURD: u64 = 1 << 46;

/// Who made the memory.
pub enum Granted<T> {
    /// The program's own call has filled in its outputs.
    ByDriver,
    Spilled(T),
}

/// A panic elsewhere must not turn into one here.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
