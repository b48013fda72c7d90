//! What every hook does around its handler: find the original, stop re-entry, contain a panic.

use std::cell::Cell;
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::driver::abi::{CUDA_ERROR_UNKNOWN, CUresult};
use crate::driver::{Library, Outcome};
use crate::guest::address::Address;
use crate::guest::loader::{self, Handle, keep_loaded};
use crate::guest::{copies, thread};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in a hook already: then the caller is the driver, or we are.
pub fn is_inside_hook() -> bool {
    INSIDE.get()
}

/// Runs our own code, with calls from it passing through the hooks untouched. None if it panicked.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    INSIDE.with(|inside| {
        let was_inside = inside.replace(true);
        let result = thread::borrow(|| catch_unwind(AssertUnwindSafe(work)));
        inside.set(was_inside);
        result.ok()
    })
}

pub struct Hook {
    pub name: &'static CStr,
    pub library: &'static Library,
    /// The CUDA version from which `cuGetProcAddress` gives this variant.
    pub since: i32,
    pub(super) export: *const (),
    /// The table that this hook is a row of.
    table: Table,
    /// The library's own function.
    real: Address,
    /// Where the program's call would have gone without us: `real`, or a later preload.
    next: Address,
    /// The library has been searched for this function, which it may lack.
    is_resolved: AtomicBool,
}

// SAFETY: the only pointer is to a function.
unsafe impl Sync for Hook {}

impl Hook {
    pub(super) const fn new(
        name: &'static str,
        library: &'static Library,
        since: i32,
        export: *const (),
        table: Table,
    ) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a name ends with a NUL")
        };
        Self {
            name,
            library,
            since,
            export,
            table,
            real: Address::new(),
            next: Address::new(),
            is_resolved: AtomicBool::new(false),
        }
    }

    pub fn address(&self) -> usize {
        self.export as usize
    }

    /// The library's own function, if the library is loaded and has it.
    pub fn real(&self) -> Option<usize> {
        if !self.is_resolved.load(Acquire) {
            self.table.resolve(self.library, self.library.loaded()?);
        }
        self.known_real()
    }

    /// The same without the loader: none also if nothing has been resolved yet.
    pub(super) fn known_real(&self) -> Option<usize> {
        self.real.get()
    }

    /// Takes a function that only `cuGetProcAddress` knows for the original.
    pub(super) fn adopt(&self, real: usize) {
        if self.is_resolved.load(Acquire) {
            let real = self.real.get_or_find(|| Some(real));
            self.next.get_or_find(|| real);
        }
    }

    fn find_next(&self) -> Outcome<usize> {
        // Called through a weak reference or a stub, before anyone has loaded the library.
        let Some(library) = self.library.load() else {
            return loader::behind_us(self.name).ok_or(self.library.absent);
        };
        self.table.resolve(self.library, library);
        self.next.get().ok_or(self.library.lacks_function)
    }

    /// `forward` calls a function with the program's arguments, and `handle` is the handler.
    pub(super) fn enter(
        &self,
        forward: impl Fn(usize) -> CUresult,
        handle: impl FnOnce(usize) -> Outcome,
    ) -> CUresult {
        if is_inside_hook() {
            return self.real().map_or(self.library.lacks_function, forward);
        }
        let next = || self.next.get().map_or_else(|| self.find_next(), Ok);
        if copies::is_standing_by() {
            // The acting copy charges the call, unless it is the caller: then it goes to the driver.
            let target = copies::acting(self.name).map_or_else(next, Ok);
            return target.map_or_else(|code| code, forward);
        }
        let outcome = guarded(|| handle(next()?));
        outcome
            .unwrap_or(Err(CUDA_ERROR_UNKNOWN))
            .err()
            .unwrap_or(0)
    }
}

/// All the hooks.
#[derive(Clone, Copy)]
pub struct Table(pub(super) &'static [Hook]);

impl Table {
    pub fn named(self, name: &CStr) -> Option<&'static Hook> {
        self.0.iter().find(|hook| hook.name == name)
    }

    pub fn of(self, library: &'static Library) -> impl Iterator<Item = &'static Hook> {
        let hooks = self.0.iter();
        hooks.filter(move |hook| std::ptr::eq(hook.library, library))
    }

    /// Finds all of a library's originals at once, so that no later call needs the loader's lock.
    pub fn resolve(self, library: &'static Library, handle: Handle) {
        for hook in self
            .of(library)
            .filter(|hook| !hook.is_resolved.load(Acquire))
        {
            // Another thread may have pointed the library's symbols at us meanwhile.
            let is_other = |found: &usize| *found != hook.address();
            let real = hook
                .real
                .get_or_find(|| handle.symbol(hook.name).filter(is_other));
            let next = loader::behind_us(hook.name).filter(is_other);
            let preload = next.filter(|next| Some(*next) != real);
            hook.next
                .get_or_find(|| preload.inspect(keep_loaded).or(real));
            hook.is_resolved.store(true, Release);
        }
    }

    pub fn forget(self, library: &'static Library) {
        for hook in self.of(library) {
            hook.is_resolved.store(false, Release);
            hook.real.forget();
            hook.next.forget();
        }
    }
}
