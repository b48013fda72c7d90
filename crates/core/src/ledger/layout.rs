//! The ledger as it lies in memory and in a group's file. All zeroes is the empty state.
//!
//! Everything is an atomic word, because any member may stop or die between two instructions.
//! A change to this layout needs a new [`FORMAT_VERSION`].

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use crate::os::Shareable;

pub const MAGIC: u64 = u64::from_le_bytes(*b"vramcap\0");
pub const FORMAT_VERSION: u64 = 1;
pub const MAX_MEMBERS: usize = 1024;
pub const MAX_CARDS: usize = 32;
/// The account after the cards' holds spilled bytes.
pub const HOST: usize = MAX_CARDS;
pub const TIMELINE_BUCKETS: usize = 2048;
pub const HEALTH_SECONDS: usize = 4096;
pub const KINDS: usize = 7;
pub const PEAK_HOLDERS: usize = 16;

/// One value in shared memory. What is stored before it is visible to whoever reads it.
#[repr(transparent)]
pub struct Word(pub AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// For words that no decision rests on, where a full barrier would be a waste.
    fn write(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// Returns the value from before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, SeqCst)
    }

    pub fn shift(&self, by: i64) {
        self.add(by as u64);
    }

    /// Whether `value` is a new highest.
    pub fn raise(&self, value: u64) -> bool {
        value > self.get() && self.0.fetch_max(value, SeqCst) < value
    }

    /// Whether the word holds `key`, which it is given if it was 0.
    pub fn claim(&self, key: u64) -> bool {
        (self.get() == 0 && self.swap(0, key)) || self.get() == key
    }

    /// Whether the word still held `from`.
    pub fn swap(&self, from: u64, to: u64) -> bool {
        self.0.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }
}

/// Text of up to `8 * WORDS` bytes, ended by a NUL where it is shorter.
#[repr(C)]
pub struct Text<const WORDS: usize>([Word; WORDS]);

impl<const WORDS: usize> Text<WORDS> {
    pub const CAPACITY: usize = 8 * WORDS;

    pub fn set(&self, text: &str) {
        let mut bytes = text.bytes();
        for word in &self.0 {
            word.write(u64::from_le_bytes(std::array::from_fn(|_| {
                bytes.next().unwrap_or(0)
            })));
        }
    }

    pub fn get(&self) -> String {
        let bytes = self.0.iter().flat_map(|word| word.get().to_le_bytes());
        String::from_utf8_lossy(&bytes.take_while(|byte| *byte != 0).collect::<Vec<_>>()).into()
    }
}

pub type BudgetText = Text<512>;
pub type Label = Text<{ crate::label::MAX_BYTES / 8 }>;

#[repr(C)]
pub struct State {
    pub magic: Word,
    pub version: Word,
    /// Counts out tickets until the group is closed.
    pub door: Word,
    pub started_us: Word,
    pub started_unix_ms: Word,
    /// Nonzero once anyone has asked for a report.
    pub reporting: Word,
    /// How many processes have ever joined.
    pub joined: Word,
    /// No slot from this index on has ever been used.
    pub slots_used: Word,
    /// Selects one of `budgets`; the other is where the next change is written.
    pub generation: Word,
    pub founding_budget: BudgetText,
    pub budgets: [BudgetText; 2],
    pub totals: [Total; MAX_CARDS + 1],
    pub cards: [Card; MAX_CARDS],
    pub names: [Name; 512],
    pub phases_begun: Word,
    pub phases: [Phase; 256],
    pub refusals: [Refusal; 256],
    /// Unrecovered refusals in each recent second.
    pub seconds: [Word; HEALTH_SECONDS],
    // From here on, pages are allocated when their slot or card is first used.
    pub slots: [Slot; MAX_MEMBERS],
    pub histories: [History; MAX_CARDS],
}

#[allow(unsafe_code)]
// SAFETY: every field is made of `Word`s.
unsafe impl Shareable for State {}

impl State {
    pub const HEADER: Range<usize> = 0..offset_of!(State, slots);

    pub fn slot_bytes(index: usize) -> Range<usize> {
        element::<Slot>(offset_of!(State, slots), index)
    }

