//! The C API. Each function that returns a status gives 0, or an error that
//! `vramcap_last_error` describes.

#![allow(non_camel_case_types)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use vramcap_core::history::Peaks;

use crate::driver::CUDA;
use crate::guest::{copies, elf};
use crate::hooks::{guarded, process};
use crate::policy::Process;

/// The call succeeded.
pub const VRAMCAP_OK: c_int = 0;
/// An argument was null or not understood.
pub const VRAMCAP_INVALID_ARGUMENT: c_int = 1;
/// CUDA has not been initialised, or has no such device.
pub const VRAMCAP_NO_DEVICE: c_int = 2;
/// vramcap could not start, as with a bad setting.
pub const VRAMCAP_NOT_STARTED: c_int = 3;
/// vramcap is not preloaded into this process.
pub const VRAMCAP_NOT_ACTIVE: c_int = 4;

/// One device's figures, in bytes. Later versions only add fields at the end.
#[repr(C)]
pub struct vramcap_stats {
    /// How many bytes of this struct were filled in.
    pub size: u64,
    /// The card's own size.
    pub real_total: u64,
    /// The most that this process may use; the whole card when there is no cap.
    pub limit: u64,
    /// The total that this process is shown.
    pub total: u64,
    /// The free memory that this process is shown.
    pub free: u64,
    /// What the group holds on the card. Spilled and imported memory is not counted.
    pub used: u64,
    /// This process's part of `used`.
    pub process_used: u64,
    /// The highest `used` since the start or `vramcap_reset_peak`.
    pub peak: u64,
    /// Host memory that stands in for this card's.
    pub spilled: u64,
    /// The highest `spilled`.
    pub spilled_peak: u64,
    /// How many requests were refused, by vramcap or by the driver.
    pub refusals: u64,
    /// The largest of them.
    pub largest_refused: u64,
}

const ERROR_BYTES: usize = 512;

thread_local! {
    // A plain array has no destructor, so it is there during exit too.
    static LAST_ERROR: Cell<[u8; ERROR_BYTES]> = const { Cell::new([0; ERROR_BYTES]) };
}

/// Returns the acting copy's answer, in a process where this copy of the library stands by.
macro_rules! leave_to_acting_copy {
    ($name:literal ($($argument:ident: $type:ty),*) -> $result:ty) => {
        if let Some(address) = copies::acting($name) {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: every version gives the name this signature, and the arguments are the caller's.
            return unsafe { std::mem::transmute::<usize, Function>(address)($($argument),*) };
        }
    };
}

type Failure = (c_int, String);

fn invalid(cause: String) -> Failure {
    (VRAMCAP_INVALID_ARGUMENT, cause)
}

fn status(work: impl FnOnce(&'static Process) -> Result<(), Failure>) -> c_int {
    let result = guarded(|| {
        if vramcap_active() == 0 {
            return Err((VRAMCAP_NOT_ACTIVE, "vramcap is not preloaded".into()));
        }
        work(process().map_err(|cause| (VRAMCAP_NOT_STARTED, cause.to_owned()))?)
    });
    let Err((code, cause)) =
        result.unwrap_or_else(|| Err((VRAMCAP_NOT_STARTED, "internal error".into())))
    else {
        return VRAMCAP_OK;
    };
    let mut bytes = cause.bytes().take(ERROR_BYTES - 1);
    LAST_ERROR.set(std::array::from_fn(|_| bytes.next().unwrap_or(0)));
    code
}

/// # Safety
/// `text` is a C string, or null.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

/// 1 if vramcap is preloaded into this process, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn vramcap_active() -> c_int {
    leave_to_acting_copy!(c"vramcap_active"() -> c_int);
    elf::preloaded().any(elf::Object::is_ours).into()
}

