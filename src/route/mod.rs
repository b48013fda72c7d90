//! The ways to a hook other than its export and `cuGetProcAddress`: the loader, and the runtime.

mod deepbind;
mod dlsym;
mod runtime;
mod trampolines;
