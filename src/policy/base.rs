//! What all of the policy's components share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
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

/// Counts the calls in flight that move memory with no reservation to show for it. While there is
/// one, the driver's figures cannot be compared with the ledger's.
#[derive(Default)]
pub struct Unsettled(AtomicU64);

impl Unsettled {
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, SeqCst);
        let result = work();
        self.0.fetch_sub(1, SeqCst);
        result
    }

    pub fn is_any(&self) -> bool {
        self.0.load(SeqCst) > 0
    }
}
