//! Starting a command, passing signals to it, and seeing its process tree to the end. Nothing here
//! knows of GPU memory.

pub mod descriptors;
pub mod pipeline;
mod relay;
mod signals;
mod supervisor;
pub mod tree;
pub mod trial;
mod witness;

pub use relay::Relayed;
pub use signals::{HeldSignals, end_at_signals_as_pid_1, spawn_thread};
pub use supervisor::{LONGEST_KILL, Supervisor, is_a_crash};
pub use witness::Witness;
