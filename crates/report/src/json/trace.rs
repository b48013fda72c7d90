//! What `--trace` found: memory by line of Python. The hook in python/hook writes these as JSON.

use serde::{Deserialize, Serialize};

/// One process on one card, as one source saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub pid: u32,
    pub source: Source,
    /// When the live bytes were highest.
    pub peak: Moment,
    /// The latest request that failed.
    pub failure: Option<Moment>,
    /// How many blocks were made after that.
    pub later_blocks: u64,
    pub latest: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// Its allocator's own record.
    Pytorch,
    /// The stack at each call to the driver.
    Driver,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    pub at_unix_ms: u64,
    pub live: u64,
    /// What the framework held beyond that.
    pub cached: u64,
    /// The largest first.
    pub lines: Vec<Line>,
    /// At a failure: who asked, and for how much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Line>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Line {
    /// Empty where the line is not known.
    pub file: String,
    pub line: u32,
    pub function: String,
    pub code: String,
    pub bytes: u64,
    pub blocks: u64,
    #[serde(default)]
    pub growth: Option<Rise>,
}

/// A run of new highs that was still going on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rise {
    pub bytes: u64,
    pub over_ms: u64,
    /// Whether nearly all of the line's blocks had the size of the one before.
    pub is_even: bool,
}
