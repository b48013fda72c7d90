//! The cards and contexts that this process has met.

mod cards;
mod contexts;

pub use cards::{Card, Cards, PerCard};
pub use contexts::{Context, ContextId, Contexts, Origin};
