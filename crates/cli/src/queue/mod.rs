//! A job's place among the machine's others: its cards, its reserve, and who makes way for whom.

mod asks;
mod describe;
mod flags;
pub mod footing;
mod order;
pub mod plan;
mod queued;
mod readings;
mod reserve;
mod survey;

pub use flags::QueueFlags;
pub use queued::{Bidding, QueuedJob};
pub use reserve::{identities, refused};
