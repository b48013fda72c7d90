//! Decides what each request gets: admit, trim, spill or refuse. Safe Rust, with no symbols in it.
//!
//! The program's own call arrives as a closure. An allocation is reserve, call, commit; a free is
//! withdraw, call, and commit again only if the driver would not. Nobody waits for a
//! lock that is held across a call which waits for the device.
//!
//! Locks are taken in this order: a card's overhead; a pool or the graphs' reserve; the books.

#![forbid(unsafe_code)]

mod admission;
mod arrays;
mod blocks;
mod books;
mod brief_lock;
mod card;
mod contexts;
mod control;
mod figures;
mod gauge;
mod graphs;
mod handles;
mod overhead;
mod pacing;
mod page_gate;
mod pools;
mod process;
mod refusal;
mod spill;
mod vmm;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use blocks::{Granted, Request};
pub use contexts::Origin;
pub use figures::Shown;
pub use process::Process;
pub use spill::SpilledRange;

/// No request this large can succeed. The driver answers it, and no sum of ours can overflow.
const ABSURD: u64 = 1 << 46;

/// A panic elsewhere must not turn into one here.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
