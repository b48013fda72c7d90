//! Where each record lies in a ledger's file. What is in a record is known to its owner alone.
//!
//! All zeroes is the empty state, and every area and block is larger than what it holds. So a field
//! can be added at the end of a record, and an area at the end of a block, as long as 0 means "not
//! known" there. Any other change needs a new [`FORMAT_VERSION`].

use std::ops::Range;

pub const MAGIC: u64 = u64::from_le_bytes(*b"vramcap\0");
pub const FORMAT_VERSION: u64 = 2;
pub const MAX_MEMBERS: usize = 1024;
pub const MAX_CARDS: usize = 32;
pub const MAX_RESERVES: usize = 256;

const KIB: usize = 1024;

/// A part of the file that is repeated `count` times. Its pages are allocated when it is first used,
/// and touching them sooner could raise SIGBUS.
#[derive(Clone, Copy)]
pub struct Block {
    start: usize,
    size: usize,
    count: usize,
}

pub const LEDGER_BLOCK: Block = Block {
    start: 0,
    size: 704 * KIB,
    count: 1,
};
pub const CARD_BLOCKS: Block = LEDGER_BLOCK.followed_by(256 * KIB, MAX_CARDS);
pub const MEMBER_BLOCKS: Block = CARD_BLOCKS.followed_by(12 * KIB, MAX_MEMBERS);
pub const RESERVE_BLOCKS: Block = MEMBER_BLOCKS.followed_by(2 * KIB, MAX_RESERVES);
pub const FILE_SIZE: usize = RESERVE_BLOCKS.end();

// Once in a ledger. The owner of each is named on the right.
pub const HEADER: Area = LEDGER_BLOCK.first(128); // store
pub const SLOTS: Area = HEADER.then(9 * KIB); // store::slots
pub const BUDGET: Area = SLOTS.then(13 * KIB); // store::budget
pub const TOTALS: Area = BUDGET.then_table(64, MAX_CARDS + 1); // ledger::members
pub const MEMBERS: Area = TOTALS.then(128); // ledger::members
pub const CARDS: Area = MEMBERS.then_table(384, MAX_CARDS); // ledger::cards
pub const NAMES: Area = CARDS.then_table(128, 512); // ledger::names
pub const RESERVES: Area = NAMES.then(128); // ledger::reserves
pub const HISTORY: Area = RESERVES.then(256); // history
pub const MARKS: Area = HISTORY.then(64); // history::phases
pub const PHASES: Area = MARKS.then_table(192, 256); // history::phases
pub const REFUSALS: Area = PHASES.then_table(1920, 256); // history::refusals
pub const SECONDS: Area = REFUSALS.then(32 * KIB); // history::refusals
pub const STEPS_ASIDE: Area = SECONDS.then(8 * KIB); // group::queue
pub const TURNS: Area = STEPS_ASIDE.then(64); // ledger::entry

// For each card.
pub const METHODS: Area = CARD_BLOCKS.first(64); // history
pub const LIMITS: Area = METHODS.then(KIB); // history::limits
pub const PEAKS: Area = LIMITS.then(18 * KIB); // history::peak
pub const TIMELINE: Area = PEAKS.then(196 * KIB); // history::timeline
pub const REFUSAL_COUNTS: Area = TIMELINE.then(64); // history::refusals
pub const READING: Area = REFUSAL_COUNTS.then(128); // ledger::page

// For each member. These are cleared when it takes its slot.
pub const MEMBER: Area = MEMBER_BLOCKS.first(4 * KIB + 512); // ledger::members
pub const BID: Area = MEMBER.then(KIB + 128); // ledger::reserves
pub const CONTRIBUTION: Area = BID.then(2 * KIB); // history::peak
pub const ENTRY: Area = CONTRIBUTION.then(4 * KIB); // ledger::entry
pub const PRESENCE: Area = ENTRY.then(192); // ledger::presence

// For each reserve.
pub const RESERVE: Area = RESERVE_BLOCKS.first(1536); // ledger::reserves

impl Block {
    const fn end(self) -> usize {
        self.start + self.size * self.count
    }

    const fn followed_by(self, size: usize, count: usize) -> Self {
        let start = self.end();
        Self { start, size, count }
    }

    const fn first(self, room: usize) -> Area {
        self.area(self.start, room)
    }

    const fn area(self, start: usize, room: usize) -> Area {
        let (stride, count, end) = (self.size, self.count, start + room);
        assert!(end <= self.start + self.size && start.is_multiple_of(8));
        Area {
            block: self,
            start,
            end,
            room,
            stride,
            count,
        }
    }

    /// The bytes of the block with this index.
    pub fn bytes(self, index: usize) -> Range<usize> {
        let start = self.start + index * self.size;
        start..start + self.size
    }
}

/// The place of `count` records of one type.
#[derive(Clone, Copy)]
pub struct Area {
    block: Block,
    start: usize,
    /// Where the next area of the block begins.
    end: usize,
    /// The most that one record can take.
    pub(super) room: usize,
    stride: usize,
    pub count: usize,
}

impl Area {
    /// One record in each block.
    const fn then(self, room: usize) -> Self {
        self.block.area(self.end, room)
    }

    /// Several records side by side, in a block that is not repeated.
    const fn then_table(self, room: usize, count: usize) -> Self {
        assert!(self.block.count == 1);
        Self {
            room,
            stride: room,
            count,
            ..self.then(room * count)
        }
    }

    pub(super) fn offset(self, index: usize) -> usize {
        assert!(index < self.count);
        self.start + index * self.stride
    }
}
