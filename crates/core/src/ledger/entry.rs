//! What a `run` tells the machine's other jobs about its own, in its slot of the root.

use std::cmp::Reverse;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::Member;
use crate::rule::Path;
use crate::standing::{JobId, Want};
use crate::store::layout::MAX_CARDS;
use crate::store::{Text, Word, from_words, record, to_words};

record! {
    struct Stored in ENTRY {
        /// A [`Head`]; all zeroes for a member that has no entry.
        head: [Word; 8],
        wishes_used: Word,
        /// Each is a [`Wish`].
        wishes: [[Word; 14]; MAX_CARDS],
        /// What it waits for, in a word and in a sentence.
        awaited: Text<2>,
        waits_for: Text<40>,
    }
}

record! {
    struct Turns in TURNS {
        /// When one of the root's jobs last started.
        started_us: Word,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Stage {
    /// It asks once, and holds nobody up.
    #[default]
    Asking = 1,
    Waiting,
    /// It waits until there has been room for a while, and holds nobody up.
    Resting,
    Running,
    SteppingAside,
}

/// Whom a waiter holds up on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum HoldsUp {
    #[default]
    Nobody,
    /// Its own budget or limits keep it waiting, so room on the card would not let it in.
    OwnUser,
    Everybody,
}

/// A job's business with one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Wish {
    /// The card's key.
    pub card: u64,
    pub want: Want,
    pub holds_up: HoldsUp,
    /// Other programs hold more of the card than they did earlier in the job's run.
    pub have_others_grown: bool,
    pub spare: [u8; 3],
}

/// The part of an entry that is the same for all cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Head {
    pub id: u64,
    /// When it came, or for a running job when it started.
    pub since_us: u64,
    /// For a run inside another, the id of the preemptible job that it is part of, or 0.
    pub within: u64,
    pub priority: i32,
    /// How many of its cards it needs; 0 for all.
    pub gpus: u8,
    pub stage: Stage,
    pub is_preemptible: bool,
    /// It is a run inside another.
    pub is_nested: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub head: Head,
    /// It has none until it has seen the cards.
    pub wishes: Vec<Wish>,
    /// The rest is not the job's to say.
    pub user: u32,
    pub path: Path,
    /// When a job of its user last started.
    pub turn_us: u64,
    /// Its `run` is stopped, and is passed by until it goes on.
    pub is_silent: bool,
}

impl Entry {
    pub fn id(&self) -> JobId {
        (self.user, self.head.id)
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.head.stage, Stage::Waiting | Stage::Resting)
    }

    pub fn gpus(&self) -> Option<usize> {
        Some(self.head.gpus.into()).filter(|it| *it > 0)
    }

    pub fn wish(&self, card: u64) -> Option<&Wish> {
        self.wishes.iter().find(|it| it.card == card)
    }

    /// The most that it asks for on any card.
    pub fn bytes(&self) -> u64 {
        let each = self.wishes.iter().map(|it| it.want.bytes());
        each.max().unwrap_or(0)
    }

    /// One user's waiters go in the order of this. A job that could be made to step aside for
    /// another comes after it.
    pub fn rank(&self) -> impl Ord + use<> {
        let it = self.head;
        (it.is_preemptible, Reverse(it.priority), it.since_us, it.id)
    }
}

fn write<const WORDS: usize>(words: &[Word; WORDS], value: &impl NoUninit) {
    Word::set_each(words, &to_words::<_, WORDS>(value));
}

fn read<T: CheckedBitPattern, const WORDS: usize>(words: &[Word; WORDS]) -> Option<T> {
    from_words(&words.each_ref().map(Word::get))
}

/// A member's entry.
#[derive(Clone, Copy)]
pub(crate) struct EntryOf<'a>(pub Member<'a>);

impl EntryOf<'_> {
    fn stored(&self) -> &Stored {
        self.0.record()
    }

    pub fn write(self, entry: &Entry) {
        let stored = self.stored();
        let pairs = stored.wishes.iter().zip(&entry.wishes);
        pairs.for_each(|(words, wish)| write(words, wish));
        stored.wishes_used.set(entry.wishes.len() as u64);
        write(&stored.head, &entry.head);
    }

    pub fn head(self) -> Option<Head> {
        read(&self.stored().head)
    }

    pub fn has_wishes(self) -> bool {
        self.stored().wishes_used.get() != 0
    }

    pub fn wishes(self) -> Vec<Wish> {
        let stored = self.stored();
        let used = stored.wishes.iter().take(stored.wishes_used.get() as usize);
        used.filter_map(read).collect()
    }

    /// What the job waits for, in a word and in a sentence.
    pub fn wait(self) -> (String, String) {
        (self.stored().awaited.get(), self.stored().waits_for.get())
    }

    pub fn note_wait(self, awaited: &str, sentence: &str) {
        self.stored().awaited.set(awaited);
        self.stored().waits_for.set(sentence);
    }

    /// When one of the root's jobs last started.
    pub fn turn_us(self) -> u64 {
        self.0.ledger.store.only::<Turns>().started_us.get()
    }

    pub fn note_turn(self, at_us: u64) {
        self.0.ledger.store.only::<Turns>().started_us.set(at_us);
    }
}
