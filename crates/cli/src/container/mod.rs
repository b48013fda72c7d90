//! Carries the cap into a container.
//!
//! [`Needs`] is the one description of what that takes. `env` prints it as flags or as a CDI spec, and
//! `run` puts it into a container tool's command line.

pub mod cdi;
mod command_line;
mod engine;
mod launch;
mod needs;

pub use engine::Containers;
pub use launch::{Launch, started_uncapped};
pub use needs::{Needs, library_flags};
