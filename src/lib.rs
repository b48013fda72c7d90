//! The preloaded library. Calls flow one way:
//!
//! `route` → `hooks` → `policy` → the ledger (`vramcap_core`) and the `driver`.
//!
//! `guest` is what it takes to live inside someone else's process, and `api` is the C API.
//! No code runs until a hook is called.

mod api;
mod driver;
mod guest;
mod hooks;
mod policy;
mod route;

// With the unwinder linked in, every process is spared loading libgcc_s.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
