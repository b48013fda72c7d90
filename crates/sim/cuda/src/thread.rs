//! What the driver keeps per thread. It has no destructor, so it outlives exit handlers.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};

use vramcap_sim_api::{Error, Handle, Result};

use crate::capture::Mode;

const DEEPEST_STACK: usize = 128;

thread_local! {
    static ID: Cell<u64> = const { Cell::new(0) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static STACK: RefCell<[Handle; DEEPEST_STACK]> = const { RefCell::new([0; DEEPEST_STACK]) };
    pub static CAPTURE_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

/// A number that no other thread has had.
pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

pub fn current_context() -> Option<Handle> {
    DEPTH
        .get()
        .checked_sub(1)
        .map(|top| STACK.with_borrow(|stack| stack[top]))
}

pub fn require_room() -> Result {
    if DEPTH.get() < DEEPEST_STACK {
        Ok(())
    } else {
        Err(Error::OutOfMemory)
    }
}

pub fn push_context(context: Handle) -> Result {
    require_room()?;
    STACK.with_borrow_mut(|stack| stack[DEPTH.replace(DEPTH.get() + 1)] = context);
    Ok(())
}

pub fn pop_context() -> Option<Handle> {
    current_context().inspect(|_| DEPTH.set(DEPTH.get() - 1))
}
