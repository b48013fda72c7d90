//! When to read NVML's list of processes. That takes milliseconds, under a lock over all GPUs.
//!
//! The card's free figure takes microseconds. While it moves only as the ledgers do, the driver has
//! taken nothing unasked, unless a neighbour gave back exactly as much. A few reads guard against that.

use super::ration::Ration;

/// A busy job's list is read at least this often.
const PERIOD_US: u64 = 10_000_000;
/// Reads that find nothing come up to a burst at once, and then at this rate.
const BURST: u64 = 8;
const INTERVAL_US: u64 = 1_000_000;

/// What the ledgers say of one card, over all the members that they know.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Books {
    pub blocks: u64,
    /// With what the last survey found for idle members.
    pub overhead: u64,
    /// With pinned memory. It may or may not lie on the card.
    pub managed: u64,
    /// Claimed by calls in flight, so it may be on the card already.
    pub in_flight: u64,
    /// Moves whenever a member's record does.
    pub version: u64,
}

/// The card's own figure, beside the ledgers'.
#[derive(Clone, Copy)]
pub struct Look {
    pub taken: u64,
    pub books: Books,
}

impl Look {
    /// What other programs hold, and what members hold with no record of it.
    fn unexplained(&self) -> i64 {
        self.taken as i64 - self.books.blocks.saturating_add(self.books.overhead) as i64
    }

    fn is_explained_by(&self, earlier: &Self) -> bool {
        let managed = self.books.managed as i64 - earlier.books.managed as i64;
        [0, managed].contains(&(self.unexplained() - earlier.unexplained()))
    }
}

/// What the figures are wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// A context has come or gone.
    Context,
    /// A request near the ceiling, with the room that it would leave; none if it does not fit.
    Request { spare: Option<u64> },
    /// The program is to be told of its `room`, or a context is about to end.
    Query { room: u64 },
    /// Only the peak depends on them.
    Routine,
}

/// Why the list is read. The last three are rationed apart, so that none can starve another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Needed,
    Periodic,
    MovedAtRequest,
    MovedAtQuery,
    /// The card shows no change, but there is cause to doubt it.
    Doubt,
}

/// How a read went.
#[derive(Clone, Copy)]
pub struct Findings {
    /// The ledgers, with what was found.
    pub books: Books,
    /// Whether the list was asked for at all. With nobody to look up in it, it is not.
    pub was_listed: bool,
    /// Whether this process stood still meanwhile, and whether every other member did.
    pub is_own_settled: bool,
    pub are_others_settled: bool,
}

#[derive(Default)]
pub struct Watch {
    /// At the last read that this process stood still for.
    last: Option<Look>,
    last_us: u64,
    /// The least that has been unexplained since then.
    lowest: i64,
    /// The largest rise in that for which a read has found nothing, halved at each such read since.
    noise: u64,
    /// A request that leaves less room than this is worth a read.
    half_spare: Option<u64>,
    /// The last read missed somebody who was in a call.
    is_incomplete: bool,
    has_new_code: bool,
    at_requests: Ration<BURST, INTERVAL_US>,
    at_queries: Ration<BURST, INTERVAL_US>,
    on_doubt: Ration<BURST, INTERVAL_US>,
}

impl Watch {
    /// A launch is likely to follow.
    pub fn code_was_loaded(&mut self) {
        self.has_new_code = true;
    }

    /// Whether the last read is a period ago.
    pub fn is_stale(&self, now_us: u64) -> bool {
        now_us >= self.last_us + PERIOD_US
    }

    /// Why the list should be read now, if it should. `seeks_entry` says that it might show which
    /// entry is this process's.
    pub fn reason(
        &mut self,
        look: &Look,
        occasion: Occasion,
        seeks_entry: bool,
        now_us: u64,
    ) -> Option<Reason> {
        let Some(last) = self.last.filter(|_| occasion != Occasion::Context) else {
            return Some(Reason::Needed);
        };
        let is_busy = look.books != last.books;
        if is_busy && self.is_stale(now_us) {
            return Some(Reason::Periodic);
        }
        self.lowest = self.lowest.min(look.unexplained());
        let (has_moved, is_owed) = (!look.is_explained_by(&last), self.is_incomplete && is_busy);
        let (spare, when_moved) = match occasion {
            Occasion::Request { spare } => (spare.unwrap_or(0), Reason::MovedAtRequest),
            Occasion::Query { room } => (room, Reason::MovedAtQuery),
            Occasion::Context | Occasion::Routine => (u64::MAX, Reason::MovedAtRequest),
        };
        // However busy the neighbours are, a rise that would not fit if it were ours is looked into.
        let rise = self.rise(look);
        let is_at_stake = (has_moved || is_owed) && rise > spare;
        let has_halved = matches!(occasion, Occasion::Request { spare: Some(_) })
            && self.half_spare.is_none_or(|half| spare < half);
        if is_at_stake || has_halved {
            return Some(Reason::Needed);
        }
        let may_have_launched = self.has_new_code && occasion != Occasion::Routine;
        let is_in_doubt = is_owed || seeks_entry || may_have_launched;
        let reasons = [(has_moved, when_moved), (is_in_doubt, Reason::Doubt)];
        let mut holding = reasons.into_iter().filter(|it| it.0).map(|it| it.1);
        let rationed = holding.find(|it| self.ration(*it).is_some_and(|it| it.has_some(now_us)));
        // Others can only guess at the growth of a member that is in a call, so it finds its own first.
        let stands_out = has_moved && rise > self.noise.saturating_mul(2);
        rationed.or(stands_out.then_some(Reason::Needed))
    }

