//! Borrowing one of the program's threads, whatever its stack and whoever may cancel it.

use std::ffi::c_int;

/// Enough for us, the loader and NVML. With less left, the work gets a stack of its own.
const LEAST_STACK: usize = 48 << 10;
const OWN_STACK: usize = 1 << 20;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

/// Runs `work`, which must not unwind. A cancellation waits until the program's own next
/// cancellation point: it would unwind through our frames, which aborts the process.
pub fn borrow<T>(work: impl FnOnce() -> T) -> T {
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let result = stacker::maybe_grow(LEAST_STACK, OWN_STACK, work);
    pthread_setcancelstate(state, &mut 0);
    result
}
