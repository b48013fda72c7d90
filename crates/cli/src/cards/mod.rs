//! The real cards, as the driver and NVML show them to the command.
//!
//! Only [`Reader`]'s child and `doctor`'s probes load those libraries.

pub mod api;
pub mod cuda;
pub mod nvml;
mod questions;
mod reader;
pub mod survey;
pub mod visibility;

pub use questions::{answer_all, is_reader_process};
pub use reader::{Pending, Reader};
pub use survey::{Card, Survey};
