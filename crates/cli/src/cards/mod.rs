//! The real cards, as the driver and NVML show them to the command.

pub mod api;
pub mod cuda;
pub mod nvml;
pub mod survey;
mod watcher;

pub use survey::{Card, Survey};
pub use watcher::Watcher;
