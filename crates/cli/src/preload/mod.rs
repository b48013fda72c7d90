//! The libraries that travel inside the executable, and how the loader comes by them.

pub mod embedded;
pub mod libraries;
pub mod machine;
pub mod preloadable;