    pub fn history_bytes(card: usize) -> Range<usize> {
        element::<History>(offset_of!(State, histories), card)
    }
}

pub(super) fn element<T>(array: usize, index: usize) -> Range<usize> {
    let start = array + index * size_of::<T>();
    start..start + size_of::<T>()
}

/// A cache of the members' sum, on a cache line of its own.
#[repr(C, align(64))]
pub struct Total(pub Word);

#[repr(C, align(64))]
pub struct Card {
    /// A hash of the UUID; 0 while the entry is free.
    pub key: Word,
    /// Written last: 0 until the entry is complete.
    pub real_total: Word,
    pub index: Word,
    pub uuid: Text<6>,
    pub name: Text<12>,
    /// One more than what others held at the first look; 0 before it.
    pub others: Word,
    /// The highest use, above the index of the entry in `History::peaks` that describes it.
    pub peak: Word,
    /// The highest use since a program last reset it.
    pub recent_peak: Word,
    pub peaks_begun: Word,
    pub spilled_peak: Word,
    pub refusals: Word,
    pub largest_refused: Word,
    /// One bit for each way in which a member has come by its overhead.
    pub overhead_methods: Word,
    /// Moves whenever a member begins or finishes making a context.
    pub context_events: Word,
    /// One more than the least that a context has been measured to cost; 0 before any was.
    pub context_cost: Word,
}

#[repr(C)]
pub struct Name {
    pub key: Word,
    pub text: Text<15>,
}

#[repr(C)]
pub struct Phase {
    pub at_ms: Word,
    pub pid: Word,
    pub name: Word,
}

#[repr(C)]
pub struct Refusal {
    pub key: Word,
    pub card: Word,
    pub size: Word,
    pub caller: Word,
    pub refuser: Word,
    pub code: Word,
    pub count: Word,
    pub recovered: Word,
    pub first_ms: Word,
    // The rest is the state at the latest refusal of the kind.
    pub last_us: Word,
    pub pid: Word,
    pub process: Word,
    pub phase: Word,
    pub limit: Word,
    pub total: Word,
    pub used: Word,
    /// One more than the figure; 0 where it is not known.
    pub real_free: Word,
    pub kinds: [Word; KINDS],
}

/// What one member holds. Only that member writes it.
#[repr(C, align(4096))]
pub struct Slot {
    /// The member's ticket, above a bit that is set once the slot is ready; 0 when it is free.
    pub owner: Word,
    pub pid: Word,
    pub name: Word,
    pub holdings: [Holding; MAX_CARDS + 1],
    /// A card and a library's name, and the bytes that it asked for there.
    pub libraries: [[Word; 2]; 48],
    /// The `owner` that `label` is of. A member of the first release leaves both as it finds them.
    pub labelled: Word,
    pub label: Label,
}

/// The key of an entry in [`Slot::libraries`].
pub fn library_key(card: usize, name: u16) -> u64 {
    ((card as u64) << 16) | u64::from(name)
}

#[repr(C)]
pub struct Holding {
    /// Everything charged, calls in flight included. The truth that admission rests on.
    pub held: Word,
    /// The part of `held` that the driver has granted and not been asked to take back.
    pub kinds: [Word; KINDS],
    /// The part of `held` that the driver's free figure may not show yet.
    pub arriving: Word,
    pub spilled: Word,
    pub contexts: Word,
    pub contexts_starting: Word,
}

#[repr(C, align(4096))]
pub struct History {
    pub peaks: [Peak; 8],
    pub timeline: [Bucket; TIMELINE_BUCKETS],
}

#[repr(C)]
pub struct Peak {
    pub at_ms: Word,
    pub kinds: [Word; KINDS],
    /// Bytes, pid and name, largest first.
    pub processes: [[Word; 3]; PEAK_HOLDERS],
    /// Bytes and name, largest first.
    pub libraries: [[Word; 2]; PEAK_HOLDERS],
}

#[repr(C)]
pub struct Bucket {
    /// One more than the highest use; 0 if nothing happened in this stretch.
    pub highest: Word,
    /// One more than the latest use; 0 if it was not followed.
    pub latest: Word,
    pub kinds: [Word; KINDS],
}

const _: () = assert!(size_of::<Slot>() == 4096);
