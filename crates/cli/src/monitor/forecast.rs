//! How fast a living group's use of a card is growing.

use vramcap_core::history::{History, Timeline};
use vramcap_core::ledger::CardEntry;
use vramcap_report::growth::{self, Point};

/// In bytes a second. None unless use is growing steadily now.
pub fn rate(card: CardEntry) -> Option<f64> {
    let timeline = Timeline(card);
    let (lately, samples) = (timeline.recent_growth(), timeline.samples());
    // Read last, so that no point lies after it.
    let now_ms = History(card.ledger).elapsed_ms();
    let whole_life = samples.iter().map(|it| (it.until_ms.min(now_ms), it.used));
    let climb = |points: Vec<(u64, u64)>| {
        let point = |(at_ms, bytes)| Point {
            at_ms: at_ms as f64,
            bytes,
        };
        growth::climb(
            &points.into_iter().map(point).collect::<Vec<_>>(),
            now_ms as f64,
        )
    };
    let found = climb(lately).or_else(|| climb(whole_life.collect()))?;
    Some(found.bytes_a_second())
}
