//! What is known of this process's overhead on one card, and what a reading of the card adds.

use vramcap_core::account::Charge;
use vramcap_core::os::now_us;
use vramcap_core::overhead::{
    LAUNCH_ALLOWANCE, Look, Measurements, Occasion, OwnEntry, Processes, Reason, Schedule, Watch,
};
use vramcap_core::units::Kind;
use vramcap_report::OverheadMethod;

use super::reading::Reading;
use crate::policy::device::{Card, ContextId};

/// What NVML's list last said of this process.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    /// Nothing yet, or 0 while the process held nothing.
    Empty,
    Figure,
    /// It has figures, but none that is known to be ours.
    NotFound,
    /// It has no figure for anybody, as on WSL, or there is no list.
    Sizeless,
}

pub(super) struct State {
    pub card: &'static Card,
    pub schedule: Schedule,
    pub watch: Watch,
    pub charge: Charge,
    pub fixed: Option<u64>,
    pub entry: OwnEntry,
    pub measured: Measurements<ContextId>,
    /// A context has come or gone since the last sound reading. Our other threads' blocks may have
    /// been measured as its cost.
    pub is_unconfirmed: bool,
    listing: Listing,
    /// Our blocks at the time of `listing`.
    listed_blocks: u64,
    /// What the card last held beyond the group's blocks.
    unexplained: Option<u64>,
    /// The card's figures have failed to explain our blocks, so they disprove nothing any more.
    has_overflowed: bool,
}

impl AsMut<OwnEntry> for State {
    fn as_mut(&mut self) -> &mut OwnEntry {
        &mut self.entry
    }
}

impl State {
    pub fn new(card: &'static Card, fixed: Option<u64>) -> Self {
        Self {
            card,
            schedule: Schedule::default(),
            watch: Watch::default(),
            charge: Charge::empty(&card.account, Kind::Overhead),
            fixed,
            entry: OwnEntry::default(),
            measured: Measurements::default(),
            is_unconfirmed: false,
            listing: Listing::Empty,
            listed_blocks: 0,
            unexplained: None,
            has_overflowed: false,
        }
    }

    pub fn has_own_figure(&self) -> bool {
        self.listing == Listing::Figure
    }

    fn lacks_figure(&self) -> bool {
        matches!(self.listing, Listing::NotFound | Listing::Sizeless)
    }

    pub fn method(&self) -> Option<OverheadMethod> {
        match (self.fixed, self.has_own_figure()) {
            _ if self.measured.contexts() == 0 => None,
            (Some(_), _) => Some(OverheadMethod::Fixed),
            (None, true) => Some(OverheadMethod::PerProcess),
            (None, false) => Some(OverheadMethod::Measured),
        }
    }

    /// Whether the charge depends on readings of the card.
    pub fn is_automatic(&self) -> bool {
        self.fixed.is_none() && self.measured.contexts() > 0
    }

    /// A list with no figures is tried again with each context, and now and then as the job grows.
    pub fn is_list_of_use(&self, occasion: Occasion) -> bool {
        match occasion {
            _ if self.listing != Listing::Sizeless => true,
            Occasion::Context => true,
            Occasion::Query { .. } => false,
            Occasion::Request { .. } | Occasion::Routine => self.watch.is_stale(now_us()),
        }
    }

    /// Why NVML's list should be read now, if it should.
    pub fn reason_to_list(&mut self, look: &Look, occasion: Occasion) -> Option<Reason> {
        // An entry is told by how it follows our blocks.
        let seeks_entry = self.is_automatic()
            && !(self.has_own_figure() && self.entry.is_certain())
            && self.card.account.by_kind().blocks() != self.listed_blocks;
        self.watch.reason(look, occasion, seeks_entry, now_us())
    }

    /// Takes in a sound reading. `list` is there if NVML was asked, and holds what it answered.
    pub fn learn_from(&mut self, reading: &Reading, list: Option<&Option<Processes>>) {
        self.is_unconfirmed = false;
        self.has_overflowed |= reading.shows_overflow;
        if let Some(bytes) = reading.by_figure {
            // What a figure has disproved must not come back if the figure goes away.
            self.measured.lower_to(bytes);
        }
        if let Some(list) = list {
            self.listing = self.listing_in(list.as_ref(), reading);
            self.listed_blocks = reading.blocks;
        }
        if let Some(Some(list)) = list {
            let has_figure = |(pid, _): &(u32, bool)| list.held_by(*pid).is_some();
            let listing = self.entry.pid().filter(has_figure);
            self.card.account.publish_listing(listing);
        }
        self.unexplained = reading.unexplained.filter(|_| !self.has_overflowed);
        if let Some(room) = self.unexplained.filter(|_| !self.has_own_figure()) {
            self.measured.lower_to(room);
        }
    }

    fn listing_in(&self, list: Option<&Processes>, reading: &Reading) -> Listing {
        let holds_nothing = reading.blocks + self.measured.estimate() == 0;
        let is_listed = |list: &Processes| self.entry.pid().is_some_and(|it| list.has(it.0));
        match list {
            _ if reading.by_figure.is_some() => Listing::Figure,
            // One failed call does not take a figure away.
            None if self.has_own_figure() => Listing::Figure,
            None => Listing::Sizeless,
            Some(list) if list.is_sizeless() => Listing::Sizeless,
            Some(list) if holds_nothing && is_listed(list) => Listing::Empty,
            Some(_) => Listing::NotFound,
        }
    }

    /// Charges NVML's figure if there is a new one, and else the best estimate.
    pub fn update_charge(&mut self, by_figure: Option<u64>, has_code: bool) {
        let estimate = || self.measured.estimate() + self.allowance(has_code);
        let is_estimated = self.method() != Some(OverheadMethod::PerProcess);
        let Some(bytes) = by_figure.or_else(|| is_estimated.then(estimate)) else {
            return;
        };
        self.charge.follow(bytes);
        let account = &self.card.account;
        // With no blocks and no cost, a missing figure says nothing of whether there can be one.
        let is_measured = || self.lacks_figure() && account.by_kind().blocks() + bytes > 0;
        if let Some(method) = self.method()
            && (method != OverheadMethod::Measured || is_measured())
        {
            account.entries().for_each(|it| method.note_on(it));
        }
    }

    /// For what launches take. No hook sees one, and the card's figure cannot tell it from a desktop's
    /// growth. It is never more than the card holds with nobody to answer for it.
    fn allowance(&self, has_code: bool) -> u64 {
        if !(has_code && self.fixed.is_none() && self.lacks_figure()) {
            return 0;
        }
        let most = self.unexplained.unwrap_or(u64::MAX);
        let allowance = LAUNCH_ALLOWANCE * self.measured.contexts() as u64;
        allowance.min(most.saturating_sub(self.measured.estimate()))
    }
}
