//! The report's JSON, and the verdict that is drawn from it. Nothing here needs a process or a driver.

#![forbid(unsafe_code)]

pub mod growth;
mod json;
pub mod verdict;

pub use json::*;