/// The library's version, such as "0.2.0".
#[unsafe(no_mangle)]
pub extern "C" fn vramcap_version() -> *const c_char {
    leave_to_acting_copy!(c"vramcap_version"() -> *const c_char);
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Why this thread's latest failing call failed. Valid until its next call.
#[unsafe(no_mangle)]
pub extern "C" fn vramcap_last_error() -> *const c_char {
    leave_to_acting_copy!(c"vramcap_last_error"() -> *const c_char);
    LAST_ERROR.with(|error| error.as_ptr().cast_const().cast())
}

/// Fills in the first `size` bytes of `out` for the device with this CUDA ordinal.
///
/// # Safety
/// `out` is valid for writing `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramcap_get_stats(
    cuda_ordinal: c_int,
    out: *mut vramcap_stats,
    size: usize,
) -> c_int {
    leave_to_acting_copy!(c"vramcap_get_stats"(cuda_ordinal: c_int, out: *mut vramcap_stats, size: usize) -> c_int);
    status(|process| {
        if out.is_null() || size < size_of::<u64>() {
            return Err(invalid("out is null, or size is not its size".into()));
        }
        let Some(stats) = CUDA.loaded().and_then(|_| process.view.stats(cuda_ordinal)) else {
            let cause = format!("CUDA is not initialised, or has no device {cuda_ordinal}");
            return Err((VRAMCAP_NO_DEVICE, cause));
        };
        let size = size.min(size_of::<vramcap_stats>());
        let filled = vramcap_stats {
            size: size as u64,
            real_total: stats.group.real_total,
            limit: stats.own_ceiling,
            total: stats.shown.total,
            free: stats.shown.free,
            used: stats.group.used,
            process_used: stats.own_use,
            peak: stats.recent_peak,
            spilled: stats.group.spilled,
            spilled_peak: stats.group.spilled_peak,
            refusals: stats.group.refusals,
            largest_refused: stats.group.largest_refused,
        };
        // SAFETY: both sides hold at least `size` bytes.
        unsafe {
            out.cast::<u8>()
                .copy_from_nonoverlapping((&raw const filled).cast(), size)
        };
        Ok(())
    })
}

/// Binds this process to a limit, spelled as the `limit` setting is, on top of those in force.
/// It frees nothing. `token`, unless null, gets a value for `vramcap_restore_limit`.
///
/// # Safety
/// `size_text` is a C string, and `token` is null or valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramcap_lower_limit(size_text: *const c_char, token: *mut u64) -> c_int {
    leave_to_acting_copy!(c"vramcap_lower_limit"(size_text: *const c_char, token: *mut u64) -> c_int);
    status(|process| {
        // SAFETY: as the caller promises.
        let (limit, token) = unsafe { (text(size_text), token.as_mut()) };
        let limit = limit.unwrap_or_default();
        let given = process.budgets.lower(&limit);
        let given = given.map_err(|cause| invalid(format!("invalid limit {limit:?}: {cause}")))?;
        token.into_iter().for_each(|token| *token = given);
        Ok(())
    })
}

/// Lifts the limit that `token` stands for. Limits may be restored in any order.
#[unsafe(no_mangle)]
pub extern "C" fn vramcap_restore_limit(token: u64) -> c_int {
    leave_to_acting_copy!(c"vramcap_restore_limit"(token: u64) -> c_int);
    status(|process| {
        let restored = process.budgets.restore(token).then_some(());
        restored.ok_or_else(|| invalid(format!("no limit has the token {token}")))
    })
}

/// Starts `vramcap_stats.peak` afresh for the whole group. The report keeps the whole run's peak.
#[unsafe(no_mangle)]
pub extern "C" fn vramcap_reset_peak() -> c_int {
    leave_to_acting_copy!(c"vramcap_reset_peak"() -> c_int);
    status(|process| {
        for card in process.member.ledger().cards().all() {
            Peaks(card).reset_recent();
        }
        Ok(())
    })
}

/// Begins a phase that shows in the report, or with null ends it.
///
/// # Safety
/// `name` is a C string, or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramcap_phase(name: *const c_char) -> c_int {
    leave_to_acting_copy!(c"vramcap_phase"(name: *const c_char) -> c_int);
    status(|process| {
        // SAFETY: as the caller promises.
        process
            .attribution
            .mark_phase(unsafe { text(name) }.as_deref());
        Ok(())
    })
}
