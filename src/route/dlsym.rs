//! `dlsym` and `dlvsym`: a lookup that finds the driver gets our hook, and one that would have
//! found nothing without us still finds nothing. Every other goes on untouched.

use std::ffi::{CStr, c_char, c_void};
use std::panic::catch_unwind;

use super::lookup::{Found, Lookup};
use super::runtime::Shim;
use super::trampolines::{Verdict, trampoline};
use crate::driver::{CUDA, NVML};
use crate::guest::loader::{self, DLSYM, DLVSYM, Handle, LoaderFunction};
use crate::guest::{copies, thread};
use crate::hooks::{HOOKS, Hook, is_inside_hook};

trampoline!(dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void => decide_dlsym);
trampoline!(dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void => decide_dlvsym);

unsafe extern "C" fn decide_dlsym(
    handle: usize,
    name: *const c_char,
    _: usize,
    caller: usize,
) -> Verdict {
    // SAFETY: these are the arguments of a call to dlsym.
    unsafe { decide(&DLSYM, handle, name, std::ptr::null(), caller) }
}

unsafe extern "C" fn decide_dlvsym(
    handle: usize,
    name: *const c_char,
    version: *const c_char,
    caller: usize,
) -> Verdict {
    // SAFETY: the name is a C string, or null.
    let asked = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let asked = asked.filter(|_| !copies::is_standing_by());
    match asked.and_then(|name| LoaderFunction::ours_for(name, caller)) {
        Some(ours) => Verdict::answer(ours),
        // SAFETY: these are the arguments of a call to dlvsym.
        None => unsafe { decide(&DLVSYM, handle, name, version, caller) },
    }
}

/// # Safety
/// `name` and `version` are C strings, or null.
#[inline(always)]
unsafe fn decide(
    function: &LoaderFunction,
    handle: usize,
    name: *const c_char,
    version: *const c_char,
    caller: usize,
) -> Verdict {
    // SAFETY: the second byte is read only where the first is no NUL.
    let may_be_ours = !name.is_null()
        && unsafe {
            (*name == b'c' as c_char && *name.add(1) == b'u' as c_char)
                || (*name == b'n' as c_char && *name.add(1) == b'v' as c_char)
        };
    if may_be_ours && !copies::is_standing_by() {
        // SAFETY: as the caller promises.
        let (name, version) = unsafe {
            (
                CStr::from_ptr(name),
                (!version.is_null()).then(|| CStr::from_ptr(version)),
            )
        };
        if let Some(answer) = answer(&Lookup {
            handle: Handle(handle),
            name,
            version,
            caller,
        }) {
            return Verdict::answer(answer);
        }
    }
    Verdict::jump(function.next())
}

/// None leaves the lookup to the loader.
#[inline(never)]
fn answer(lookup: &Lookup<'_>) -> Option<usize> {
    if !matches!(
        lookup.name.to_bytes(),
        [b'c', b'u', b'A'..=b'Z', ..] | [b'c', b'u', b'd', b'a', ..] | [b'n', b'v', b'm', b'l', ..]
    ) {
        return None;
    }
    let answer = || match HOOKS.named(lookup.name) {
        Some(hook) => answer_for_hook(lookup, hook),
        None => Shim::named(lookup.name)?.answer(lookup),
    };
    thread::borrow(|| catch_unwind(answer)).ok()?
}

fn answer_for_hook(lookup: &Lookup<'_>, hook: &Hook) -> Option<usize> {
    let caller = loader::object_at(lookup.caller);
    let from_driver = caller.is_some_and(|caller| CUDA.includes(caller) || NVML.includes(caller));
    if from_driver || (is_inside_hook() && !lookup.is_global()) {
        return None;
    }
    let is_drivers = |found: usize| {
        // A plugin opened with `RTLD_DEEPBIND` has had the driver's symbols pointed at us.
        found == hook.address()
            || loader::object_at(found).is_some_and(|object| {
                hook.library.includes(object)
                    && hook.library.adopt(object).is_some()
                    && hook.real().is_some()
            })
            || hook.real() == Some(found)
    };
    match lookup.without_us(hook.address()) {
        Found::Nothing => Some(lookup.fail()),
        Found::Global(found) | Found::Local(found) if is_drivers(found) => {
            Some(lookup.succeed(hook.address()))
        }
        Found::Local(found) if lookup.handle == Handle::GLOBAL => Some(lookup.succeed(found)),
        _ => None,
    }
}
