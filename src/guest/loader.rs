//! The real dynamic loader, past our own exports of it.
//!
//! These calls take the loader's lock, and a hook may be entered under that lock. So none of
//! them is ever made under a lock of ours.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ops::Range;
use std::ptr::null_mut;

use super::address::Address;
use super::copies::is_other_copy;
use super::elf::{self, Object};

const RTLD_DL_LINKMAP: c_int = 2;

/// A loader function that we export too. Found on first use, with no lock and no allocation,
/// because other libraries' constructors and `malloc` replacements call these before anything else.
pub struct LoaderFunction {
    name: &'static CStr,
    next: Address,
    glibc: Address,
}

pub static DLSYM: LoaderFunction = LoaderFunction::new(c"dlsym");
pub static DLVSYM: LoaderFunction = LoaderFunction::new(c"dlvsym");
pub static DLOPEN: LoaderFunction = LoaderFunction::new(c"dlopen");

impl LoaderFunction {
    const fn new(name: &'static CStr) -> Self {
        Self {
            name,
            next: Address::new(),
            glibc: Address::new(),
        }
    }

    /// Where the program's call would have gone without vramcap.
    pub fn next(&self) -> usize {
        self.next
            .get_or_find(|| {
                let mut behind_us = false;
                elf::initial_objects().find_map(|object| {
                    behind_us |= object.is_ours();
                    let counts = !object.is_ours() && (behind_us || object.is_glibc());
                    (counts && !is_other_copy(object)).then(|| object.address_of(self.name))?
                })
            })
            .unwrap_or(0)
    }

    /// Our own export of it, for a caller ahead of us that asks for `name`.
    ///
    /// A preload that defines `dlsym` cannot use that to find the next one. It asks `dlvsym`, which
    /// would skip ours for having no version, and then the program's lookups would skip us too.
    pub fn ours_for(name: &CStr, caller: usize) -> Option<usize> {
        let function = [&DLSYM, &DLVSYM, &DLOPEN]
            .into_iter()
            .find(|it| it.name == name)?;
        let (caller, mut objects) = (object_at(caller)?, elf::initial_objects());
        objects
            .find(|it| it.is_ours() || std::ptr::eq(*it, caller))
            .filter(|it| !it.is_ours())?;
        objects.find(|it| it.is_ours())?.address_of(function.name)
    }

    fn glibc(&self) -> usize {
        self.glibc
            .get_or_find(|| {
                elf::initial_objects()
                    .filter(|object| object.is_glibc())
                    .find_map(|object| object.address_of(self.name))
            })
            .unwrap_or(0)
    }
}

/// A failure of our own must not turn up in the program's next `dlerror`.
fn found(result: *mut c_void) -> Option<usize> {
    if result.is_null() {
        // SAFETY: dlerror has no preconditions.
        unsafe { libc::dlerror() };
    }
    (!result.is_null()).then_some(result as usize)
}

/// Somewhere to look symbols up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(pub usize);

impl Handle {
    pub const GLOBAL: Self = Self(0);
    /// The global scope after this library.
    pub const NEXT: Self = Self(usize::MAX);

    pub fn load(name: &CStr) -> Option<Self> {
        Self::open(name, libc::RTLD_LAZY)
    }

