//! The real dynamic loader, past our own exports of it.
//!
//! These calls take the loader's lock, and a hook may be entered under that lock. So none of
//! them is ever made under a lock of ours.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ptr::null_mut;

use super::address::Address;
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

    /// Where the program's call would have gone without us.
    pub fn next(&self) -> usize {
        self.next
            .get_or_find(|| {
                let mut behind_us = false;
                elf::initial_objects().find_map(|object| {
                    behind_us |= object.is_ours();
                    let counts = !object.is_ours() && (behind_us || is_glibc(object));
                    counts.then(|| object.address_of(self.name))?
                })
            })
            .unwrap_or(0)
    }

    fn glibc(&self) -> usize {
        self.glibc
            .get_or_find(|| {
                elf::initial_objects()
                    .filter(|object| is_glibc(object))
                    .find_map(|object| object.address_of(self.name))
            })
            .unwrap_or(0)
    }
}

pub fn is_glibc(object: &Object) -> bool {
    let name = elf::file_name(object.path());
    [&b"libc.so"[..], b"libc-2.", b"libdl.so", b"libdl-2."]
        .iter()
        .any(|start| name.starts_with(start))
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

/// The paths of all loaded libraries.
pub fn loaded_paths() -> Vec<CString> {
    unsafe extern "C" fn collect(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `paths` is the vector below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the callback matches, and `paths` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths
}

/// What the loaded library at `path`, or one that it depends on, defines as `name`.
pub fn symbol_in(path: &CStr, name: &CStr) -> Option<usize> {
    let library = Handle::loaded(Some(path).filter(|path| !path.is_empty())?)?;
    let found = library.symbol(name);
    library.close();
    found
}
