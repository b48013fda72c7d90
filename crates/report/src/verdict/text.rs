//! Times, counts and endings as people read them.

use std::fmt;

use super::asker::Asker;
use crate::{Exit, Holder, Line, Moment, Neighbour, Part, RefusalGroup, Refuser, Rise};
use vramcap_core::group::is_unnamed;
use vramcap_core::ledger::UNKNOWN;
use vramcap_core::units::{Asked, Human, abridged};

pub const OUT_OF_MEMORY: u32 = 2;

/// A length of time, in milliseconds.
#[derive(Clone, Copy)]
pub struct Span(pub u64);

const UNITS: [(&str, u64); 4] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("min", 60_000),
    ("s", 1000),
];

impl Span {
    /// The unit that suits this length, and its milliseconds.
    pub fn unit(self) -> (&'static str, u64) {
        let suits = |(_, ms): &(&str, u64)| self.0 / 2 >= *ms;
        UNITS.into_iter().find(suits).unwrap_or(("ms", 1))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, ms) = self.unit();
        let value = format!("{:.1}", self.0 as f64 / ms as f64);
        out.pad(&format!("{} {name}", value.trim_end_matches(".0")))
    }
}

/// `1 refusal`, `2 refusals`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn ending(exit: Exit) -> String {
    match exit {
        Exit::Code(0) => "succeeded".into(),
        Exit::Code(code) => format!("exited with status {code}"),
        Exit::Signal(libc::SIGABRT) => "aborted".into(),
        Exit::Signal(libc::SIGKILL) => "was killed".into(),
        Exit::Signal(signal) => format!("was ended by signal {signal}"),
    }
}

pub fn holder(holder: &Holder) -> String {
    let name = holder.label.as_ref().unwrap_or(&holder.name);
    holder
        .pid
        .map_or(name.clone(), |pid| format!("{name} (pid {pid})"))
}

/// The process that was refused.
pub fn member(refusal: &RefusalGroup) -> String {
    format!(
        "{} (pid {})",
        refusal.label.as_ref().unwrap_or(&refusal.process),
        refusal.pid
    )
}

/// The library and the process, as far as they are known.
pub fn asker(refusal: &RefusalGroup) -> String {
    if refusal.caller == UNKNOWN || refusal.caller == refusal.process {
        member(refusal)
    } else if Asker::of(refusal) == Asker::PyTorch {
        format!("PyTorch in {}", member(refusal))
    } else {
        format!("{} in {}", refusal.caller, member(refusal))
    }
}

pub fn asked(refusal: &RefusalGroup) -> String {
    let least = if refusal.at_least { "at least " } else { "" };
    format!("{least}{}", Asked(refusal.size))
}

pub fn refuser(refusal: &RefusalGroup) -> String {
    let name = match refusal.by {
        Refuser::Vramcap => "vramcap",
        Refuser::Driver => "the driver",
        Refuser::PinnedHost => "the driver (pinned host memory)",
    };
    match refusal.code {
        OUT_OF_MEMORY => name.into(),
        code => format!("{name} with error {code}"),
    }
}

/// As in `204.8 MiB/min`.
pub fn rate(bytes: u64, over_ms: u64) -> String {
    let (unit, unit_ms) = Span(over_ms.max(2000)).unit();
    let rate = bytes as f64 * unit_ms as f64 / over_ms.max(1) as f64;
    format!("{}/{unit}", Human(rate as u64))
}

/// As in `by 4 GiB in 20 min (204.8 MiB/min)`.
pub fn rise(bytes: u64, over_ms: u64) -> String {
    format!(
        "by {} in {} ({})",
        Human(bytes),
        Span(over_ms),
        rate(bytes, over_ms)
    )
}

/// As in `app.py:5`.
pub fn file_and_line(line: &Line) -> String {
    match line.file.as_str() {
        "" => "an unknown line".into(),
        file => format!("{file}:{}", line.line),
    }
}

/// As in `16 MiB a turn`. A report of 0.1 has no turns, and gets a rate.
pub fn pace(rise: Rise) -> String {
    match rise.bytes.checked_div(rise.turns) {
        Some(bytes) => format!("{} a turn", Human(bytes)),
        None => rate(rise.bytes, rise.over_ms),
    }
}

/// As in `app.py:12, app.py:20`, innermost first.
pub fn callers(line: &Line) -> String {
    let each = line.callers.iter();
    let each = each.map(|it| format!("{}:{}", it.file, it.line));
    each.collect::<Vec<_>>().join(", ")
}

/// As in `app.py:5 (called from app.py:12)`.
pub fn with_callers(line: &Line) -> String {
    match line.callers.is_empty() {
        true => file_and_line(line),
        false => format!("{} (called from {})", file_and_line(line), callers(line)),
    }
}

/// As in `PyTorch's tensors were: weights 2 GiB, activations 1 GiB.`, the largest first.
pub fn parts(moment: &Moment) -> Option<String> {
    let mut parts = Vec::from_iter(moment.parts.as_ref()?.iter().filter(|it| *it.1 > 0));
    parts.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
    let is_telling = parts.iter().any(|(part, _)| **part != Part::Other);
    let each = parts
        .iter()
        .map(|(part, bytes)| format!("{} {}", part.name(), Human(**bytes)));
    let each: Vec<String> = each.collect();
    is_telling.then(|| format!("PyTorch's tensors were: {}.", each.join(", ")))
}

/// A sentence for each of the few lines that hold the most.
pub fn largest_lines(moment: &Moment) -> impl Iterator<Item = String> {
    let large = moment
        .lines
        .iter()
        .take(3)
        .filter(|it| it.bytes >= moment.live / 50);
    large.map(|line| {
        let growth = line.growth.map(|it| format!(", and grew by {}", pace(it)));
        let end = if line.code.is_empty() {
            ".".into()
        } else {
            format!(": {}", abridged(&line.code))
        };
        let (size, blocks) = (Human(line.bytes), counted(line.blocks, "block"));
        format!(
            "{} held {size} in {blocks}{}{end}",
            with_callers(line),
            growth.unwrap_or_default()
        )
    })
}

pub fn neighbour(it: &Neighbour) -> String {
    let who = match is_unnamed(&it.group) {
        true if it.is_orphaned => "What an earlier run left behind".into(),
        true => "Another run".into(),
        false => format!("Group {}", it.group),
    };
    let reserve = (it.reserve > 0).then(|| format!(" had a reserve of {} and", Human(it.reserve)));
    let largest = it
        .members
        .first()
        .map(|it| format!(", {} of it in {}", Human(it.bytes), holder(it)));
    format!(
        "{who}{} held {}{}.",
        reserve.unwrap_or_default(),
        Human(it.used),
        largest.unwrap_or_default()
    )
}
