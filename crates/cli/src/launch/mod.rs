//! Starting a program under the preload.

mod descriptors;
mod hook;
mod job;
pub mod libraries;
mod lookout;
mod nesting;
pub mod preloadable;
pub mod processes;
mod relay;
mod signals;
mod simulate;
mod supervise;
pub mod trial;
mod witness;

pub use hook::Hook;
pub use job::Job;
pub use lookout::{Looking, Lookout};
pub use signals::end_at_signals_as_pid_1;
pub use simulate::Simulate;
pub use supervise::{Manner, Overseer, Wait, could_not_start, end_as, supervise};
pub use witness::Witness;
