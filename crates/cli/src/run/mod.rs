//! What `run` does while its job lives.

mod holders;
mod lookout;

pub use holders::Oversight;
pub use lookout::Lookout;
