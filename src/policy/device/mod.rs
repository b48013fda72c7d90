//! The cards and contexts that this process has met.

mod cards;
mod charge;
mod contexts;

pub use cards::{Card, Cards, PerCard};
pub use charge::Charge;
pub use contexts::{Context, ContextId, Contexts, Origin};
