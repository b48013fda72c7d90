//! The driver's functions, found as NVIDIA's runtime finds them: `cuGetProcAddress` by `dlsym`, and
//! the rest through that, each at the version which introduced it.

use std::ffi::{CString, c_char};
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use vramcap_sim_api::*;

use crate::errors::{Code, Result};

const PER_THREAD_FLAG: u64 = 2;
/// No per-thread form is older than this.
const FIRST_PER_THREAD_VERSION: i32 = 7000;

/// The driver, as one call of the runtime uses it.
#[derive(Clone, Copy)]
pub struct Driver {
    /// Whether stream 0 is the calling thread's own.
    per_thread: bool,
}

impl Driver {
    /// For the calls that work before `cuInit`.
    pub const UNSTARTED: Self = Self { per_thread: false };

    pub fn start(per_thread: bool) -> Result<Self> {
        static STARTED: AtomicBool = AtomicBool::new(false);
        if !STARTED.load(Relaxed) {
            Self::UNSTARTED.cuInit(0)?;
            STARTED.store(true, Relaxed);
        }
        Ok(Self { per_thread })
    }

    /// What `cuGetProcAddress` must be given, to answer for this call's default stream.
    pub fn lookup_flags(self) -> u64 {
        if self.per_thread { PER_THREAD_FLAG } else { 0 }
    }

    fn look_up(self, export: &str, since: i32) -> Result<usize> {
        type Lookup = unsafe extern "C" fn(*const c_char, &mut usize, i32, u64, usize) -> i32;
        static LOOKUP: AtomicUsize = AtomicUsize::new(0);
        let lookup = remembered(&LOOKUP, || {
            // SAFETY: the names are terminated, and the handle is used only if it is open.
            Ok(unsafe {
                let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
                if driver.is_null() {
                    return Err(Code::INSUFFICIENT_DRIVER);
                }
                libc::dlsym(driver, c"cuGetProcAddress_v2".as_ptr()) as usize
            })
        })?;
        let stem = export.split_once('_').map_or(export, |(stem, _)| stem);
        let name = CString::new(stem).expect("an identifier has no NUL");
        let version = match self.per_thread {
            true => since.max(FIRST_PER_THREAD_VERSION),
            false => since,
        };
        let mut found = 0;
        // SAFETY: this is `cuGetProcAddress_v2`, which takes null for its status.
        Code::check(unsafe {
            let lookup = transmute::<usize, Lookup>(lookup);
            lookup(name.as_ptr(), &mut found, version, self.lookup_flags(), 0)
        })?;
        Ok(found)
    }
}

/// A function's address. Racing threads find the same one, so no lock is needed.
fn remembered(slot: &AtomicUsize, find: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if slot.load(Relaxed) == 0 {
        slot.store(find()?, Relaxed);
    }
    match slot.load(Relaxed) {
        0 => Err(Code::INSUFFICIENT_DRIVER),
        address => Ok(address),
    }
}

/// One method for each export of the simulated driver, so that the compiler checks every call.
macro_rules! methods {
    (stateless { $($stateless:tt)* } stateful { $($stateful:tt)* } $($others:tt)*) => {
        #[allow(dead_code, non_snake_case, clippy::too_many_arguments)]
        impl Driver { methods!($($stateless)* $($stateful)*); }
    };
    (@one $name:ident $since:literal ($($argument:ident: $type:ty),*)) => {
        pub fn $name(self, $($argument: $type),*) -> Result {
            static FORMS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
            type Function = unsafe extern "C" fn($($type),*) -> i32;
            let slot = &FORMS[usize::from(self.per_thread)];
            let found = remembered(slot, || self.look_up(stringify!($name), $since))?;
            // SAFETY: the driver's export comes from the same row of the table, and each pointer
            // is the program's own argument or a live local.
            Code::check(unsafe { transmute::<usize, Function>(found)($($argument),*) })
        }
    };
    ($([$($name:ident $since:literal),*] $arguments:tt => $handler:path;)*) => {
        $($(methods!(@one $name $since $arguments);)*)*
    };
}

with_exports!(methods);
