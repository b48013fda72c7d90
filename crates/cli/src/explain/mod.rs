//! A report laid out for reading. The terminal and the page show the same sections.

mod baseline;
mod chart;
mod escaped;
pub mod html;
pub mod lines;
pub mod text;

use vramcap_core::group::is_unnamed;
use vramcap_core::ledger::UNKNOWN;
use vramcap_core::units::Human;
use vramcap_report::{Device, Holder, Report};

pub use baseline::Changes;
use vramcap_report::verdict::text::{Span, asked, asker, ending, holder, refuser};

const MOST_REFUSAL_ROWS: usize = 12;
const MOST_PHASE_ROWS: usize = 20;

/// Cells hold users' text as it is: whoever shows them makes it safe.
struct Table {
    title: String,
    /// Each column's name, and whether it holds numbers.
    columns: &'static [(&'static str, bool)],
    rows: Vec<Vec<String>>,
    /// For each row, its share of a whole, which the page draws; or none at all.
    bars: Vec<f64>,
}

fn summary(report: &Report) -> Vec<(&'static str, String)> {
    let settings = report.settings.iter();
    let settings = settings.map(|(name, value)| format!("{name} {value}"));
    let gates = report
        .gates
        .iter()
        .filter_map(|it| Some(format!("--{}: {}", it.name, it.reason.as_ref()?)));
    let duration = Span(report.duration_ms);
    let outcome = report.exit.map_or("ran".into(), ending);
    let preposition = if report.exit.is_some() {
        "after"
    } else {
        "for"
    };
    let lines = [
        ("Command", report.command.join(" ")),
        (
            "Group",
            report
                .group
                .clone()
                .filter(|name| !is_unnamed(name))
                .unwrap_or_default(),
        ),
        ("Outcome", format!("{outcome} {preposition} {duration}")),
        ("Failed gates", gates.collect::<Vec<_>>().join("; ")),
        ("Settings", settings.collect::<Vec<_>>().join(", ")),
    ];
    let known = lines.into_iter().filter(|(_, text)| !text.is_empty());
    known.collect()
}

fn device_title(device: &Device) -> String {
    format!("GPU {}: {}", device.index, device.name)
}

fn figures(device: &Device) -> Vec<(&'static str, String)> {
    let positive = |bytes: u64| Some(bytes).filter(|bytes| *bytes > 0);
    let sizes = [
        ("Card", Some(device.real_total)),
        ("Limit", device.capped.then_some(device.limit)),
        (
            "Shown",
            Some(device.total).filter(|total| *total != device.limit),
        ),
        ("Headroom", positive(device.headroom)),
        ("Reserve", positive(device.reserve)),
        ("Other programs", device.others.and_then(positive)),
        ("Peak", Some(device.peak)),
        ("Spilled", positive(device.spilled_peak)),
    ];
    let sizes = sizes.into_iter();
    sizes
        .filter_map(|(name, bytes)| Some((name, Human(bytes?).to_string())))
        .chain([("Refusals", device.refusals.to_string())])
        .collect()
}

/// What made up the peak, by kind, by library and by process; and who holds what now.
fn holders(device: &Device) -> Vec<Table> {
    let makeup = &device.peak_makeup;
    let named = |holders: &[Holder]| {
        let rows = holders.iter().map(|it| (holder(it), it.bytes));
        rows.collect::<Vec<_>>()
    };
    let table = |title: &str, whole: u64, mut held: Vec<(String, u64)>| {
        held.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let row = |(name, bytes): (String, u64)| {
            let percent = 100.0 * bytes as f64 / whole.max(1) as f64;
            vec![name, Human(bytes).to_string(), format!("{percent:.0}%")]
        };
        Table {
            title: title.into(),
            columns: &[("Holder", false), ("Size", true), ("Share", true)],
            rows: held.into_iter().map(row).collect(),
            bars: Vec::new(),
        }
    };
    let mut tables = vec![
        table(
            "At the peak, by kind",
            device.peak,
            makeup.by_kind.clone().into_iter().collect(),
        ),
        table(
            "At the peak, by library",
            device.peak,
            named(&makeup.by_library),
        ),
        table(
            "At the peak, by process",
            device.peak,
            named(&makeup.by_process),
        ),
        table("Now, by process", device.used, named(&device.holders)),
    ];
    // Only a group with a report records who held the peak.
    if !device.holders.is_empty() {
        tables.retain(|table| table.rows.iter().any(|row| row[0] != UNKNOWN));
    }
    tables
}

fn latest<'a, T>(title: &str, all: &'a [T], most: usize) -> (String, &'a [T]) {
    match all.len().checked_sub(most) {
        Some(skipped @ 1..) => (
            format!("{title} (the last {most} of {})", all.len()),
            &all[skipped..],
        ),
        _ => (title.into(), all),
    }
}

fn refusals(device: &Device) -> Table {
    let (title, groups) = latest(
        "Refused requests",
        &device.refusal_groups,
        MOST_REFUSAL_ROWS,
    );
    let rows = groups.iter().map(|group| {
        let phase = group.phase.as_ref();
        let phase = phase.map_or(String::new(), |name| format!(", in \"{name}\""));
        vec![
            asked(group),
            group.count.to_string(),
            group.recovered.to_string(),
            Span(group.last_ms).to_string(),
            Human(group.used).to_string(),
            refuser(group),
            asker(group) + &phase,
        ]
    });
    Table {
        title,
        columns: &[
            ("Size", true),
            ("Times", true),
            ("Recovered", true),
            ("Last at", true),
            ("In use", true),
            ("Refused by", false),
            ("Asked by", false),
        ],
        rows: rows.collect(),
        bars: Vec::new(),
    }
}

/// Empty unless the limit changed.
fn limits(device: &Device) -> Table {
    let changed = device
        .limits
        .windows(2)
        .any(|pair| pair[0].limit != pair[1].limit);
    let mut changes: Vec<_> = device.limits.iter().filter(|_| changed).collect();
    changes.dedup_by_key(|change| change.limit);
    let rows = changes
        .iter()
        .map(|it| vec![Span(it.at_ms).to_string(), Human(it.limit).to_string()]);
    Table {
        title: "Limits".into(),
        columns: &[("From", true), ("Limit", true)],
        rows: rows.collect(),
        bars: Vec::new(),
    }
}

fn phases(report: &Report) -> Table {
    let (title, phases) = latest("Phases", &report.phases, MOST_PHASE_ROWS);
    let rows = phases.iter().map(|phase| {
        let name = phase.name.clone().unwrap_or_else(|| "(ended)".into());
        let peak = phase
            .peak
            .map_or(String::new(), |bytes| Human(bytes).to_string());
        vec![
            Span(phase.at_ms).to_string(),
            phase.pid.to_string(),
            peak,
            name,
        ]
    });
    Table {
        title,
        columns: &[
            ("From", true),
            ("Pid", true),
            ("Peak", true),
            ("Phase", false),
        ],
        rows: rows.collect(),
        bars: Vec::new(),
    }
}
