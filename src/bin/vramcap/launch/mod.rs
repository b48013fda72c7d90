//! Starting a program under the preload.

mod job;
pub mod libraries;
pub mod preloadable;
mod simulate;
mod supervise;
pub mod trial;

pub use job::Job;
pub use simulate::Simulate;
pub use supervise::{could_not_start, end_as, supervise};
