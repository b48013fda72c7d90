//! State that is made on first use, never dropped, and not passed on to a forked child.
//!
//! A child cannot use its parent's CUDA, so it starts afresh. It thus never meets a lock that
//! another thread held at the fork, and frees after exit handlers still find everything in place.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};
use std::time::Duration;

/// Held while the state is made, and across `fork`: a child born in between would inherit the
/// descriptor that holds our place in the group, and keep us alive after our death.
static MAKING: AtomicBool = AtomicBool::new(false);
static STATE: AtomicPtr<()> = AtomicPtr::new(null_mut());

extern "C" fn lock() {
    while MAKING.swap(true, Acquire) {
        std::thread::sleep(Duration::from_micros(50));
    }
}

extern "C" fn unlock() {
    MAKING.store(false, Release);
}

extern "C" fn forget_and_unlock() {
    STATE.store(null_mut(), Release);
    unlock();
}

extern "C" fn watch_forks() {
    // SAFETY: the handlers touch only atomics.
    unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(forget_and_unlock)) };
}

struct Unlock;

impl Drop for Unlock {
    fn drop(&mut self) {
        unlock();
    }
}

/// The one state of this process.
///
/// # Safety
/// Only one type may implement it: they would share a pointer.
pub unsafe trait ProcessState: Sync + Sized + 'static {
    fn existing() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or a leaked box of the only implementor.
        unsafe { STATE.load(Acquire).cast::<Self>().as_ref() }
    }

    /// `make` must not call the loader or the driver.
    fn get_or_make(make: impl FnOnce() -> Self) -> &'static Self {
        static WATCHING: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
        // SAFETY: only pthread_once touches the word. Unlike std's `Once`, it survives a fork.
        unsafe { libc::pthread_once(WATCHING.as_ptr(), watch_forks) };
        lock();
        let _unlock = Unlock;
        Self::existing().unwrap_or_else(|| {
            let state = Box::leak(Box::new(make()));
            STATE.store((&raw mut *state).cast(), Release);
            state
        })
    }
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function, and glibc runs it before this library is unloaded.
    unsafe { libc::atexit(handler) };
}
