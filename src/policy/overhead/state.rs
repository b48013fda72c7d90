//! What is known of this process's overhead on one card, and what a reading of the card adds.

use vramcap_core::account::Charge;
use vramcap_core::overhead::{Measurements, OwnEntry, Processes, Schedule};
use vramcap_core::units::Kind;
use vramcap_report::OverheadMethod;

use crate::policy::device::{Card, ContextId};

pub(super) struct State {
    pub card: &'static Card,
    pub schedule: Schedule,
    pub charge: Charge,
    pub fixed: Option<u64>,
    pub entry: OwnEntry,
    pub has_own_figure: bool,
    pub measured: Measurements<ContextId>,
    /// The card's figures have failed to explain our blocks, so they disprove nothing any more.
    pub has_overflowed: bool,
    /// A context has come or gone since the last sound reading. Our other threads' blocks may have
    /// been measured as its cost.
    pub is_unconfirmed: bool,
}

pub(super) struct Reading {
    /// Whether the figures can be compared with our record, which stood still meanwhile.
    pub is_sound: bool,
    pub list: Option<Processes>,
    /// NVML's figure for this process, less its blocks.
    pub by_figure: Option<u64>,
    /// What the card holds beyond the group's blocks, if that was read.
    pub unexplained: Option<u64>,
}

impl State {
    pub fn new(card: &'static Card, fixed: Option<u64>) -> Self {
        Self {
            card,
            schedule: Schedule::default(),
            charge: Charge::empty(&card.account, Kind::Overhead),
            fixed,
            entry: OwnEntry::default(),
            has_own_figure: false,
            measured: Measurements::default(),
            has_overflowed: false,
            is_unconfirmed: false,
        }
    }

    pub fn method(&self) -> Option<OverheadMethod> {
        match (self.fixed, self.has_own_figure) {
            _ if self.measured.contexts() == 0 => None,
            (Some(_), _) => Some(OverheadMethod::Fixed),
            (None, true) => Some(OverheadMethod::PerProcess),
            (None, false) => Some(OverheadMethod::Measured),
        }
    }

    /// What to charge by the measurements. None where NVML's last figure is better than that.
    pub fn estimate(&self) -> Option<u64> {
        (self.method() != Some(OverheadMethod::PerProcess)).then(|| self.measured.estimate())
    }

    /// What to charge after a sound reading; none to leave the charge as it is.
    pub fn learn_from(&mut self, reading: &Reading) -> Option<u64> {
        self.is_unconfirmed = false;
        if let Some(list) = &reading.list {
            self.has_own_figure = reading.by_figure.is_some();
            let has_figure = |(pid, _): &(u32, bool)| list.held_by(*pid).is_some();
            let listing = self.entry.pid().filter(has_figure);
            self.card.account.publish_listing(listing);
        }
        let is_measured = !self.has_own_figure && !self.has_overflowed;
        if let Some(room) = reading.unexplained.filter(|_| is_measured) {
            self.measured.lower_to(room);
        }
        reading.by_figure.or_else(|| self.estimate())
    }
}
