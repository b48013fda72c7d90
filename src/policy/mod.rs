//! Decides what each request gets: admit, trim, spill or refuse. Safe Rust, with no symbols in it.
//!
//! The program's own call arrives as a closure. Each component keeps its state private, behind a
//! mutex that is not held while the device is waited for. A module imports only from those
//! that are declared above it here.

#![forbid(unsafe_code)]

mod base;
mod unsettled;

mod device;

mod attribution;
mod limits;

mod refusals;

mod admit;

mod shortage;

mod memory;

mod overhead;
mod spill;

mod lifecycle;
mod reclaim;

mod requests;
mod shown;
mod start;

mod process;

pub use base::Granted;
pub use device::Origin;
pub use memory::SpilledRange;
pub use process::Process;
pub use shown::Shown;
