//! One comparison of the card's figures with this process's record.

use std::cell::OnceCell;
use std::sync::Mutex;

use vramcap_core::history::Peaks;
use vramcap_core::overhead::{OwnEntry, Processes};
use vramcap_core::units::{Kind, MIB};

use super::probe::{Probe, listed};
use crate::policy::base::lock;
use crate::policy::device::Card;

/// How far NVML's figures for a process and for the card may disagree.
const TOLERANCE: u64 = 16 * MIB;

/// NVML's list, which is read when it is first wanted and then shared.
pub(super) type LazyList = OnceCell<Option<Processes>>;

pub(super) struct Reading {
    pub blocks: u64,
    /// NVML's figure for this process, less its blocks.
    pub by_figure: Option<u64>,
    /// What the card holds beyond the group's blocks, if that was read.
    pub unexplained: Option<u64>,
    /// Some blocks may not be on the card.
    pub shows_overflow: bool,
}

impl Reading {
    /// None unless our record stood still meanwhile. With no `list`, only the free figure is read.
    /// The state's lock is never held while NVML is asked.
    pub fn take(
        probe: &Probe,
        card: &Card,
        state: &Mutex<impl AsMut<OwnEntry>>,
        list: Option<&LazyList>,
    ) -> Option<Self> {
        let moment = probe.quiet_moment(card)?;
        let is_still = || probe.quiet_moment(card) == Some(moment);
        let list = list.and_then(|it| it.get_or_init(|| listed(card)).as_ref());
        let kinds = card.account.by_kind();
        let (blocks, charged) = (kinds.blocks(), kinds.of(Kind::Overhead));
        if let Some(list) = list {
            is_still().then(|| lock(state).as_mut().observe(list, blocks))?;
        }
        let figure_in = |list: Option<&_>| lock(state).as_mut().figure(list?);
        let figure = figure_in(list);
        let by_figure = figure.map(|figure| figure.saturating_sub(blocks));
        let is_a_rise = by_figure.is_some_and(|bytes| bytes > charged);
        if is_a_rise {
            card.entry.ledger.members().sweep_if_due();
        }
        let (mut unexplained, mut shows_overflow) = (None, false);
        if figure.is_none() || is_a_rise {
            unexplained = probe.unexplained(card).and_then(|it| it.try_into().ok());
            shows_overflow = unexplained.is_none() || Peaks(card.entry).spilled() > 0;
        }
        // Another thread can make a pool shrink just before NVML is read, and grow back just after,
        // with no trace in our record. So a figure that would change the charge is read again.
        let is_confirmed = || {
            by_figure.is_none_or(|bytes| bytes == charged)
                || (figure_in(listed(card).as_ref()) == figure && is_still())
        };
        (is_still() && is_confirmed()).then_some(Self {
            blocks,
            by_figure,
            unexplained,
            shows_overflow,
        })
    }

    /// An entry that holds more than the card has to explain is some other member's.
    pub fn is_possible(&self) -> bool {
        let both = self.by_figure.zip(self.unexplained);
        both.is_none_or(|(ours, all)| ours <= all + TOLERANCE)
    }
}