    fn rise(&self, look: &Look) -> u64 {
        (look.unexplained() - self.lowest).max(0) as u64
    }

    fn ration(&mut self, reason: Reason) -> Option<&mut Ration<BURST, INTERVAL_US>> {
        match reason {
            Reason::Needed | Reason::Periodic => None,
            Reason::MovedAtRequest => Some(&mut self.at_requests),
            Reason::MovedAtQuery => Some(&mut self.at_queries),
            Reason::Doubt => Some(&mut self.on_doubt),
        }
    }

    /// `look` is from before the read, so that what the driver took during it shows at the next.
    pub fn was_read(
        &mut self,
        (look, occasion, reason): (Look, Occasion, Reason),
        found: Findings,
        now_us: u64,
    ) {
        let was_in_vain = found.was_listed && found.books.overhead == look.books.overhead;
        if let Some(ration) = self.ration(reason).filter(|_| was_in_vain) {
            ration.take(now_us);
        }
        if was_in_vain && self.last.is_some() {
            self.noise = self.rise(&look).max(self.noise / 2);
        }
        self.is_incomplete = !(found.is_own_settled && found.are_others_settled);
        if !found.is_own_settled {
            return;
        }
        let books = Books {
            overhead: found.books.overhead,
            version: found.books.version,
            ..look.books
        };
        let last = Look { books, ..look };
        self.lowest = last.unexplained() - books.in_flight as i64;
        (self.last, self.last_us) = (Some(last), now_us);
        self.has_new_code &= matches!(occasion, Occasion::Routine | Occasion::Context);
        let half = match occasion {
            Occasion::Request { spare } => spare.map(|it| it / 2),
            _ => None,
        };
        let earlier = self.half_spare.filter(|_| reason != Reason::Periodic);
        self.half_spare = half.into_iter().chain(earlier).min();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: Occasion = Occasion::Query { room: 1000 };

    fn request(spare: u64) -> Occasion {
        Occasion::Request { spare: Some(spare) }
    }

    /// A card on which `others` is held beside the `blocks`, and where no read finds anything.
    fn reads(watch: &mut Watch, others: u64, blocks: u64, occasion: Occasion, now_us: u64) -> bool {
        let books = Books {
            blocks,
            ..Books::default()
        };
        let taken = others + blocks;
        let look = Look { taken, books };
        let found = Findings {
            books,
            was_listed: true,
            is_own_settled: true,
            are_others_settled: true,
        };
        let reason = watch.reason(&look, occasion, false, now_us);
        reason.inspect(|it| watch.was_read((look, occasion, *it), found, now_us));
        reason.is_some()
    }

    fn started() -> Watch {
        let mut watch = Watch::default();
        assert!(reads(&mut watch, 500, 0, QUERY, 0));
        watch
    }

    #[test]
    fn only_a_busy_job_is_read_as_time_passes() {
        let watch = &mut started();
        assert!(!reads(watch, 500, 0, QUERY, 100 * PERIOD_US));
        assert!(reads(watch, 500, 2, QUERY, 100 * PERIOD_US));
        assert!(!reads(watch, 500, 4, QUERY, 101 * PERIOD_US - 1));
    }

    #[test]
    fn a_fill_is_read_each_time_that_its_room_halves() {
        let watch = &mut started();
        let read = |spare: &u64| reads(watch, 500, 64 - spare, request(*spare), 0);
        let at: Vec<u64> = (0..=64).rev().filter(read).collect();
        assert_eq!(at, [64, 31, 14, 6, 2, 0]);
    }

    #[test]
    fn a_restless_neighbour_is_rationed_until_its_rise_would_not_fit() {
        let watch = &mut started();
        assert!(reads(watch, 500, 0, request(100), 0));
        let read = |step: &u64| reads(watch, 440 + step % 2 * 60, 0, request(100), 0);
        assert_eq!((0..1000).filter(read).count() as u64, BURST);
        assert!(!reads(watch, 540, 0, request(100), 0));
        assert!(reads(watch, 541, 0, request(100), 0));
        assert!(reads(watch, 542, 0, QUERY, 0), "queries have their own");
        assert!(reads(watch, 543, 0, request(100), INTERVAL_US));
    }

    #[test]
    fn a_rise_of_over_twice_the_neighbours_is_read_with_no_ration_left() {
        let watch = &mut started();
        for step in 0..1000 {
            reads(watch, 490 + step % 2 * 10, 0, QUERY, 0);
        }
        let read = |others: &u64| reads(watch, *others, 0, QUERY, 0);
        let at: Vec<u64> = (500..1000).filter(read).collect();
        assert_eq!(at, [511, 554, 641, 816]);
    }
}
