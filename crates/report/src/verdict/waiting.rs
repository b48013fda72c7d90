//! The verdict on a job that waits in the queue.

use crate::Report;
use vramcap_core::units::Human;

use super::text::{Span, counted, holder, neighbour};
use super::{Advice, Cause, Verdict};

const MOST_NAMED: usize = 5;

pub fn verdict(report: &Report) -> Option<Verdict> {
    let waiting = report.waiting.as_ref()?;
    let place = match waiting.ahead.len() as u64 {
        0 => "first in the queue".into(),
        ahead => format!("behind {} in the queue", counted(ahead, "job")),
    };
    let ahead = waiting.ahead.iter().take(MOST_NAMED);
    let ahead = ahead.map(|it| {
        format!(
            "{} is ahead of it, and waits for {}.",
            holder(it),
            Human(it.bytes)
        )
    });
    let neighbours = report.devices.iter().flat_map(|it| &it.neighbours);
    let in_the_way = neighbours
        .filter(|it| it.used > 0 || it.reserve > 0)
        .take(MOST_NAMED);
    let mut facts: Vec<String> = ahead.chain(in_the_way.map(neighbour)).collect();
    if facts.is_empty() {
        facts.push(
            "No job of yours under `vramcap run` is in its way; `nvidia-smi` lists other programs."
                .into(),
        );
    }
    if !waiting.waits_for.is_empty() {
        let waits = if report.exit.is_some() {
            "waited"
        } else {
            "waits"
        };
        facts.insert(0, format!("It {waits} for {}.", waiting.waits_for));
    }
    let wish = match waiting.reserve {
        0 => "room".into(),
        bytes => format!("a reserve of {}", Human(bytes)),
    };
    let waited = Span(report.duration_ms);
    let (headline, steps) = match report.exit {
        None => (
            format!("It has waited {waited} for {wish}, and is {place}."),
            vec![Advice::StartsByItself.into()],
        ),
        Some(_) => (
            format!("It ended in the queue after {waited}, while it waited for {wish}."),
            vec![],
        ),
    };
    Some(Verdict {
        cause: Cause::Waiting,
        device: None,
        headline,
        facts,
        steps,
    })
}
