//! What `--trace` found: memory by line of Python. The hook in python/hook writes these as JSON.

use serde::{Deserialize, Serialize};

use crate::growth::{self, Point};

const LEAST_STEPS: usize = 6;
/// A quicker run of blocks of mixed sizes is a model being made, or a forward pass.
const SHORTEST_MIXED_MS: u64 = 2000;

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
#[serde(from = "WrittenLine")]
pub struct Line {
    /// Empty where the line is not known.
    pub file: String,
    pub line: u32,
    pub function: String,
    pub code: String,
    pub bytes: u64,
    pub blocks: u64,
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

/// A report gives a line's growth. The hook gives its highs, and leaves the judging to us.
#[derive(Deserialize)]
struct WrittenLine {
    file: String,
    line: u32,
    function: String,
    code: String,
    bytes: u64,
    blocks: u64,
    growth: Option<Rise>,
    history: Option<LineHistory>,
}

#[derive(Deserialize)]
struct LineHistory {
    /// Each new high: how many milliseconds before the process's latest block, and its bytes.
    highs: Vec<(f64, u64)>,
    is_even: bool,
}

impl WrittenLine {
    fn rise(&self) -> Option<Rise> {
        let LineHistory { highs, is_even } = self.history.as_ref()?;
        let point = |&(ago_ms, bytes): &(f64, u64)| Point {
            at_ms: -ago_ms,
            bytes,
        };
        let climb = growth::climb(&highs.iter().map(point).collect::<Vec<_>>(), 0.0)?;
        let over_ms = (climb.over_ms.round() as u64).max(1);
        // A line that has given its memory back since is not growing.
        let is_kept = climb.bytes / 2 <= self.bytes && self.blocks > LEAST_STEPS as u64;
        let is_growth = climb.steps >= LEAST_STEPS && (*is_even || over_ms >= SHORTEST_MIXED_MS);
        (is_kept && is_growth).then_some(Rise {
            bytes: climb.bytes,
            over_ms,
            is_even: *is_even,
        })
    }
}

impl From<WrittenLine> for Line {
    fn from(it: WrittenLine) -> Self {
        Self {
            growth: it.growth.or_else(|| it.rise()),
            file: it.file,
            line: it.line,
            function: it.function,
            code: it.code,
            bytes: it.bytes,
            blocks: it.blocks,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a line whose ten highs came `pause_ms` apart, and which holds `bytes` of its 1,000.
    fn growth(pause_ms: u64, is_even: bool, bytes: u64) -> Option<(u64, u64)> {
        let highs: Vec<_> = (1..=10)
            .map(|it| ((10 - it) * pause_ms, it * 100))
            .collect();
        let written = serde_json::json!({
            "file": "app.py", "line": 5, "function": "f", "code": "", "bytes": bytes, "blocks": 10,
            "history": {"highs": highs, "is_even": is_even},
        });
        let line: Line = serde_json::from_value(written).unwrap();
        let reported = serde_json::to_string(&line).unwrap();
        assert_eq!(serde_json::from_str::<Line>(&reported).unwrap(), line);
        line.growth.map(|it| (it.bytes, it.over_ms))
    }

    #[test]
    fn a_line_grows_if_it_keeps_like_blocks_or_keeps_adding_for_long() {
        assert_eq!(growth(1, true, 1000), Some((900, 9)));
        assert_eq!(growth(1000, false, 1000), Some((900, 9000)));
        assert_eq!(growth(1, false, 1000), None);
        assert_eq!(growth(1, true, 100), None);
    }
}
