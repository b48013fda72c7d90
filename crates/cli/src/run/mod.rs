//! What `run` does while its job lives.

mod driver_users;
mod life;
mod listings;
mod lookout;
mod orphans;

pub use life::{Life, Manner, Outcome, Wait};