    /// An object that is loaded already. It stays so until [`Self::close`].
    pub fn loaded(name: &CStr) -> Option<Self> {
        Self::open(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
        // SAFETY: this is glibc's dlopen, and `name` is a C string.
        found(unsafe { transmute::<usize, Option<Dlopen>>(DLOPEN.glibc())?(name.as_ptr(), flags) })
            .map(Self)
    }

    pub fn close(self) {
        // SAFETY: the handle came from dlopen, and gives up only its own reference.
        unsafe { libc::dlclose(self.0 as *mut c_void) };
    }

    pub fn symbol(self, name: &CStr) -> Option<usize> {
        found(self.look_up(name, None))
    }

    pub fn versioned_symbol(self, name: &CStr, version: Option<&CStr>) -> Option<usize> {
        found(self.look_up(name, version))
    }

    /// A lookup whose failure is left for `dlerror` to tell.
    pub fn look_up(self, name: &CStr, version: Option<&CStr>) -> *mut c_void {
        type Lookup = unsafe extern "C" fn(usize, *const c_char, *const c_char) -> *mut c_void;
        let function = if version.is_some() { &DLVSYM } else { &DLSYM };
        // SAFETY: this is glibc's dlvsym, or its dlsym, which ignores a third argument.
        let result = unsafe {
            transmute::<usize, Option<Lookup>>(function.glibc()).map_or(null_mut(), |look_up| {
                look_up(self.0, name.as_ptr(), version.unwrap_or_default().as_ptr())
            })
        };
        // Not a tail call: `RTLD_NEXT` is taken from the return address.
        std::hint::black_box(result)
    }
}

/// What the global scope has for `name` behind this library, other copies of it aside.
pub fn behind_us(name: &CStr) -> Option<usize> {
    let next = Handle::NEXT.symbol(name)?;
    if !is_in_other_copy(next) {
        return Some(next);
    }
    // The loader cannot be asked what follows that copy. It is a later preload, or else NVIDIA's own
    // library, which is in the global scope if a function of it that no copy exports is found there.
    let behind = elf::preloaded().skip_while(|object| !object.is_ours());
    let nvidias = [c"cuDeviceGetCount", c"nvmlInit_v2", c"cudaGetDeviceCount"]
        .into_iter()
        .filter_map(|unhooked| object_at(Handle::NEXT.symbol(unhooked)?));
    let mut candidates = behind.skip(1).chain(nvidias);
    candidates.find_map(|object| object.address_of(name).filter(|_| !is_other_copy(object)))
}

pub fn is_in_other_copy(address: usize) -> bool {
    object_at(address).is_some_and(is_other_copy)
}

/// The object that `address` lies in. The caller knows that it stays loaded meanwhile.
pub fn object_at<'a>(address: usize) -> Option<&'a Object> {
    let mut object = null_mut();
    // SAFETY: both outputs are valid for writing, and this flag yields a `link_map`.
    unsafe {
        let known = libc::dladdr1(
            address as *const c_void,
            &mut zeroed(),
            &mut object,
            RTLD_DL_LINKMAP,
        ) != 0;
        object.cast::<Object>().as_ref().filter(|_| known)
    }
}

/// Keeps the object that `address` lies in from being unloaded, since we hold on to the address.
pub fn keep_loaded(address: &usize) {
    let _ = object_at(*address).map(|object| Handle::loaded(object.path()));
}

/// Shows `visit` each loaded object.
fn each_object(mut visit: &mut dyn FnMut(&libc::dl_phdr_info)) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info);
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `visit` is the closure below.
        unsafe { (*visit.cast::<Visit>())(&*info) };
        0
    }
    // SAFETY: the callback matches, and `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

pub fn loaded_paths() -> Vec<CString> {
    let mut paths = Vec::new();
    // SAFETY: the record's name is a C string.
    each_object(&mut |info| paths.push(unsafe { CStr::from_ptr(info.dlpi_name) }.into()));
    paths
}

/// The loaded segment that holds `address`, and its ELF flags.
pub fn segment_at(address: usize) -> Option<(Range<usize>, u32)> {
    let mut found = None;
    each_object(&mut |info| {
        // SAFETY: the record gives the object's program headers and their number.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        for header in headers.iter().filter(|it| it.p_type == libc::PT_LOAD) {
            let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            let segment = start..start + header.p_memsz as usize;
            if segment.contains(&address) {
                found = Some((segment, header.p_flags));
            }
        }
    });
    found
}

/// What the loaded library at `path`, or one that it depends on, defines as `name`.
pub fn symbol_in(path: &CStr, name: &CStr) -> Option<usize> {
    let library = Handle::loaded(Some(path).filter(|path| !path.is_empty())?)?;
    let found = library.symbol(name);
    library.close();
    found
}

/// What the plugin that brought `caller` in defines as `name`, or one of its other libraries does.
///
/// The loader does not say which plugin that was. It was loaded before `caller`, so this takes the
/// nearest that depends on a library with the name.
pub fn in_siblings_of(caller: &Object, name: &CStr) -> Option<usize> {
    let paths = loaded_paths();
    let position = paths.iter().position(|path| **path == *caller.path())?;
    paths[..position].iter().rev().find_map(|path| {
        let found = symbol_in(path, name)?;
        (object_at(found)?.path() != path.as_c_str()).then_some(found)
    })
}
