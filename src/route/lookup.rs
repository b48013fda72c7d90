//! A program's call to `dlsym` or `dlvsym`, and what it would find without us.

use std::ffi::CStr;

use crate::guest::elf;
use crate::guest::loader::{self, Handle};

pub(super) struct Lookup<'a> {
    pub handle: Handle,
    pub name: &'a CStr,
    pub version: Option<&'a CStr>,
    pub caller: usize,
}

/// What a lookup would give if we exported nothing.
pub(super) enum Found {
    /// In the global scope, behind our export.
    Global(usize),
    /// In the library that was named, or in the caller's own scope.
    Local(usize),
    /// The loader would now find our export.
    Nothing,
    /// The loader's answer does not involve us.
    Unaffected,
}

impl Lookup<'_> {
    pub fn is_global(&self) -> bool {
        [Handle::GLOBAL, Handle::NEXT].contains(&self.handle)
    }

    /// Whether the handle is that of `dlopen(NULL)`. glibc's handles are its `link_map`s.
    fn is_in_program(&self) -> bool {
        elf::initial_objects()
            .next()
            .is_some_and(|program| std::ptr::from_ref(program) as usize == self.handle.0)
    }

    pub fn without_us(&self, export: usize) -> Found {
        // `RTLD_NEXT` cannot be asked on another's behalf. Our exports have no version.
        if self.handle == Handle::NEXT {
            if self.version.is_some() {
                return Found::Unaffected;
            }
        } else {
            match self.handle.versioned_symbol(self.name, self.version) {
                None => return Found::Unaffected,
                Some(found) if found == export && (self.is_global() || self.is_in_program()) => {}
                Some(found) => return Found::Local(found),
            }
        }
        loader::behind_us(self.name)
            .map(Found::Global)
            .or_else(|| self.in_callers_scope().map(Found::Local))
            .unwrap_or(Found::Nothing)
    }

    fn in_callers_scope(&self) -> Option<usize> {
        let caller = loader::object_at(self.caller).filter(|_| self.is_global())?;
        loader::symbol_in(caller.path(), self.name)
            .or_else(|| loader::in_siblings_of(caller, self.name))
            .filter(|found| !loader::is_in_other_copy(*found))
    }

    /// Leaves no error of ours pending.
    pub fn succeed(&self, address: usize) -> usize {
        Handle::GLOBAL.symbol(self.name);
        address
    }

    /// Ends with a real lookup that fails, in the C library, so that `dlerror` has its answer.
    pub fn fail(&self) -> usize {
        let glibc = elf::initial_objects().find(|object| object.is_glibc());
        let glibc = glibc.and_then(|object| Handle::loaded(object.path()));
        glibc.map_or(0, |it| it.look_up(self.name, self.version) as usize)
    }
}
