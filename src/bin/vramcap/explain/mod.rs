//! A report laid out for reading. The terminal and the page show the same sections.

mod chart;
pub mod html;
pub mod text;

use vramcap_core::report::{Device, Holder, Report};
use vramcap_core::size::{Asked, Human};

use crate::verdict::text::{Span, asker, ending, refuser};

const MOST_REFUSAL_ROWS: usize = 12;
const MOST_PHASE_ROWS: usize = 20;

/// Cells hold users' text as it is: whoever shows them makes it safe.
struct Table {
    title: String,
    /// Each column's name, and whether it holds numbers.
    columns: &'static [(&'static str, bool)],
    rows: Vec<Vec<String>>,
}

fn summary(report: &Report) -> Vec<(&'static str, String)> {
    let settings = report.settings.iter();
    let settings = settings.map(|(name, value)| format!("{name} {value}"));
    let duration = Span(report.duration_ms);
    let outcome = report.exit.map_or("ran".into(), ending);
    let preposition = if report.exit.is_some() {
        "after"
    } else {
        "for"
    };
    let lines = [
        ("Command", report.command.join(" ")),
        ("Outcome", format!("{outcome} {preposition} {duration}")),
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

/// What made up the peak, by kind, by library and by process.
fn holders(device: &Device) -> Vec<Table> {
    let makeup = &device.peak_makeup;
    let named = |holders: &[Holder]| {
        let name = |holder: &Holder| match holder.pid {
            Some(pid) => format!("{} (pid {pid})", holder.name),
            None => holder.name.clone(),
        };
        let rows = holders.iter().map(|holder| (name(holder), holder.bytes));
        rows.collect::<Vec<_>>()
    };
    let table = |title: &str, mut held: Vec<(String, u64)>| {
        held.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let row = |(name, bytes): (String, u64)| {
            let percent = 100.0 * bytes as f64 / device.peak.max(1) as f64;
            vec![name, Human(bytes).to_string(), format!("{percent:.0}%")]
        };
        Table {
            title: format!("At the peak, by {title}"),
            columns: &[("Holder", false), ("Size", true), ("Share", true)],
            rows: held.into_iter().map(row).collect(),
        }
    };
    vec![
        table("kind", makeup.by_kind.clone().into_iter().collect()),
        table("library", named(&makeup.by_library)),
        table("process", named(&makeup.by_process)),
    ]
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
            Asked(group.size).to_string(),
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
    }
}

fn phases(report: &Report) -> Table {
    let (title, phases) = latest("Phases", &report.phases, MOST_PHASE_ROWS);
    let rows = phases.iter().map(|phase| {
        let name = phase.name.clone().unwrap_or_else(|| "(ended)".into());
        vec![Span(phase.at_ms).to_string(), phase.pid.to_string(), name]
    });
    Table {
        title,
        columns: &[("From", true), ("Pid", true), ("Phase", false)],
        rows: rows.collect(),
    }
}
