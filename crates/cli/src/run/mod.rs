//! What `run` does while its job lives.

mod attempt;
mod driver_users;
mod holders;
mod life;
mod listings;
mod lookout;
mod state;

pub use life::{CannotStart, Life};
pub use state::{End, Manner, Wait};
