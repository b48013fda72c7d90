//! A preload that makes `/proc/meminfo` agree with a simulated card that shares the machine's memory.
//!
//! Whoever opens that path through the C library gets a copy with the figures of that moment.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt::Write;
use std::fs::File;
use std::mem::transmute;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use vramcap_sim_card::{Cards, MachineMemory, RacyOnce, complain};

fn text(memory: &MachineMemory) -> String {
    let cached = memory.available - memory.free;
    let rows = [
        ("MemTotal:", memory.total),
        ("MemFree:", memory.free),
        ("MemAvailable:", memory.available),
        ("Buffers:", 0),
        ("Cached:", cached),
        ("SwapCached:", 0),
        ("Active:", memory.total - memory.available),
        ("Inactive:", cached),
        ("SwapTotal:", 0),
        ("SwapFree:", 0),
        ("Shmem:", 0),
        ("Slab:", 0),
        ("SReclaimable:", 0),
    ];
    let mut text = String::new();
    for (name, bytes) in rows {
        let _ = writeln!(text, "{name:<15}{:>9} kB", bytes >> 10);
    }
    text
}

/// A descriptor of that text, if `path` names it and the card is an integrated one.
///
/// # Safety
/// `path` is a C string, or null.
unsafe fn stand_in(path: *const c_char) -> Option<c_int> {
    static CARDS: RacyOnce<Option<Cards>> = RacyOnce::empty();
    // SAFETY: as the caller promises.
    (!path.is_null() && unsafe { CStr::from_ptr(path) } == c"/proc/meminfo").then_some(())?;
    let cards = CARDS.get_or_init(|| Cards::open().map_err(|problem| complain(&problem)).ok());
    let memory = cards.as_ref()?.machine_memory()?;
    // SAFETY: the name is terminated.
    let descriptor = unsafe { libc::memfd_create(c"meminfo".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, so nobody else owns it.
    let file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
    file.write_all_at(text(&memory).as_bytes(), 0).ok()?;
    Some(file.into_raw_fd())
}

/// Exports functions that give `$answer` for the stand-in's `$descriptor`, and else call glibc's.
/// Both processors pass `open`'s optional mode as they would a fixed argument.
macro_rules! openers {
    ($([$($name:ident),*] $arguments:tt -> $result:ty: $path:ident, $descriptor:ident => $answer:expr;)*) => {
        $($(openers!(@one $name $arguments $result, $path, $descriptor, $answer);)*)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $result:ty, $path:ident, $descriptor:ident, $answer:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Original = unsafe extern "C" fn($($type),*) -> $result;
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            // SAFETY: these are the arguments of a call to glibc's function of this name.
            unsafe {
                if let Some($descriptor) = stand_in($path) {
                    return $answer;
                }
                if NEXT.load(Relaxed).is_null() {
                    let name = concat!(stringify!($name), "\0");
                    NEXT.store(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
                }
                transmute::<*mut c_void, Original>(NEXT.load(Relaxed))($($argument),*)
            }
        }
    };
}

openers! {
    [open, open64] (path: *const c_char, flags: c_int, mode: c_uint) -> c_int: path, it => it;
    [__open_2, __open64_2] (path: *const c_char, flags: c_int) -> c_int: path, it => it;
    [openat, openat64] (folder: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int:
        path, it => it;
    [fopen, fopen64] (path: *const c_char, mode: *const c_char) -> *mut libc::FILE:
        path, it => libc::fdopen(it, mode);
}
