//! What changed between two runs: the peaks, by line, by phase, by library and by kind.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use vramcap_core::units::{Human, Size};
use vramcap_report::{Device, Line, Report};

use super::{Table, lines};
use crate::reporting::traces;
use vramcap_report::verdict::text::file_and_line;

type Bytes = BTreeMap<String, u64>;

/// Each list has the largest change first, and leaves out what stayed the same.
#[derive(Serialize)]
pub struct Changes {
    by_device: Vec<Change>,
    by_line: Vec<Change>,
    by_phase: Vec<Change>,
    by_library: Vec<Change>,
    by_kind: Vec<Change>,
}

#[derive(Serialize)]
struct Change {
    name: String,
    /// None where that run had no such thing.
    before: Option<u64>,
    after: Option<u64>,
}

impl Change {
    fn size(&self) -> u64 {
        self.before.unwrap_or(0).abs_diff(self.after.unwrap_or(0))
    }
}

impl Changes {
    pub fn between(baseline: &Report, report: &Report) -> Self {
        let compare = |figures: fn(&Report) -> Bytes| {
            let (before, after) = (figures(baseline), figures(report));
            let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
            let change = |name: &String| Change {
                name: name.clone(),
                before: before.get(name).copied(),
                after: after.get(name).copied(),
            };
            largest_first(names.into_iter().map(change))
        };
        Self {
            by_device: by_device(baseline, report),
            by_line: by_line(baseline, report),
            by_phase: compare(phase_peaks),
            by_library: compare(|it| summed(it, libraries)),
            by_kind: compare(|it| {
                summed(it, |device| {
                    device.peak_makeup.by_kind.clone().into_iter().collect()
                })
            }),
        }
    }

    /// Why a gate that allows each card's peak to grow by `allowed` fails, if it does.
    pub fn excess(&self, allowed: Size) -> Option<String> {
        let describe = |it: &Change| {
            let (before, after) = (it.before.unwrap_or(0), it.after.unwrap_or(0));
            let (grown, most) = (after.saturating_sub(before), allowed.of(before));
            (grown > most).then(|| {
                format!(
                    "the peak on {} grew by {} to {}, where {} is allowed",
                    it.name,
                    Human(grown),
                    Human(after),
                    Human(most)
                )
            })
        };
        let mut parts: Vec<String> = self.by_device.iter().filter_map(describe).collect();
        let line = self
            .by_line
            .iter()
            .find(|it| it.after > it.before)
            .filter(|_| !parts.is_empty());
        parts.extend(line.map(|it| format!("{} grew most, by {}", it.name, Human(it.size()))));
        (!parts.is_empty()).then(|| parts.join("; "))
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        let table = |title: &str, changes: &[Change]| {
            let size = |bytes: Option<u64>| bytes.map_or("-".into(), |it| Human(it).to_string());
            let row = |it: &Change| {
                let sign = if it.after > it.before { '+' } else { '-' };
                vec![
                    it.name.clone(),
                    size(it.before),
                    size(it.after),
                    format!("{sign}{}", Human(it.size())),
                ]
            };
            Table {
                title: title.into(),
                columns: &[
                    ("Name", false),
                    ("Before", true),
                    ("Now", true),
                    ("Change", true),
                ],
                rows: changes.iter().map(row).collect(),
                bars: Vec::new(),
            }
        };
        vec![
            table("The peak", &self.by_device),
            table("At the peak, by line", &self.by_line),
            table("The peak of each phase", &self.by_phase),
            table("At the peak, by library", &self.by_library),
            table("At the peak, by kind", &self.by_kind),
        ]
    }

    pub(super) fn title(&self) -> &'static str {
        match self.tables().iter().all(|table| table.rows.is_empty()) {
            true => "Since the baseline, no peak has changed",
            false => "Since the baseline",
        }
    }
}

/// A job that has landed on other cards, as under `--gpus`, is compared fullest with fullest.
fn by_device(baseline: &Report, report: &Report) -> Vec<Change> {
    let used = |it: &Report| {
        let used = it.devices.iter().filter(|it| it.peak > 0);
        let mut cards: Vec<(u32, u64)> = used.map(|it| (it.index, it.peak)).collect();
        cards.sort();
        cards
    };
    let (mut before, mut after) = (used(baseline), used(report));
    if !before.iter().map(|it| it.0).eq(after.iter().map(|it| it.0)) {
        for cards in [&mut before, &mut after] {
            cards.sort_by_key(|(_, peak)| std::cmp::Reverse(*peak));
        }
    }
    let change = |rank: usize| {
        let (before, after) = (before.get(rank), after.get(rank));
        Some(Change {
            name: format!("GPU {}", after.or(before)?.0),
            before: before.map(|it| it.1),
            after: after.map(|it| it.1),
        })
    };
    largest_first((0..).map_while(change))
}

/// Leaves out what has stayed the same.
fn largest_first(changes: impl Iterator<Item = Change>) -> Vec<Change> {
    let mut changes: Vec<Change> = changes.filter(|it| it.size() > 0).collect();
    changes.sort_by_key(|change| std::cmp::Reverse(change.size()));
    changes
}

/// An edit moves the lines below it, so a line is known by its code before its number.
fn by_line(baseline: &Report, report: &Report) -> Vec<Change> {
    if !traces::is_in(baseline) || !traces::is_in(report) {
        return Vec::new();
    }
    let at_peaks = |it: &Report| {
        lines::merged(
            it.devices
                .iter()
                .flat_map(|it| &it.traces)
                .map(|it| &it.peak),
        )
    };
    let mut before = at_peaks(baseline);
    let mut pairs: Vec<(Line, Option<u64>)> =
        at_peaks(report).into_iter().map(|it| (it, None)).collect();
    let likenesses: [fn(&Line, &Line) -> bool; 3] = [
        |a, b| a.line == b.line && a.code == b.code,
        |a, b| !a.code.is_empty() && a.code == b.code && a.function == b.function,
        |a, b| a.line == b.line,
    ];
    for is_alike in likenesses {
        for (line, was) in pairs.iter_mut().filter(|(_, was)| was.is_none()) {
            let found = before
                .iter()
                .position(|it| it.file == line.file && is_alike(it, line));
            *was = found.map(|index| before.remove(index).bytes);
        }
    }
    let kept = pairs
        .iter()
        .map(|(line, before)| (line, *before, Some(line.bytes)));
    let all = kept.chain(before.iter().map(|line| (line, Some(line.bytes), None)));
    let change = |(line, before, after)| Change {
        name: file_and_line(line),
        before,
        after,
    };
    largest_first(all.map(change))
}

fn libraries(device: &Device) -> Vec<(String, u64)> {
    let holders = device.peak_makeup.by_library.iter();
    holders.map(|it| (it.name.clone(), it.bytes)).collect()
}

fn summed(report: &Report, parts: impl Fn(&Device) -> Vec<(String, u64)>) -> Bytes {
    let mut sums = Bytes::new();
    for (name, bytes) in report.devices.iter().flat_map(parts) {
        let sum = sums.entry(name).or_default();
        *sum = sum.saturating_add(bytes);
    }
    sums
}

fn phase_peaks(report: &Report) -> Bytes {
    let mut peaks = Bytes::new();
    for phase in &report.phases {
        if let (Some(name), Some(bytes)) = (&phase.name, phase.peak) {
            let peak = peaks.entry(name.clone()).or_default();
            *peak = bytes.max(*peak);
        }
    }
    peaks
}
