//! Calls a function with `cudarc`'s signature for it, at an address that the caller found itself.
//!
//! `cudarc`'s own loader will not do here: it knows one route, prefers `libcuda.so` (which may be the
//! toolkit's stub) to the name that programs use, and panics at what an old driver lacks.

use std::mem::{ManuallyDrop, transmute_copy};

use anyhow::{Context, Result, bail};
use libloading::os::unix::Library;

/// The type of one of `cudarc`'s functions.
pub trait Signature {
    /// The code is a plain number, since a newer driver may give one that `cudarc`'s enum lacks.
    type InC;
}

macro_rules! signatures {
    ($(($($argument:ident),*))*) => {$(
        impl<$($argument,)* Code> Signature for unsafe fn($($argument),*) -> Code {
            type InC = unsafe extern "C" fn($($argument),*) -> u32;
        }
    )*};
}
signatures!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E));

/// # Safety
/// `address` must be that of a C function with this signature.
pub unsafe fn function_at<S: Signature>(address: usize, _: S) -> S::InC {
    // SAFETY: `InC` is a function pointer, and the caller vouches for the address.
    unsafe { transmute_copy(&address) }
}

/// Calls the function at `address`, declared as `module::name`, and gives its code.
///
/// The address must be that function's, and pointers among the arguments must be valid.
macro_rules! code_at {
    ($address:expr, $module:ident::$name:ident($($argument:expr),*)) => {{
        use $crate::cards::api;
        let declared: unsafe fn($(api::code_at!(@infer $argument)),*) -> _ = $module::$name;
        // SAFETY: whoever uses the macro keeps to the rule above.
        unsafe { api::function_at($address, declared)($($argument),*) }
    }};
    (@infer $argument:expr) => { _ };
}

/// As [`code_at`], with the address that `dlsym` gives for the name.
macro_rules! code {
    ($api:expr, $module:ident::$name:ident $arguments:tt) => {
        $api.address(stringify!($name))
            .map(|address| $crate::cards::api::code_at!(address, $module::$name $arguments))
    };
}

/// As [`code`], where any code but 0 is an error.
macro_rules! call {
    ($api:expr, $module:ident::$name:ident $arguments:tt) => {
        $crate::cards::api::code!($api, $module::$name $arguments)
            .and_then(|code| $crate::cards::api::check(stringify!($name), code))
    };
}

pub(crate) use {call, code, code_at};

pub fn check(name: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        code => bail!("{name} gave error {code}"),
    }
}

/// A library that stays loaded: unloading the driver is not safe.
pub struct Api(ManuallyDrop<Library>);

impl Api {
    pub fn open(name: &str) -> Result<Self> {
        // SAFETY: these are the libraries that any CUDA program loads, in a process of their own.
        let library = unsafe { Library::open(Some(name), libc::RTLD_NOW | libc::RTLD_LOCAL) }?;
        Ok(Self(ManuallyDrop::new(library)))
    }

    pub fn address(&self, name: &str) -> Result<usize> {
        // SAFETY: the symbol is taken only as an address.
        let symbol = unsafe { self.0.get::<usize>(name.as_bytes()) }.ok();
        let address = symbol.map(|symbol| *symbol);
        address.with_context(|| format!("the driver has no {name}"))
    }
}

/// Has a library from `/etc/ld.so.preload` pass every call on, so that this process sees the real
/// figures. It must come before the driver is loaded.
pub fn bypass_the_preload() {
    let process = Library::this();
    // SAFETY: the library gives this name this signature.
    if let Ok(stand_by) = unsafe { process.get::<extern "C" fn()>(b"vramcap_stand_by") } {
        stand_by();
    }
}

/// A terminated string that the driver wrote.
pub fn text(buffer: &[u8]) -> String {
    let written = std::ffi::CStr::from_bytes_until_nul(buffer).unwrap_or_default();
    written.to_string_lossy().into()
}
