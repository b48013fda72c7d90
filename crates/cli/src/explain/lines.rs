//! A card's traces as tables: PyTorch's parts, the largest lines, and live against cached memory.

use std::collections::BTreeMap;

use vramcap_core::units::Human;
use vramcap_report::{Device, Line, Moment, Part, Source, Trace};

use super::Table;
use vramcap_report::verdict::text::{callers, file_and_line, pace};

const MOST_ROWS: usize = 10;

type Pick = fn(&Trace) -> Option<&Moment>;
const AT_THE_FAILURE: (&str, Pick) = ("At the failure", |it| it.failure.as_ref());
const AT_THE_PEAK: (&str, Pick) = ("At the peak", |it| Some(&it.peak));
const NOW: (&str, Pick) = ("Now", |it| Some(&it.latest));

/// The lines of all the moments, added up over processes, the largest first.
pub fn merged<'a>(moments: impl Iterator<Item = &'a Moment>) -> Vec<Line> {
    let mut all = BTreeMap::<(&str, u32), Line>::new();
    for line in moments.flat_map(|it| &it.lines) {
        let add = |sum: &mut Line| {
            sum.bytes = sum.bytes.saturating_add(line.bytes);
            sum.blocks = sum.blocks.saturating_add(line.blocks);
            sum.growth = sum.growth.or(line.growth);
        };
        all.entry((&line.file, line.line))
            .and_modify(add)
            .or_insert_with(|| line.clone());
    }
    let mut lines: Vec<Line> = all.into_values().collect();
    lines.sort_by_key(|it| std::cmp::Reverse(it.bytes));
    lines
}

pub(super) fn tables(device: &Device) -> Vec<Table> {
    let is_alive = |trace: &&Trace| device.holders.iter().any(|it| it.pid == Some(trace.pid));
    let moments = [AT_THE_FAILURE, AT_THE_PEAK, NOW].map(|(when, pick)| {
        let traces = device
            .traces
            .iter()
            .filter(|it| when != NOW.0 || is_alive(it));
        (
            when,
            traces
                .filter_map(|it| Some((it, pick(it)?)))
                .collect::<Vec<_>>(),
        )
    });
    let by_line = moments
        .iter()
        .map(|(when, all)| by_line(when, all.iter().map(|it| it.1)));
    let each = moments
        .iter()
        .flat_map(|(when, all)| all.iter().map(move |it| (when, it.0, it.1)));
    let in_pytorch = each.filter(|(_, trace, _)| trace.source == Source::Pytorch);
    let row = |(when, trace, moment): (&&str, &Trace, &Moment)| {
        let whole = moment.live.saturating_add(moment.cached).max(1);
        let cells = [
            when.to_string(),
            trace.pid.to_string(),
            Human(moment.live).to_string(),
            Human(moment.cached).to_string(),
        ];
        (cells.to_vec(), moment.live as f64 / whole as f64)
    };
    let (rows, bars) = in_pytorch.map(row).unzip();
    let cache = Table {
        title: "PyTorch's memory: live tensors against its cache".into(),
        columns: &[
            ("When", false),
            ("Pid", true),
            ("Live", true),
            ("Cached", true),
        ],
        rows,
        bars,
    };
    let by_part = moments
        .iter()
        .map(|(when, all)| by_part(when, all.iter().map(|it| it.1)));
    by_part.chain(by_line).chain([cache]).collect()
}

fn by_part<'a>(when: &str, moments: impl Iterator<Item = &'a Moment>) -> Table {
    let mut sums = BTreeMap::<Part, u64>::new();
    for (part, bytes) in moments.filter_map(|it| it.parts.as_ref()).flatten() {
        let sum = sums.entry(*part).or_default();
        *sum = sum.saturating_add(*bytes);
    }
    let whole = sums.values().copied().fold(0, u64::saturating_add).max(1);
    let row = |(part, bytes): (Part, u64)| {
        let share = bytes as f64 / whole as f64;
        let percent = format!("{:.0}%", 100.0 * share);
        (
            vec![part.name().into(), Human(bytes).to_string(), percent],
            share,
        )
    };
    let (rows, bars) = sums.into_iter().map(row).unzip();
    Table {
        title: format!("{when}, PyTorch's tensors by part"),
        columns: &[("Part", false), ("Size", true), ("Share", true)],
        rows,
        bars,
    }
}

fn by_line<'a>(when: &str, moments: impl Iterator<Item = &'a Moment> + Clone) -> Table {
    let whole = moments
        .clone()
        .map(|it| it.live)
        .fold(0, u64::saturating_add)
        .max(1);
    let row = |line: Line| {
        let growth = line.growth.map_or(String::new(), pace);
        let cells = [
            file_and_line(&line),
            Human(line.bytes).to_string(),
            line.blocks.to_string(),
            growth,
            callers(&line),
            line.code,
        ];
        (cells.to_vec(), line.bytes as f64 / whole as f64)
    };
    let (rows, bars) = merged(moments).into_iter().take(MOST_ROWS).map(row).unzip();
    Table {
        title: format!("{when}, by line"),
        columns: &[
            ("Line", false),
            ("Size", true),
            ("Blocks", true),
            ("Growth", true),
            ("Called from", false),
            ("Code", false),
        ],
        rows,
        bars,
    }
}
