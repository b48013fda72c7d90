//! What a job waits for, in words.

use std::time::Duration;

use vramcap_core::group::{Ask, Bid, ReserveError, Stage};
use vramcap_core::units::Human;

use super::QueuedJob;
use crate::queue::plan::Decision;

/// How long the room must have been back, after other programs took it.
pub const ROOM_LASTS: Duration = Duration::from_secs(10);

impl QueuedJob<'_> {
    /// What the job waits for, in a word and in the rest of a sentence.
    pub(super) fn describe(&mut self, asks: &[Ask], decision: &Decision) -> (&'static str, String) {
        let wish = self.wish(asks);
        let jobs = |count| format!("{count} {}", if count == 1 { "job is" } else { "jobs are" });
        match decision {
            Decision::Behind(count) => {
                let why = format!("{wish}: {} ahead in the queue", jobs(*count));
                ("earlier_jobs", why)
            }
            Decision::MakingWay(count) => {
                let why = format!("{wish}: {} stepping aside", jobs(*count));
                ("step_aside", why)
            }
            Decision::Start(_) if self.entry.stage == Stage::Resting => {
                let why = format!("{wish}: there is room, which must last {ROOM_LASTS:?}");
                ("steady_room", why)
            }
            Decision::HeldByOthers(cards) => {
                let why = self.lack(asks, cards) + ", and only other programs can make more";
                ("other_programs", why)
            }
            Decision::NoRoom(cards) | Decision::Start(cards) => ("room", self.lack(asks, cards)),
            _ => ("room", wish),
        }
    }

    fn wish(&self, asks: &[Ask]) -> String {
        let largest = asks.iter().max_by_key(|it| it.bytes);
        match (largest.filter(|it| it.bytes > 0), self.entry.gpus) {
            (Some(ask), Some(count)) => {
                format!("a reserve of {} on {count} of the cards", Human(ask.bytes))
            }
            (Some(ask), None) => ask.to_string(),
            (None, _) => "as much room as it had".into(),
        }
    }

    /// The wish, and what `cards` lack for it.
    fn lack(&mut self, asks: &[Ask], cards: &[usize]) -> String {
        let wish = self.wish(asks);
        if self.entry.gpus.is_some() {
            return format!("{wish}: too few have the room");
        }
        match self.check(&self.on(asks, cards)) {
            Err(why) => why.to_string(),
            // The plan counts the reserves of jobs that are about to start, and the rule does not.
            Ok(()) => format!("{wish}: other jobs hold the room, or are about to take it"),
        }
    }

    fn check(&mut self, asks: &[Ask]) -> Result<(), ReserveError> {
        let bid = Bid::new(self.chain, &self.chain.budgets()?, asks)?;
        bid.check(|card| self.readings.as_mut()?.within_reach(card))
    }
}
