//! When to read a card's list of processes, which stalls every GPU for milliseconds.

use std::time::{Duration, Instant};

/// So many reads may come in quick succession, as while a job starts. Then they are `PAUSE` apart.
const BURST: u32 = 8;
const PAUSE: Duration = Duration::from_millis(500);
/// Between reads while the card changes only as the ledgers say. Two changes can cancel out.
const BUSY_PAUSE: Duration = Duration::from_secs(5);

/// The cheap figures of a card.
#[derive(Clone, Copy, PartialEq)]
pub struct Figures {
    /// None on a card for which NVML has no such figure.
    pub free: Option<u64>,
    /// By the ledgers.
    pub held: u64,
}

impl Figures {
    /// This stays the same while members allocate and free.
    fn sum(self) -> Option<u64> {
        Some(self.free?.saturating_add(self.held))
    }
}

/// The reads of one card.
#[derive(Default)]
pub struct Listings {
    last: Option<Listing>,
    /// When the reads so far would have been over, had each come a pause after the one before.
    paced_until: Option<Instant>,
}

struct Listing {
    at: Instant,
    figures: Figures,
    /// Whether a member held more than it had on record. Then any growth can be a new peak.
    found_growth: bool,
}

impl Listings {
    pub fn is_due(&self, figures: Figures, now: Instant) -> bool {
        let Some(last) = &self.last else {
            return true;
        };
        let has_changed = figures != last.figures;
        if figures.sum() != last.figures.sum() || (has_changed && last.found_growth) {
            return self.paced_until < Some(now + PAUSE * BURST);
        }
        (has_changed || figures.free.is_none()) && now >= last.at + BUSY_PAUSE
    }

    /// `figures` are from before the read, so that a change during it brings another.
    pub fn note(&mut self, figures: Figures, found_growth: bool, at: Instant) {
        self.paced_until = Some(self.paced_until.map_or(at, |it| it.max(at)) + PAUSE);
        self.last = Some(Listing {
            at,
            figures,
            found_growth,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The looks, 20 ms apart for 5 s, at which the list is read.
    fn reads(found_growth: bool, figures: impl Fn(u64) -> (Option<u64>, u64)) -> Vec<u64> {
        let (mut listings, start) = (Listings::default(), Instant::now());
        let mut is_read = |look: &u64| {
            let ((free, held), now) = (figures(*look), start + Duration::from_millis(20 * look));
            let figures = Figures { free, held };
            let is_due = listings.is_due(figures, now);
            is_due.then(|| listings.note(figures, found_growth, now));
            is_due
        };
        (0..=250).filter(|look| is_read(look)).collect()
    }

    #[test]
    fn a_card_that_does_not_change_is_read_once() {
        assert_eq!(reads(true, |_| (Some(900), 100)), [0]);
    }

    #[test]
    fn a_change_that_the_ledgers_do_not_explain_is_read_at_once() {
        assert_eq!(
            reads(false, |look| (Some(900 - look / 99), 9)),
            [0, 99, 198]
        );
    }

    #[test]
    fn a_busy_member_and_a_card_with_no_figure_are_read_seldom() {
        assert_eq!(reads(false, |look| (Some(900 - look), look)), [0, 250]);
        assert_eq!(reads(false, |_| (None, 100)), [0, 250]);
    }

    #[test]
    fn an_allocation_beside_unrecorded_growth_is_read_at_once() {
        let figures = |look: u64| (Some(900 - look / 200), look / 200);
        assert_eq!(reads(true, figures), [0, 200]);
    }

    #[test]
    fn a_desktop_that_never_rests_is_read_twice_a_second() {
        let reads = reads(false, |look| (Some(900 - look), 100));
        assert!(reads.len() <= 25, "{reads:?}");
        assert!(reads.windows(2).all(|it| it[1] - it[0] <= 25), "{reads:?}");
    }
}
