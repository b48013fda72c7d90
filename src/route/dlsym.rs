//! `dlsym` and `dlvsym`: a lookup that finds the driver gets our hook, and one that would have
//! found nothing without us still finds nothing. Every other goes on untouched.

use std::ffi::{CStr, c_char};
use std::panic::catch_unwind;

use super::runtime::Shim;
use super::trampolines::Verdict;
use crate::driver::{CUDA, NVML};
use crate::guest::loader::{self, DLSYM, DLVSYM, Handle, LoaderFunction};
use crate::hooks::{Hook, is_inside_hook};

pub(super) struct Lookup<'a> {
    pub handle: Handle,
    pub name: &'a CStr,
    version: Option<&'a CStr>,
    pub caller: usize,
}

pub(super) unsafe extern "C" fn decide_dlsym(
    handle: usize,
    name: *const c_char,
    _: usize,
    caller: usize,
) -> Verdict {
    // SAFETY: these are the arguments of a call to dlsym.
    unsafe { decide(&DLSYM, handle, name, std::ptr::null(), caller) }
}

pub(super) unsafe extern "C" fn decide_dlvsym(
    handle: usize,
    name: *const c_char,
    version: *const c_char,
    caller: usize,
) -> Verdict {
    // SAFETY: these are the arguments of a call to dlvsym.
    unsafe { decide(&DLVSYM, handle, name, version, caller) }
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
    if may_be_ours {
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
    let answer = || match Hook::named(lookup.name) {
        Some(hook) => answer_for_hook(lookup, hook),
        None => Shim::named(lookup.name)?.answer(lookup),
    };
    catch_unwind(answer).ok()?
}

fn answer_for_hook(lookup: &Lookup<'_>, hook: &Hook) -> Option<usize> {
    let caller = loader::object_at(lookup.caller);
    let from_driver = caller.is_some_and(|caller| CUDA.includes(caller) || NVML.includes(caller));
    if from_driver || (is_inside_hook() && !lookup.is_global()) {
        return None;
    }
    let found = lookup.find()?;
    if found != hook.address() {
        let object = loader::object_at(found)?;
        let is_drivers = hook.real() == Some(found)
            || (hook.library.includes(object)
                && hook.library.adopt(object).is_some()
                && hook.real().is_some());
        return is_drivers.then(|| lookup.succeed(hook.address()));
    }
    let behind_us = Handle::NEXT.symbol(lookup.name);
    let in_own_scope = || {
        lookup
            .in_callers_scope()
            .filter(|found| *found != hook.address())
    };
    match hook.real() {
        // A plugin's `RTLD_NEXT` would go past us, straight to the driver.
        Some(real) if behind_us.is_none_or(|next| next == real) => {
            Some(lookup.succeed(hook.address()))
        }
        _ if behind_us.is_some() => None,
        _ => Some(in_own_scope().map_or_else(|| lookup.fail(), |found| lookup.succeed(found))),
    }
}

impl Lookup<'_> {
    fn is_global(&self) -> bool {
        [Handle::GLOBAL, Handle::NEXT].contains(&self.handle)
    }

    /// What the loader finds. For `RTLD_NEXT`, which we cannot ask on another's behalf, it is
    /// our own export wherever we have one.
    pub fn find(&self) -> Option<usize> {
        if self.handle == Handle::NEXT {
            let ours = Hook::named(self.name)
                .map(Hook::address)
                .or_else(|| Shim::named(self.name).map(Shim::address));
            return ours.filter(|_| self.version.is_none());
        }
        self.handle.versioned_symbol(self.name, self.version)
    }

    /// What the caller itself, or a library that it depends on, defines.
    pub fn in_callers_scope(&self) -> Option<usize> {
        let caller = loader::object_at(self.caller).filter(|_| self.handle == Handle::GLOBAL)?;
        loader::symbol_in(caller.path(), self.name)
    }

    /// Leaves no error of ours pending.
    pub fn succeed(&self, address: usize) -> usize {
        Handle::GLOBAL.symbol(self.name);
        address
    }

    /// Ends with a real lookup that fails, so that `dlerror` has its answer.
    pub fn fail(&self) -> usize {
        Handle::NEXT.look_up(self.name, self.version) as usize
    }
}
