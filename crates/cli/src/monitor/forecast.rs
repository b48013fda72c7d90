//! How soon a card's use will reach its limit, if it goes on growing as it has.

use vramcap_core::history::{History, Timeline};
use vramcap_core::ledger::CardEntry;

/// Fewer steps than the first are no trend, and those beyond the second are too old to matter.
const STEPS: std::ops::RangeInclusive<usize> = 3..=9;
/// Growth has stopped once nothing has come for this long, on top of twice its usual pause.
const GRACE_MS: u64 = 1000;

/// In bytes a second. None unless use is growing steadily now.
pub fn rate(card: CardEntry) -> Option<f64> {
    let (timeline, now_ms) = (Timeline(card), History(card.ledger).elapsed_ms());
    let whole_life = || {
        timeline
            .samples()
            .iter()
            .map(|it| (it.until_ms, it.used))
            .collect()
    };
    steady(timeline.recent_growth(), now_ms).or_else(|| steady(whole_life(), now_ms))
}

/// `points` are times and uses, oldest first. Medians leave out the load that a leak follows.
fn steady(points: Vec<(u64, u64)>, now_ms: u64) -> Option<f64> {
    let (_, latest) = *points.last()?;
    // An earlier peak that has since been freed says nothing of this climb.
    let start = points
        .iter()
        .rposition(|(_, used)| *used > latest + latest / 10);
    let mut highs = points[start.map_or(0, |it| it + 1)..].to_vec();
    highs.dedup_by(|later, high| later.1 <= high.1);
    let steps = highs.windows(2).rev().take(*STEPS.end());
    let steps: Vec<_> = steps
        .map(|it| ((it[1].0 - it[0].0) as f64, (it[1].1 - it[0].1) as f64))
        .collect();
    let median = |figure: fn(&(f64, f64)) -> f64| {
        let mut all: Vec<f64> = steps.iter().map(figure).collect();
        all.sort_by(f64::total_cmp);
        all.get(all.len() / 2).copied()
    };
    let since_ms = now_ms.saturating_sub(highs.last()?.0 + GRACE_MS) as f64;
    let is_going_on = STEPS.contains(&steps.len()) && since_ms <= 2.0 * median(|it| it.0)?;
    median(|(ms, bytes)| 1000.0 * bytes / ms).filter(|_| is_going_on)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_climb_that_is_still_going_on_has_a_rate() {
        let by_seconds = |uses: &[u64]| (0..).step_by(1000).zip(uses.iter().copied()).collect();
        for (uses, now_ms, expected) in [
            (&[0, 5000, 5010, 5020, 5030, 5040][..], 5500, Some(10.0)),
            (&[0, 5000, 5010, 5020, 5030, 5040], 9000, None),
            (&[9000, 100, 110, 120, 130], 4000, Some(10.0)),
            (&[100, 200, 300, 300, 300, 300, 300], 6000, None),
            (&[100, 5000], 1000, None),
            (&[], 0, None),
        ] {
            assert_eq!(steady(by_seconds(uses), now_ms), expected, "{uses:?}");
        }
    }
}
