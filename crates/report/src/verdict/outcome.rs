//! Verdicts on runs that no refusal stopped.

use crate::{Device, Exit, OverheadMethod, Report};
use vramcap_core::settings::Key;
use vramcap_core::units::{Human, Kind, Size};

use super::asker::Asker;
use super::leak::Growth;
use super::sizes::{self, AMPLE_SPILL, HEADROOM};
use super::step::{Advice, Flag, Step};
use super::text::{Span, asked, asker, counted, ending, file_and_line, largest_lines, parts};
use super::{Cause, Verdict};

pub fn without_shortage(report: &Report) -> Verdict {
    let most = |figure: fn(&Device) -> u64| {
        let device = report.devices.iter().max_by_key(|device| figure(device));
        device.filter(|device| figure(device) > 0)
    };
    let growing = report.devices.iter().find_map(|device| {
        Some((
            device,
            Growth::lasting(device, report.duration_ms, report.exit.is_some())?,
        ))
    });
    let mut verdict = if let Some((device, growth)) = growing {
        still_growing(report, device, &growth)
    } else if let Some(device) = most(|device| device.spilled_peak) {
        spilled(device)
    } else if let Some(device) = most(overflow) {
        overflowed(report, device)
    } else if let Some(device) = most(|device| device.refusals) {
        routine(device)
    } else if report.exit.is_none() && report.devices.iter().all(|it| it.peak == 0) {
        return not_yet(report);
    } else if let Some(device) = most(|device| device.peak).or(report.devices.first()) {
        no_refusal(report, device)
    } else {
        return no_cuda();
    };
    let device = report
        .devices
        .iter()
        .find(|it| Some(it.index) == verdict.device);
    if let Some(trace) = device.and_then(|it| it.traces.iter().max_by_key(|it| it.peak.live)) {
        let (when, moment) = match report.exit {
            None => ("Lately", &trace.latest),
            Some(_) => ("At the peak", &trace.peak),
        };
        verdict.facts.extend(
            largest_lines(moment)
                .chain(parts(moment))
                .map(|it| format!("{when}, {it}")),
        );
    }
    if let Some(exit) = report.exit.filter(|it| *it != Exit::Code(0)) {
        add_failure(&mut verdict, report, exit);
    }
    verdict
}

fn add_failure(verdict: &mut Verdict, report: &Report, exit: Exit) {
    let ending = ending(exit);
    let is_bounded = |device: &&Device| device.capped || is_nearly_used_up(device);
    let shown = report.devices.iter().find(is_bounded);
    let shown = shown.filter(|_| matches!(verdict.cause, Cause::NoRefusal | Cause::Spilled));
    let unasked = report
        .devices
        .iter()
        .filter(|it| it.refusals == 0)
        .flat_map(|it| &it.traces);
    if let Some(line) = unasked
        .into_iter()
        .find_map(|it| it.failure.as_ref()?.request.as_ref())
    {
        verdict.facts.push(format!(
            "The command {ending}. PyTorch itself had refused {} to {} without asking the driver, as it does under `set_per_process_memory_fraction`.",
            Human(line.bytes),
            file_and_line(line)
        ));
        verdict.steps = vec![Advice::NeedLess(Asker::PyTorch).into()];
        return;
    }
    verdict.facts.push(match shown.map(|device| (device, Human(room_shown(device)))) {
        Some((device, total)) if is_nearly_used_up(device) => format!(
            "The command {ending}. It had nearly used up the {total} that it was shown, and had looked \
             at what was free: this may be why, as some programs give up without asking."
        ),
        Some((_, total)) => format!(
            "The command {ending}. It may have looked at the {total} that it was shown, and given up without asking."
        ),
        None if verdict.cause == Cause::Overflowed => format!("The command {ending}."),
        None => format!("The command {ending}, probably not for lack of GPU memory."),
    });
    if !matches!(verdict.cause, Cause::Growth | Cause::Overflowed) {
        verdict.steps.clear();
    }
    let advice = match exit {
        Exit::Signal(libc::SIGKILL) => Advice::LookAtHostMemory,
        _ => Advice::ReadItsOutput,
    };
    verdict.steps.insert(0, advice.into());
    if let Some(device) =
        shown.filter(|it| it.last_free.is_some() && !report.show_spill && !it.integrated)
    {
        let ample = Flag::Setting(Key::Spill, Size::Bytes(AMPLE_SPILL).to_string());
        let flags = (device.spill == 0)
            .then_some(ample)
            .into_iter()
            .chain([Flag::ShowSpill]);
        verdict.steps.push(Step::with(flags, Advice::ShowSpill));
    }
}

/// Within its reserve, a job is shown only the rest of that as free.
fn room_shown(device: &Device) -> u64 {
    match device.peak < device.reserve {
        true => device.reserve,
        false => device.total,
    }
}

fn is_nearly_used_up(device: &Device) -> bool {
    let tenth = room_shown(device) / 10;
    device
        .last_free
        .is_some_and(|free| free < tenth || device.peak > room_shown(device) - tenth)
}

/// Whether a failure with no refusal may still have been for lack of memory.
pub fn may_have_given_up(report: &Report) -> bool {
    let hides_spill =
        |device: &Device| device.spill > 0 && !report.show_spill && device.last_free.is_some();
    let has_failed = |device: &Device| device.traces.iter().any(|it| it.failure.is_some());
    report
        .devices
        .iter()
        .any(|device| is_nearly_used_up(device) || hides_spill(device) || has_failed(device))
}

