//! What a verdict says of a card that shares the machine's memory.

use vramcap_core::units::Human;

use super::asker::Asker;
use super::shortage::{NOISE, Shortage};
use super::step::{Advice, MeminfoReader};
use super::text::refuser;
use super::{Cause, Verdict, facts};
use crate::Refuser;

/// For a request that the driver failed with room available, if the page cache held some of that.
pub fn page_cache(it: &Shortage) -> Option<Verdict> {
    let cache = Human(it.device.page_cache.filter(|bytes| *bytes >= NOISE)?);
    let (request, refuser) = (facts::request(it), refuser(it.refusal));
    Some(Verdict {
        cause: Cause::PageCache,
        device: Some(it.device.index),
        headline: format!(
            "The driver failed a request that the machine had room for, while the page cache held {cache} of that room."
        ),
        facts: vec![format!("{request}; {refuser} refused.")],
        steps: vec![Advice::DropThePageCache.into()],
    })
}

/// Adds what the machine had, and what follows for a program that goes by that.
pub fn amend(it: &Shortage, verdict: &mut Verdict) {
    let Some(available) = it.refusal.real_free.filter(|_| it.device.integrated) else {
        return;
    };
    verdict.facts.push(format!(
        "This GPU shares the machine's {} with all other programs, and {} of that was available.",
        Human(it.device.real_total),
        Human(available)
    ));
    let hidden = available
        .saturating_add(it.refusal.used)
        .saturating_sub(it.shown());
    if it.refusal.by != Refuser::Vramcap || hidden < NOISE {
        return;
    }
    let shown = Human(it.shown());
    let reader = meminfo_reader(it);
    let fact = match reader {
        Some(reader) => format!(
            "On such a machine {} sizes itself from /proc/meminfo, which shows that and not the {shown} that it can have.",
            reader.name()
        ),
        // We do not see which files a program reads.
        None if it.size > it.shown() && (available / 2..=available).contains(&it.size) => format!(
            "It asked for most of that, and more than the {shown} that it was shown, so it may have sized itself from /proc/meminfo."
        ),
        None => return,
    };
    verdict.facts.push(fact);
    let step = Advice::GiveItsSize(reader).into();
    if reader.is_none() {
        return verdict.steps.push(step);
    }
    let is_in_vain = |advice: &Advice| matches!(advice, Advice::Slack { .. } | Advice::NeedLess(_));
    verdict.steps.retain(|step| !is_in_vain(&step.advice));
    // vLLM would fill a higher limit too.
    for step in &mut verdict.steps {
        step.sure &= reader != Some(MeminfoReader::Vllm);
    }
    verdict.steps.insert(0, step);
}

fn meminfo_reader(it: &Shortage) -> Option<MeminfoReader> {
    let names = it.refusal.label.iter().chain([&it.refusal.process]);
    let mut names = names.chain(it.report.command.iter().take(3));
    let is_vllm = |name: &String| {
        let file = name.rsplit('/').next().unwrap_or_default();
        file.to_lowercase().starts_with("vllm")
    };
    match it.asker {
        Asker::Ggml => Some(MeminfoReader::LlamaCpp),
        _ => names.any(is_vllm).then_some(MeminfoReader::Vllm),
    }
}
