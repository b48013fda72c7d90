//! Living inside someone else's process: its loader, its stack, its forks and its stderr.

pub mod address;
pub mod caller;
pub mod copies;
pub mod elf;
pub mod lifetime;
pub mod loader;
pub mod log;
pub mod pytorch;
mod sanitizer;
pub mod startup;
pub mod thread;
