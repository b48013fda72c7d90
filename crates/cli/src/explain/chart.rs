//! Memory over time, stacked by kind, as SVG.

use std::io::{self, Write};

use vramcap_core::units::Human;
use vramcap_core::units::Kind;
use vramcap_report::{Device, LimitChange, Report};

use super::escaped::Escaped;
use vramcap_report::verdict::text::{Span, asked, asker, counted};

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 270.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 116.0;
const TOP: f64 = 32.0;
const BOTTOM: f64 = HEIGHT - 24.0;
const LINE_HEIGHT: f64 = 14.0;
/// So that a peak which lasted for a moment can still be seen.
const THINNEST_STRETCH: f64 = 1.0;
const PHASE_LABEL_CHARS: usize = 18;
const CHAR_WIDTH: f64 = 7.0;

/// From the bottom up: what changes least goes lowest.
const LAYERS: [Kind; 8] = [
    Kind::Overhead,
    Kind::Pinned,
    Kind::Plain,
    Kind::Managed,
    Kind::Array,
    Kind::Vmm,
    Kind::Graph,
    Kind::Pool,
];

struct Scale {
    end_ms: u64,
    top_bytes: u64,
}

impl Scale {
    fn x(&self, ms: u64) -> f64 {
        LEFT + (RIGHT - LEFT) * (ms as f64 / self.end_ms as f64).min(1.0)
    }

    fn y(&self, bytes: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * (bytes / self.top_bytes as f64).min(1.0)
    }
}

/// Level use between two places on the time axis, with the bytes of each layer.
struct Stretch {
    from: f64,
    to: f64,
    bytes: [f64; LAYERS.len()],
}

pub fn write(out: &mut impl Write, report: &Report, device: &Device) -> io::Result<()> {
    let ends = device.timeline.iter().map(|sample| sample.until_ms);
    let scale = Scale {
        end_ms: ends.fold(report.duration_ms.max(1), u64::max),
        top_bytes: device
            .limits
            .iter()
            .map(|it| it.limit)
            .fold(device.limit.max(device.peak).max(1), u64::max),
    };
    writeln!(
        out,
        r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Memory over time">"#
    )?;
    write_axes(out, &scale)?;
    let drawn = write_layers(out, &scale, &stretches(&scale, device))?;
    write_limits(out, &scale, device)?;
    write_phases(out, &scale, report)?;
    write_refusals(out, &scale, device)?;
    write!(out, "</svg>\n<p class=\"legend\">")?;
    let keys = drawn.iter().map(|kind| (kind.name(), '■', kind.name()));
    let refused = (device.refusals > 0).then_some(("alarm", '▼', "refused"));
    for (colour, mark, name) in keys.chain(refused) {
        write!(
            out,
            r#"<span><b style="color:var(--{colour})">{mark}</b> {name}</span>"#
        )?;
    }
    writeln!(out, "</p>")
}

fn stretches(scale: &Scale, device: &Device) -> Vec<Stretch> {
    let mut stretches = Vec::new();
    for (index, sample) in device.timeline.iter().enumerate() {
        let next = device.timeline.get(index + 1);
        let next = next.map_or(RIGHT, |next| scale.x(next.at_ms));
        let bytes = LAYERS.map(|kind| sample.by_kind.get(kind.name()).map_or(0.0, |b| *b as f64));
        let from = scale.x(sample.at_ms);
        let to = scale.x(sample.until_ms).max(from + THINNEST_STRETCH);
        stretches.push(Stretch { from, to, bytes });
        if next > to {
            // Only the sum is known between samples; the mix is taken to stay as it was.
            let kept = sample.after.unwrap_or(sample.used) as f64 / sample.used.max(1) as f64;
            stretches.push(Stretch {
                from: to,
                to: next,
                bytes: bytes.map(|bytes| bytes * kept),
            });
        }
    }
    stretches
}

