//! The second half of a ledger, in a file of its own: all that the group's own file has no room for.
//!
//! That file's layout is fixed, so that members of any release can share a group. Some of them know
//! of no annex, so an entry here says which entry there it belongs to. All zeroes is empty.

use std::mem::offset_of;
use std::ops::Range;

use super::layout::{Label, MAX_CARDS, MAX_MEMBERS, PEAK_HOLDERS, Text, Word, element};
use super::tree::MAX_DEPTH;
use crate::os::Shareable;

/// A change to this layout needs a new name.
pub const FILE_NAME: &str = "annex-1";
pub const PERIODS: usize = 128;

#[repr(C)]
pub struct Annex {
    pub cards: [Card; MAX_CARDS],
    /// Nonzero once a member has shown spill as part of the card.
    pub shows_spill: Word,
    /// A hash of each warning that some member has given already.
    pub said: [Word; 16],
    /// When a waiting job last swept the root, on behalf of them all.
    pub swept_us: Word,
    /// No promise from this index on has ever been used.
    pub promises_used: Word,
    pub phases: [Phase; 256],
    pub refusals: [Refusal; 256],
    // From here on, pages are allocated when their entry is first used.
    /// In the root's ledger alone.
    pub promises: [Promise; 256],
    /// For each card, and each entry of its `peaks`.
    pub peak_labels: [[[Label; PEAK_HOLDERS]; 8]; MAX_CARDS],
    pub slots: [Slot; MAX_MEMBERS],
}

#[allow(unsafe_code)]
// SAFETY: every field is made of `Word`s.
unsafe impl Shareable for Annex {}

impl Annex {
    pub const HEADER: Range<usize> = 0..offset_of!(Annex, promises);

    pub fn promise_bytes(index: usize) -> Range<usize> {
        element::<Promise>(offset_of!(Annex, promises), index)
    }

    pub fn label_bytes(card: usize) -> Range<usize> {
        element::<[[Label; PEAK_HOLDERS]; 8]>(offset_of!(Annex, peak_labels), card)
    }

    pub fn slot_bytes(index: usize) -> Range<usize> {
        element::<Slot>(offset_of!(Annex, slots), index)
    }
}

/// A figure that may be unknown.
#[repr(transparent)]
pub struct Maybe(Word);

impl Maybe {
    pub fn get(&self) -> Option<u64> {
        self.0.get().checked_sub(1)
    }

    pub fn set(&self, figure: Option<u64>) {
        self.0.set(figure.map_or(0, |it| it.saturating_add(1)));
    }
}

#[repr(C)]
pub struct Card {
    /// What programs outside the group held when its newest member first looked.
    pub others: Maybe,
    pub reserve: Word,
    /// What the levels above come to: limit, headroom, advertise and spill.
    pub above: [Maybe; 4],
    pub first_look_ms: Maybe,
    /// The free figure that a member was last shown.
    pub last_free: Maybe,
    /// Until when one member is finding out what a context costs.
    pub measuring_until_us: Word,
    pub limits_begun: Word,
    /// When, the ceiling, and the total.
    pub limits: [[Word; 3]; 32],
}

#[repr(C)]
pub struct Phase {
    /// One more than the number of the mark that this belongs to.
    pub number: Word,
    pub name: Text<15>,
    pub peak: Word,
}

#[repr(C)]
pub struct Refusal {
    /// The `last_us` of the refusal that this belongs to.
    pub last_us: Word,
    pub label: Label,
    pub phase: Text<15>,
    pub kind: Maybe,
    pub can_spill: Word,
    pub budget_level: Maybe,
    pub budget_name: Text<16>,
    pub budget_limit: Word,
    pub budget_used: Word,
    pub grower_label: Label,
    pub grower_pid: Word,
    pub grower_bytes: Word,
}

#[repr(C)]
pub struct Promise {
    /// The group's id; 0 while the entry is free.
    pub group: Word,
    /// The same, once `bytes` no longer holds an earlier group's.
    pub ready: Word,
    pub bytes: [Maybe; MAX_CARDS],
}

#[repr(C)]
pub struct Slot {
    /// The `owner` of the slot that this belongs to.
    pub owner: Word,
    /// By how much the member has raised the group's peak, in each period of the group's life.
    pub raised: [Word; PERIODS],
    // The rest is used in the root's ledger alone.
    pub path: [Word; MAX_DEPTH],
    /// The reserve that it asks for, on each card.
    pub wanted: [Word; MAX_CARDS],
    pub is_claiming: Word,
    /// When it last showed that it is still waiting; 0 if it is not in the queue.
    pub waiting_us: Word,
    /// The id of the group in which it waits for room; 0 for the root.
    pub waits_in: Word,
}
