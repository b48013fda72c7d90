//! What a ledger remembers: peaks, the timeline, phases, limits over time and refusals.
//!
//! Admission never reads any of it.

mod limits;
mod peak;
mod phases;
pub mod records;
mod refusals;
mod snapshot;
mod timeline;

pub use limits::LimitHistory;
pub use peak::{Peaks, grower};
pub use phases::Phases;
pub use refusals::{LONGEST_WINDOW_S, RECOVERY_US, Refusal, RefusalId, Refusals, Work};
pub use snapshot::Snapshot;
pub use timeline::Timeline;

use crate::ledger::{CardEntry, Ledger, Member};
use crate::os;
use crate::store::key_of;
use records::{Holder, OverheadMethod};

/// What concerns a ledger as a whole.
#[derive(Clone, Copy)]
pub struct History<'a>(pub &'a Ledger);

impl History<'_> {
    /// From now on, members note who asked and follow use over time.
    pub fn start_reporting(self) {
        self.0.store.state.reporting.set(1);
    }

    pub fn is_reporting(self) -> bool {
        self.0.store.state.reporting.get() != 0
    }

    pub fn started_unix_ms(self) -> u64 {
        self.0.store.state.started_unix_ms.get()
    }

    pub fn elapsed_ms(self) -> u64 {
        self.elapsed_us() / 1000
    }

    fn elapsed_us(self) -> u64 {
        os::now_us().saturating_sub(self.0.store.state.started_us.get())
    }

    pub fn note_spill_is_shown(self) {
        self.0.store.annex.shows_spill.set(1);
    }

    pub fn shows_spill(self) -> bool {
        self.0.store.annex.shows_spill.get() != 0
    }

    /// Whether no member has given this warning before.
    pub fn is_first_to_say(self, warning: &str) -> bool {
        let key = key_of(warning.bytes());
        for entry in &self.0.store.annex.said {
            let is_new = entry.compare_and_swap(0, key);
            if entry.get() == key {
                return is_new;
            }
        }
        true
    }
}

impl OverheadMethod {
    /// Notes that a member has come by its overhead on the card in this way.
    pub fn note_on(self, card: CardEntry) {
        let methods = &card.stored().overhead_methods.0;
        methods.fetch_or(1 << self as u8, std::sync::atomic::Ordering::Relaxed);
    }

    pub fn noted_on(card: CardEntry) -> Vec<Self> {
        let is_noted = |it: &Self| card.stored().overhead_methods.get() & (1 << *it as u8) != 0;
        let all = [Self::PerProcess, Self::Measured, Self::Fixed];
        all.into_iter().filter(is_noted).collect()
    }
}

impl Holder {
    pub fn of(member: Member, bytes: u64) -> Self {
        Self {
            name: member.name(),
            pid: Some(member.pid()),
            label: Some(member.label()),
            bytes,
        }
    }
}
