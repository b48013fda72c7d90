//! What `--trace` found: memory by line of Python. The hook in python/hook writes these as JSON.

use std::collections::BTreeMap;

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
    /// What that request was for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_part: Option<Part>,
    /// For PyTorch: what `live` is made of.
    #[serde(default)]
    pub parts: Option<BTreeMap<Part, u64>>,
    /// All that outlives the turns of its loop, and the line that is to blame for most of it.
    #[serde(default)]
    pub leak: Option<Line>,
}

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Weights,
    Gradients,
    Optimizer,
    Activations,
    Other,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimiser state",
            Self::Activations => "activations",
            Self::Other => "the rest",
        }
    }
}

impl Moment {
    /// The largest part, with the request that failed counted in.
    pub fn largest_part(&self) -> Option<Part> {
        let asked = |part| {
            let request = self.request.as_ref();
            let request = request.filter(|_| self.request_part == Some(part));
            request.map_or(0, |it| it.bytes)
        };
        let parts = self.parts.iter().flatten();
        // Of equals, the first: gradients are never larger than their weights.
        let largest = parts
            .rev()
            .max_by_key(|(part, bytes)| bytes.saturating_add(asked(**part)));
        largest.map(|(part, _)| *part)
    }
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
    pub growth: Option<Rise>,
    /// In the user's code, innermost first: those for whom it holds the most.
    #[serde(default)]
    pub callers: Vec<Caller>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub file: String,
    pub line: u32,
    pub function: String,
    pub code: String,
}

/// Memory that has outlived the turn of the loop that made it, turn after turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rise {
    pub bytes: u64,
    pub over_ms: u64,
    /// Whether nearly all of the line's blocks had the size of the one before.
    pub is_even: bool,
    /// How many turns were seen to add to it.
    pub turns: u64,
    /// Whether the loop also runs a model or uses scratch memory, as one that only loads does not.
    pub is_at_work: bool,
    /// Whether autograd graphs keep it.
    pub is_by_graph: bool,
}
