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
pub(crate) use refusals::OwnedLevel;
pub use refusals::{LONGEST_WINDOW_S, RECOVERY_US, Refusal, RefusalId, Refusals, Weighing, Work};
pub use snapshot::Snapshot;
pub use timeline::Timeline;

use crate::ledger::{CardEntry, Ledger, Member};
use crate::store::{Word, key_of, record};
use records::{Holder, OverheadMethod};

record! {
    struct Stored in HISTORY {
        /// Nonzero once anyone has asked for a report.
        reporting: Word,
        /// Nonzero once a member has shown spill as part of the card.
        shows_spill: Word,
        /// A hash of each warning that some member has given already.
        said: [Word; 16],
    }
}

record! {
    struct Methods in METHODS {
        /// One bit for each way in which a member has come by its overhead on the card.
        bits: Word,
    }
}

/// What concerns a ledger as a whole.
#[derive(Clone, Copy)]
pub struct History<'a>(pub &'a Ledger);

impl<'a> History<'a> {
    fn stored(self) -> &'a Stored {
        self.0.store.only()
    }

    /// From now on, members note who asked and follow use over time.
    pub fn start_reporting(self) {
        self.stored().reporting.set(1);
    }

    pub fn is_reporting(self) -> bool {
        self.stored().reporting.get() != 0
    }

    pub fn started_unix_ms(self) -> u64 {
        self.0.store.started_unix_ms()
    }

    pub fn elapsed_ms(self) -> u64 {
        self.elapsed_us() / 1000
    }

    fn elapsed_us(self) -> u64 {
        self.0.store.elapsed_us()
    }

    pub fn note_spill_is_shown(self) {
        self.stored().shows_spill.set(1);
    }

    pub fn shows_spill(self) -> bool {
        self.stored().shows_spill.get() != 0
    }

    /// Whether no member has given this warning before.
    pub fn is_first_to_say(self, warning: &str) -> bool {
        let key = key_of(warning.bytes());
        for entry in &self.stored().said {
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
        let methods = &card.record::<Methods>().bits.0;
        methods.fetch_or(1 << self as u8, std::sync::atomic::Ordering::Relaxed);
    }

    pub fn noted_on(card: CardEntry) -> Vec<Self> {
        let is_noted = |it: &Self| card.record::<Methods>().bits.get() & (1 << *it as u8) != 0;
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
