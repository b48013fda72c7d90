//! A job's place among a user's others: its cards, its reserve, its wait, and stepping aside.

mod describe;
mod flags;
mod plan;
mod pressure;
mod queued;
mod readings;
mod reserve;
mod ticket;
mod wait;

pub use flags::QueueFlags;
pub use queued::QueuedJob;
pub use reserve::{refused, visible};
