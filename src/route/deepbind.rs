//! Plugins opened with `RTLD_DEEPBIND` bind to the driver, and to `dlsym`, past any preload.
//!
//! So before one loads, the driver's own symbol table is pointed at our hooks. The flag stays,
//! and without it `dlopen` is untouched.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{PF_W, PF_X, PROT_EXEC, PROT_READ, PROT_WRITE};
use vramcap_core::os;

use super::runtime::LOADS;
use super::trampolines::{Verdict, trampoline};
use crate::driver::{CUDA, Library, NVML};
use crate::guest::elf::{self, Object};
use crate::guest::loader::{self, DLOPEN, Handle};
use crate::guest::{copies, log};
use crate::hooks::{HOOKS, Hook, guarded, has_started, is_inside_hook};

/// Whether each library is loaded only because we loaded it for a plugin.
static UNASKED: [(&Library, AtomicBool); 2] = [
    (&CUDA, AtomicBool::new(false)),
    (&NVML, AtomicBool::new(false)),
];

trampoline!(dlopen(path: *const c_char, flags: c_int) -> *mut c_void => decide_dlopen);

unsafe extern "C" fn decide_dlopen(
    path: *const c_char,
    flags: c_int,
    _: usize,
    _: usize,
) -> Verdict {
    LOADS.fetch_add(1, Relaxed);
    let is_deep = flags & libc::RTLD_DEEPBIND != 0 && !copies::is_standing_by();
    let matters = is_deep
        || UNASKED
            .iter()
            .any(|(_, is_unasked)| is_unasked.load(Relaxed));
    if matters && flags & libc::RTLD_NOLOAD == 0 && !path.is_null() && !is_inside_hook() {
        // SAFETY: this is the first argument of a call to dlopen.
        let path = unsafe { CStr::from_ptr(path) };
        guarded(|| {
            give_way_to(path);
            is_deep.then(|| cover(path))
        });
    }
    Verdict::jump(DLOPEN.next())
}

/// The program may want another copy than the loader's first choice, as with cuda-compat. Two at
/// once would each get some of its calls, so the one that it never asked for goes.
fn give_way_to(path: &CStr) {
    for (library, is_unasked) in &UNASKED {
        let is_named = elf::file_name(path).starts_with(library.stem.as_bytes());
        let is_other = || path.to_bytes().contains(&b'/') && Handle::loaded(path).is_none();
        if is_named && is_unasked.swap(false, Relaxed) && !has_started() && is_other() {
            let _ = object_of(library).map(|object| redirect(library, object, Hook::real));
            HOOKS.forget(library);
            library.let_go();
            let wanted = library.load_from(path);
            let _ = wanted.map(|handle| redirect_library(library, handle));
        }
    }
}

fn cover(plugin: &CStr) {
    static SAID: AtomicBool = AtomicBool::new(false);
    for (library, is_unasked) in &UNASKED {
        is_unasked.fetch_or(library.loaded().is_none(), Relaxed);
    }
    let _ = NVML.load().map(|nvml| redirect_library(&NVML, nvml));
    let covered = match CUDA.load() {
        Some(driver) => redirect_library(&CUDA, driver),
        // With no driver to be found, only one that the plugin brings along could escape.
        None => !names_the_driver(plugin),
    };
    if !covered && !SAID.swap(true, Relaxed) {
        log::say(format_args!(
            "{plugin:?} is opened with RTLD_DEEPBIND and cannot be covered: its GPU memory may go uncounted"
        ));
    }
}

fn names_the_driver(plugin: &CStr) -> bool {
    // The names of needed libraries lie near the start.
    let mut start = Vec::new();
    let _ = std::fs::File::open(OsStr::from_bytes(plugin.to_bytes()))
        .map(|file| file.take(1 << 20).read_to_end(&mut start));
    start
        .windows(CUDA.stem.len())
        .any(|bytes| bytes == CUDA.stem.as_bytes())
}

fn object_of(library: &'static Library) -> Option<&'static Object> {
    loader::object_at(HOOKS.of(library).find_map(Hook::real)?)
}

fn redirect_library(library: &'static Library, handle: Handle) -> bool {
    HOOKS.resolve(library, handle);
    let Some(object) = object_of(library) else {
        return false;
    };
    // On WSL the name without a version is a second copy. Elsewhere it is a link to the same.
    let beside =
        Path::new(OsStr::from_bytes(object.path().to_bytes())).with_file_name(library.stem);
    let copy = CString::new(beside.as_os_str().as_bytes())
        .ok()
        .and_then(|path| Handle::load(&path));
    let copy = copy.and_then(|copy| {
        HOOKS.of(library).find_map(|hook| {
            copy.symbol(hook.name)
                .filter(|found| *found != hook.address())
        })
    });
    [Some(object), copy.and_then(loader::object_at)]
        .into_iter()
        .flatten()
        .all(|object| redirect(library, object, |hook| Some(hook.address())))
}

fn redirect(library: &'static Library, object: &Object, to: fn(&Hook) -> Option<usize>) -> bool {
    HOOKS
        .of(library)
        .filter(|hook| hook.real().is_some())
        .all(|hook| {
            let Some((symbol, target)) = object.definition(hook.name).zip(to(hook)) else {
                return true;
            };
            let offset = target.wrapping_sub(object.base) as u64;
            // SAFETY: the entry lies in the symbol table of an object that stays loaded.
            unsafe { overwrite(&raw mut (*symbol).st_value, offset) }
        })
}

/// Writes a word that is usually read-only, and restores its page's protection.
///
/// # Safety
/// `word` lies in a loaded object.
unsafe fn overwrite(word: *mut u64, value: u64) -> bool {
    // Two threads at once could take write access from each other.
    static WRITING: AtomicBool = AtomicBool::new(false);
    // SAFETY: as the caller promises.
    if unsafe { word.read_volatile() } == value {
        return true;
    }
    let Some((_, flags)) = loader::segment_at(word as usize) else {
        return false;
    };
    let right = |flag, right| if flags & flag != 0 { right } else { 0 };
    let protection = PROT_READ | right(PF_W, PROT_WRITE) | right(PF_X, PROT_EXEC);
    let size = os::page_size();
    let page = (word as usize & !(size - 1)) as *mut libc::c_void;
    // Bounded, because a forked child may inherit the flag set.
    let is_ours = (0..10_000).any(|_| {
        !WRITING.swap(true, std::sync::atomic::Ordering::Acquire) || {
            std::thread::sleep(std::time::Duration::from_micros(100));
            false
        }
    });
    // SAFETY: the page is the object's, keeps all the access that it had, and the word is aligned.
    let written = unsafe {
        libc::mprotect(page, size, protection | PROT_WRITE) == 0 && {
            word.write_volatile(value);
            libc::mprotect(page, size, protection) == 0
        }
    };
    WRITING.fetch_and(!is_ours, std::sync::atomic::Ordering::Release);
    written
}
