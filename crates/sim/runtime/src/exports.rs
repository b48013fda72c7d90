//! The functions that the fronts jump to. Their names are our own, so no program binds to them.

use std::sync::atomic::AtomicBool;

use vramcap_sim_api::{
    AccessDesc, Address, Handle, In, Location, Ordinal, Out, PoolProps, SharedPointer, Text,
    is_per_thread,
};
use vramcap_sim_card::say_not_simulated;

use crate::blas::{ATOMICS, MATH, Modes, POINTER, Status};
use crate::driver::Driver;
use crate::errors::{Code, Result};
use crate::layouts::*;
use crate::stream::{Callback, HostFunction};
use crate::*;

/// What a function leaves in the return register. A C caller reads as much of it as its type needs.
trait Answer {
    fn into_register(self) -> u64;
}

impl Answer for u64 {
    fn into_register(self) -> u64 {
        self
    }
}

impl Answer for Result {
    fn into_register(self) -> u64 {
        self.map_or_else(errors::record, |()| 0)
    }
}

impl Answer for Status {
    fn into_register(self) -> u64 {
        self as u64
    }
}

macro_rules! exports {
    ($($section:ident { $([$($name:ident),*] $arguments:tt => $needs:ident $handler:path;)* })*) => {
        $($($(exports!(@one $section $name $arguments $needs $handler);)*)*)*
    };
    (@one $section:ident $name:ident ($($argument:ident: $type:ty),*) $needs:ident $handler:path) => {
        const _: () = {
            #[unsafe(export_name = concat!("vramcap_", stringify!($section), "_", stringify!($name)))]
            unsafe extern "C" fn export($($argument: $type),*) -> u64 {
                exports!(@$needs $name $handler, $($argument),*).into_register()
            }
        };
    };
    (@nothing $name:ident $handler:path, $($argument:ident),*) => { $handler($($argument),*) };
    (@driver $name:ident $handler:path, $($argument:ident),*) => {
        Driver::start(is_per_thread(stringify!($name))).and_then(|d| $handler(d, $($argument),*))
    };
    (@context $name:ident $handler:path, $($argument:ident),*) => {
        Driver::start(is_per_thread(stringify!($name)))
            .and_then(|d| device::make_current(d).and_then(|()| $handler(d, $($argument),*)))
    };
}

with_runtime_exports!(exports);

#[unsafe(no_mangle)]
extern "C" fn vramcap_cublas_compute() -> u64 {
    blas::do_nothing().into_register()
}

#[unsafe(no_mangle)]
extern "C" fn vramcap_cudart_missing(said: &AtomicBool, name: Text) -> u64 {
    say_not_simulated(said, name.get().unwrap_or_default());
    errors::record(Code::NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn vramcap_cublas_missing(said: &AtomicBool, name: Text) -> u64 {
    say_not_simulated(said, name.get().unwrap_or_default());
    Status::NotSupported.into_register()
}

#[unsafe(no_mangle)]
extern "C" fn vramcap_cublasLt_missing(said: &AtomicBool, name: Text) -> u64 {
    vramcap_cublas_missing(said, name)
}