fn not_yet(report: &Report) -> Verdict {
    Verdict {
        cause: Cause::NotYet,
        device: None,
        headline: format!(
            "After {}, the job had not ended, and held no GPU memory yet.",
            Span(report.duration_ms)
        ),
        facts: Vec::new(),
        steps: vec![Advice::AskAgain.into()],
    }
}

fn no_cuda() -> Verdict {
    Verdict {
        cause: Cause::NoCuda,
        device: None,
        headline: "No process used a GPU under vramcap, so nothing was measured.".into(),
        facts: Vec::new(),
        steps: vec![Advice::CheckThePreload.into()],
    }
}

fn peak(device: &Device) -> String {
    let (peak, limit) = (Human(device.peak), Human(device.limit));
    format!("GPU {} peaked at {peak} of {limit}.", device.index)
}

fn no_refusal(report: &Report, device: &Device) -> Verdict {
    let peaks = report.devices.iter().map(peak);
    Verdict {
        cause: Cause::NoRefusal,
        device: Some(device.index),
        headline: "No request for GPU memory was refused.".into(),
        facts: peaks.collect(),
        steps: vec![Advice::Fit.into()],
    }
}

fn routine(device: &Device) -> Verdict {
    let mut facts = vec![peak(device)];
    let groups = &device.refusal_groups;
    if let Some(largest) = groups.iter().max_by_key(|group| group.size) {
        facts.push(format!(
            "The largest was for {}, asked {} by {}.",
            asked(largest),
            counted(largest.count, "time"),
            asker(largest)
        ));
    }
    let advice = if groups.iter().all(|group| group.recovered >= group.count) {
        Advice::AllWereGranted
    } else if groups
        .iter()
        .all(|group| Asker::of(group) == Asker::PyTorch)
    {
        Advice::ErrorWasCaught
    } else {
        Advice::ProbingIsRoutine
    };
    Verdict {
        cause: Cause::Routine,
        device: Some(device.index),
        headline: format!(
            "Routine: the program survived {} on GPU {}.",
            counted(device.refusals, "refusal"),
            device.index
        ),
        facts,
        steps: vec![advice.into()],
    }
}

fn spilled(device: &Device) -> Verdict {
    let spilled = Human(device.spilled_peak);
    Verdict {
        cause: Cause::Spilled,
        device: Some(device.index),
        headline: format!(
            "Up to {spilled} did not fit on GPU {}, and was spilled to host memory.",
            device.index
        ),
        facts: vec![peak(device)],
        steps: vec![
            Advice::SpillIsSlow {
                spilled: device.spilled_peak,
            }
            .into(),
        ],
    }
}

/// The part of the peak that was seen to go to the card, unless it overflowed.
fn resident_peak(device: &Device) -> u64 {
    let held = |kind: Kind| {
        device
            .peak_makeup
            .by_kind
            .get(kind.name())
            .copied()
            .unwrap_or(0)
    };
    let is_guessed = device.overhead_methods.contains(&OverheadMethod::Fixed);
    let guessed = if is_guessed { held(Kind::Overhead) } else { 0 };
    device
        .peak
        .saturating_sub(held(Kind::Managed))
        .saturating_sub(guessed)
}

/// What WSL's driver granted beyond the card. Elsewhere, a job that got what other programs held at
/// its start shows only that they gave it back.
pub fn overflow(device: &Device) -> u64 {
    let others = device
        .others
        .filter(|_| device.may_be_wsl() && device.headroom == 0);
    let room = device.real_total.saturating_sub(others.unwrap_or(0));
    resident_peak(device).saturating_sub(room)
}

fn overflowed(report: &Report, device: &Device) -> Verdict {
    let has = match resident_peak(device) > device.real_total {
        true => "has",
        false => "may have",
    };
    let others = device.others.filter(|it| *it > 0);
    let others = others.map(|it| format!("Other programs held {} when it started.", Human(it)));
    let headroom = sizes::flag(report, device, Key::Headroom, HEADROOM);
    Verdict {
        cause: Cause::Overflowed,
        device: Some(device.index),
        headline: format!(
            "GPU {} was full, and the driver {has} overflowed to host memory, which is slow.",
            device.index
        ),
        facts: [peak(device)].into_iter().chain(others).collect(),
        steps: vec![Step::with([headroom], Advice::StopOverflow)],
    }
}

fn still_growing(report: &Report, device: &Device, growth: &Growth) -> Verdict {
    let mut verdict = Verdict {
        cause: Cause::Growth,
        device: Some(device.index),
        headline: format!("On GPU {}, {}.", device.index, growth.describe()),
        facts: vec![peak(device)],
        steps: vec![Advice::LookForALeak.into()],
    };
    if overflow(device) > 0 && device.spilled_peak == 0 {
        let overflowed = overflowed(report, device);
        verdict.facts.push(overflowed.headline);
        verdict.steps.extend(overflowed.steps);
    } else {
        let left = Span(growth.time_to_use(device.limit.saturating_sub(device.peak)));
        verdict
            .facts
            .push(format!("At that rate the rest lasts for {left}."));
    }
    verdict
}
