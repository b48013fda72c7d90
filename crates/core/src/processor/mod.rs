//! All that differs by processor. Each has one module, with these items:
//!
//! - `NAME`, as `uname -m` prints it, and `PLATFORMS`, which glibc may put for `$PLATFORM`.
//! - `ELF_MACHINE`, and `IMPORT_RELOCATION`, which binds a word to another library's symbol.
//! - For unwinding: `this_frame`, `code_address`, and DWARF's numbers for the `STACK_REGISTER`, the
//!   `BASE_REGISTER` and the `RETURN_REGISTER`.
//! - `ask_then_jump!`, the whole body of a naked function of up to three arguments. It calls a
//!   function with those and the return address, which gives back two words. If the first is not
//!   0, it jumps there as if the caller had called that; else it returns the second.
//!
//! Symbol versions differ too, but nothing here names one.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod this;

pub use this::*;

/// Where a function is, and the two registers from which unwind tables find its caller.
#[derive(Clone, Copy)]
pub struct Frame {
    pub address: usize,
    pub stack: usize,
    pub base: usize,
}
