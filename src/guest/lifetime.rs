//! State that is made on first use, never dropped, and not passed on to a forked child.
//!
//! A child cannot use its parent's CUDA, so it starts afresh. It thus never meets a lock that
//! another thread held at the fork, and frees after exit handlers still find everything in place.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU8};
use std::time::Duration;

use vramcap_core::os::LARGEST_PAGE;

/// A page of its own, which the kernel wipes in a child: a fork that had begun before our handlers
/// were registered skips them.
struct Page {
    /// Held while the state is made, and across `fork`: a child born in between would inherit the
    /// descriptor that holds our place in the group, and keep us alive after our death.
    making: AtomicBool,
    state: AtomicPtr<()>,
}

/// A whole page of any size lies somewhere in here. An aligned static would not do: loaders before
/// glibc 2.35 align a library only to the machine's own page.
static ROOM: [AtomicU8; 2 * LARGEST_PAGE] = [const { AtomicU8::new(0) }; 2 * LARGEST_PAGE];

fn page() -> &'static Page {
    let start = ROOM
        .as_ptr()
        .map_addr(|it| it.next_multiple_of(LARGEST_PAGE));
    // SAFETY: it is aligned and inside `ROOM`, which nothing else uses, and zeroes are a `Page`.
    unsafe { &*start.cast() }
}

extern "C" fn lock() {
    while page().making.swap(true, Acquire) {
        std::thread::sleep(Duration::from_micros(50));
    }
}

extern "C" fn unlock() {
    page().making.store(false, Release);
}

extern "C" fn forget_and_unlock() {
    page().state.store(null_mut(), Release);
    unlock();
}

extern "C" fn watch_forks() {
    let start = std::ptr::from_ref(page()).cast_mut().cast();
    // SAFETY: the range is inside `ROOM`, for which all zeroes is the starting value.
    unsafe { libc::madvise(start, LARGEST_PAGE, libc::MADV_WIPEONFORK) };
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
        unsafe { page().state.load(Acquire).cast::<Self>().as_ref() }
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
            page().state.store((&raw mut *state).cast(), Release);
            state
        })
    }
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function, and glibc runs it before this library is unloaded.
    unsafe { libc::atexit(handler) };
}
