//! The ways to a hook other than its export and `cuGetProcAddress`: the loader, and the runtime.

mod deepbind;
mod dlsym;
mod lookup;
mod order;
mod runtime;
mod trampolines;

pub use order::warn_if_bypassed;