/// Returns the kinds that hold anything.
fn write_layers(out: &mut impl Write, scale: &Scale, all: &[Stretch]) -> io::Result<Vec<Kind>> {
    let mut drawn = Vec::new();
    // Each layer reaches down to the axis, and those below it are painted over it.
    for (layer, kind) in LAYERS.into_iter().enumerate().rev() {
        if all.iter().all(|stretch| stretch.bytes[layer] == 0.0) {
            continue;
        }
        let name = kind.name();
        write!(out, r#"<path class="{name}" fill="var(--{name})" d=""#)?;
        for Stretch { from, to, bytes } in all {
            let top = scale.y(bytes[..=layer].iter().sum());
            write!(out, "M{from:.1} {BOTTOM}V{top:.1}H{to:.1}V{BOTTOM}z")?;
        }
        writeln!(out, r#""><title>{name}</title></path>"#)?;
        drawn.insert(0, kind);
    }
    Ok(drawn)
}

fn write_axes(out: &mut impl Write, scale: &Scale) -> io::Result<()> {
    let bytes_step = (scale.top_bytes / 5).max(1).next_power_of_two();
    for bytes in (0..=scale.top_bytes).step_by(bytes_step as usize) {
        let (y, x, label) = (scale.y(bytes as f64), LEFT - 8.0, Human(bytes));
        writeln!(
            out,
            r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/><text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#
        )?;
    }
    let (unit, unit_ms) = Span(scale.end_ms).unit();
    let units = scale.end_ms / unit_ms;
    let decade = 10u64.pow((units / 8).max(1).ilog10());
    let steps = [1, 2, 5].map(|factor| factor * decade).into_iter();
    let step = steps.filter(|step| units / step <= 8).min();
    for count in (0..=units).step_by(step.unwrap_or(10 * decade) as usize) {
        let (x, y) = (scale.x(count * unit_ms), BOTTOM + 17.0);
        writeln!(
            out,
            r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{count} {unit}</text>"#
        )?;
    }
    Ok(())
}

fn write_limits(out: &mut impl Write, scale: &Scale, device: &Device) -> io::Result<()> {
    let ceiling = if device.capped { "limit" } else { "card" };
    let now = LimitChange {
        at_ms: scale.end_ms,
        limit: device.limit,
        total: device.total,
    };
    let changes: Vec<LimitChange> = device.limits.iter().copied().chain([now]).collect();
    type Line = (&'static str, &'static str, fn(&LimitChange) -> u64);
    let lines: [Line; 2] = [
        ("limit", ceiling, |it| it.limit),
        ("shown", "shown", |it| it.total),
    ];
    let is_less_shown = changes.iter().any(|it| it.total < it.limit);
    let mut label_y = f64::MIN;
    for (class, name, figure) in lines.into_iter().take(1 + usize::from(is_less_shown)) {
        let height = |change| scale.y(figure(change) as f64);
        write!(
            out,
            r#"<path class="{class}" fill="none" d="M{LEFT} {:.1}"#,
            height(&changes[0])
        )?;
        for change in &changes {
            write!(out, "H{:.1}V{:.1}", scale.x(change.at_ms), height(change))?;
        }
        let (x, size) = (RIGHT + 8.0, Human(figure(&now)));
        label_y = height(&now).max(label_y + LINE_HEIGHT);
        writeln!(
            out,
            r#""/><text x="{x}" y="{label_y:.1}" dy="4">{name} {size}</text>"#
        )?;
    }
    Ok(())
}

fn write_phases(out: &mut impl Write, scale: &Scale, report: &Report) -> io::Result<()> {
    let mut clear_from = 0.0;
    for phase in &report.phases {
        let Some(name) = &phase.name else { continue };
        let x = scale.x(phase.at_ms);
        writeln!(out, r#"<path class="phase" d="M{x:.1} 2V{BOTTOM}"/>"#)?;
        if x >= clear_from {
            let label: String = name.chars().take(PHASE_LABEL_CHARS).collect();
            clear_from = x + (label.chars().count() + 1) as f64 * CHAR_WIDTH;
            let label = Escaped(&label);
            writeln!(out, r#"<text x="{x:.1}" y="13" dx="4">{label}</text>"#)?;
        }
    }
    Ok(())
}

/// Marks the first and the last of each group, which is all that a report keeps.
fn write_refusals(out: &mut impl Write, scale: &Scale, device: &Device) -> io::Result<()> {
    for group in &device.refusal_groups {
        let (first, last) = (scale.x(group.first_ms), scale.x(group.last_ms));
        let mark = |x: f64| format!("M{x:.1} {}l-5 -10h10z", TOP - 2.0);
        writeln!(
            out,
            r#"<path class="refusal" d="{}{}M{first:.1} {}H{last:.1}"><title>{} refused {}: {}</title></path>"#,
            mark(first),
            mark(last),
            TOP - 8.0,
            asked(group),
            counted(group.count, "time"),
            Escaped(&asker(group))
        )?;
    }
    Ok(())
}
