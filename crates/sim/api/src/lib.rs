//! The C interface of the simulated libraries: argument types, struct layouts, result codes and
//! the one table of exports from which both the driver and WSL's thin loader are generated.

mod error;
mod layouts;
mod pointers;
mod table;

pub use error::{Error, Result};
pub use layouts::*;
pub use pointers::{In, Out, Text};
pub use table::is_per_thread;

/// A device address (`CUdeviceptr`), or a host address passed by value.
pub type Address = u64;
/// Any of the driver's opaque handles.
pub type Handle = u64;
/// A device as CUDA numbers it (`CUdevice`).
pub type Ordinal = i32;

/// The CUDA version that the simulated driver claims.
pub const CUDA_VERSION: i32 = 13020;
