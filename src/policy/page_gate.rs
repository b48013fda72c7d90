//! Lets one small block count on a gap in a page, by keeping all other small calls out meanwhile.
//!
//! An allocation takes the books at its end, and a free at both ends. So most of the count of calls
//! in flight is kept there, and costs no atomic instruction.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};

use super::brief_lock::wait_for;

#[derive(Default)]
pub(super) struct PageGate {
    is_shut: AtomicBool,
    /// Allocations begun, less those that failed.
    outer_count: AtomicI64,
}

/// The part of the count that lies in the books: frees begun, less calls finished.
#[derive(Default)]
pub(super) struct InnerCount(i64);

/// A call's way through the gate. Dropping it is the way out.
pub(super) struct Passage<'a> {
    gate: &'a PageGate,
    is_alone: bool,
}

impl PageGate {
    #[inline]
    pub fn enter(&self) -> Passage<'_> {
        let attempt = || {
            self.outer_count.fetch_add(1, SeqCst);
            let passage = Passage {
                gate: self,
                is_alone: false,
            };
            (!self.is_shut.load(SeqCst)).then_some(passage)
        };
        attempt().unwrap_or_else(|| wait_for(attempt))
    }

    pub fn wait_until_open(&self) {
        wait_for(|| (!self.is_shut.load(SeqCst)).then_some(()));
    }

    /// For a caller who holds the books. None while the gate is shut.
    #[inline]
    pub fn enter_with(&self, count: &mut InnerCount) -> Option<Passage<'_>> {
        (!self.is_shut.load(SeqCst)).then(|| {
            count.0 += 1;
            Passage {
                gate: self,
                is_alone: false,
            }
        })
    }

    /// For a caller who holds the books. None unless no small call is in flight.
    pub fn enter_alone(&self, count: &InnerCount) -> Option<Passage<'_>> {
        let passage = (!self.is_shut.swap(true, SeqCst)).then(|| Passage {
            gate: self,
            is_alone: true,
        })?;
        self.is_empty(count).then_some(passage)
    }

    /// For a caller who holds the books.
    pub fn is_empty(&self, count: &InnerCount) -> bool {
        self.outer_count.load(SeqCst) + count.0 == 0
    }
}

impl Passage<'_> {
    /// Leaves, for a caller who holds the books.
    #[inline]
    pub fn leave_with(self, count: &mut InnerCount) {
        if !self.is_alone {
            count.0 -= 1;
            std::mem::forget(self);
        }
    }
}

impl Drop for Passage<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_alone {
            self.gate.is_shut.store(false, SeqCst);
        } else {
            self.gate.outer_count.fetch_sub(1, SeqCst);
        }
    }
}
