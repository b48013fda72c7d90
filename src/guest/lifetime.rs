//! State that is made on first use, never dropped, and not passed on to a forked child.
//!
//! A child cannot use its parent's CUDA, so it starts afresh. It thus never meets a lock that
//! another thread held at the fork, and frees after exit handlers still find everything in place.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};
use std::time::Duration;

/// A page of its own, which the kernel wipes in a child: a fork that had begun before our handlers
/// were registered skips them.
#[repr(align(4096))]
struct Page {
    /// Held while the state is made, and across `fork`: a child born in between would inherit the
    /// descriptor that holds our place in the group, and keep us alive after our death.
    making: AtomicBool,
    state: AtomicPtr<()>,
}

static PAGE: Page = Page {
    making: AtomicBool::new(false),
    state: AtomicPtr::new(null_mut()),
};

extern "C" fn lock() {
    while PAGE.making.swap(true, Acquire) {
        std::thread::sleep(Duration::from_micros(50));
    }
}

extern "C" fn unlock() {
    PAGE.making.store(false, Release);
}

extern "C" fn forget_and_unlock() {
    PAGE.state.store(null_mut(), Release);
    unlock();
}

extern "C" fn watch_forks() {
    let page = (&raw const PAGE).cast_mut().cast();
    // SAFETY: the range is exactly `PAGE`, for which all zeroes is the starting value.
    unsafe { libc::madvise(page, size_of::<Page>(), libc::MADV_WIPEONFORK) };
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
        unsafe { PAGE.state.load(Acquire).cast::<Self>().as_ref() }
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
            PAGE.state.store((&raw mut *state).cast(), Release);
            state
        })
    }
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function, and glibc runs it before this library is unloaded.
    unsafe { libc::atexit(handler) };
}
