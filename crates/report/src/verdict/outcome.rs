//! Verdicts on runs that no refusal stopped.

use crate::{Device, Exit, Report};
use vramcap_core::units::{Human, Size};

use super::asker::Asker;
use super::leak::Growth;
use super::remedies::AMPLE_SPILL;
use super::text::{Span, asked, asker, counted, ending, file_and_line, largest_lines};
use super::{Cause, Step, Verdict};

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
        still_growing(device, &growth)
    } else if let Some(device) = most(|device| device.spilled_peak) {
        spilled(device)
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
        verdict
            .facts
            .extend(largest_lines(moment).map(|it| format!("{when}, {it}")));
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
        verdict.steps = vec![Asker::PyTorch.need_less()];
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
        None => format!("The command {ending}, probably not for lack of GPU memory."),
    });
    let advice = Step::advice(if exit == Exit::Signal(libc::SIGKILL) {
        "If nobody killed it, the host may have run out of memory: see `dmesg`."
    } else {
        "Look for the cause in the command's own output."
    });
    if verdict.cause != Cause::Growth {
        verdict.steps.clear();
    }
    verdict.steps.insert(0, advice);
    if let Some(device) = shown.filter(|it| it.last_free.is_some() && !report.show_spill) {
        let spill = if device.spill == 0 {
            format!("--spill {} ", Size::Bytes(AMPLE_SPILL))
        } else {
            String::new()
        };
        verdict.steps.push(Step::setting(
            format!("{spill}--show-spill"),
            "if it gave up for lack of memory, and host memory can make up the difference, it is then shown that too.",
        ));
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
        steps: vec![Step::advice(
            "Ask again in a moment: `vramcap run` renews its report every second, unless it was killed.",
        )],
    }
}

fn no_cuda() -> Verdict {
    Verdict {
        cause: Cause::NoCuda,
        device: None,
        headline: "No process used a GPU under vramcap, so nothing was measured.".into(),
        facts: Vec::new(),
        steps: vec![Step::advice(
            "If the command does use one, it drops LD_PRELOAD (sudo, ssh and docker do) or found \
             no GPU: put `vramcap run` next to the program itself, and see `vramcap doctor`.",
        )],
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
        steps: vec![Step::advice(
            "`vramcap fit -- CMD` finds the smallest limit that it runs under.",
        )],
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
        "Nothing needs changing: each request was granted when it was made again."
    } else if groups
        .iter()
        .all(|group| Asker::of(group) == Asker::PyTorch)
    {
        "Nothing needs changing: the program caught the error, and went on without that memory."
    } else {
        "Nothing needs changing. Autotuners and allocators probe by asking for too much; \
         TensorRT skips such tactics, so its engine may be slower than with more memory."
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
        steps: vec![Step::advice(advice)],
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
        steps: vec![Step::advice(format!(
            "Spilled memory is slow. For full speed it needs {spilled} more on the card."
        ))],
    }
}

fn still_growing(device: &Device, growth: &Growth) -> Verdict {
    let left = Span(growth.time_to_use(device.limit.saturating_sub(device.peak)));
    Verdict {
        cause: Cause::Growth,
        device: Some(device.index),
        headline: format!("On GPU {}, {}.", device.index, growth.describe()),
        facts: vec![
            peak(device),
            format!("At that rate the rest lasts for {left}."),
        ],
        steps: vec![Step::advice(
            "Unless that was loading or warming up, look for a leak: `explain` lists who held \
             the memory, and with `--trace` which line.",
        )],
    }
}
