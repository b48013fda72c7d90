//! Starting a command, passing signals to it, and seeing its process tree to the end. Nothing here
//! knows of GPU memory.

mod descriptors;
mod relay;
mod signals;
mod supervise;
pub mod tree;
pub mod trial;
mod witness;

pub use signals::end_at_signals_as_pid_1;
pub use supervise::{Manner, Overseer, Wait, supervise};
pub use witness::Witness;
