//! The values that records are made of. Each is atomic, because any member may stop or die
//! between two instructions.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{CheckedBitPattern, NoUninit};

use super::record;
use crate::os::Shareable;
use crate::units::{ByKind, Kind};

/// That of every access to a word. So all members see them in one order, on any processor.
pub const ORDERING: Ordering = Ordering::SeqCst;

/// One value in shared memory. What is stored before it is visible to whoever reads it.
#[repr(transparent)]
pub struct Word(pub AtomicU64);

#[allow(unsafe_code)]
// SAFETY: it is an atomic.
unsafe impl Shareable for Word {}

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(ORDERING)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, ORDERING);
    }

    /// Returns the value from before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, ORDERING)
    }

    pub fn shift(&self, by: i64) {
        self.add(by as u64);
    }

    /// Whether `value` is a new highest.
    pub fn raise(&self, value: u64) -> bool {
        value > self.get() && self.0.fetch_max(value, ORDERING) < value
    }

    /// Whether the word holds `key`, which it is given if it was 0.
    pub fn fill_with(&self, key: u64) -> bool {
        (self.get() == 0 && self.compare_and_swap(0, key)) || self.get() == key
    }

    /// Whether the word still held `from`.
    pub fn compare_and_swap(&self, from: u64, to: u64) -> bool {
        self.0
            .compare_exchange(from, to, ORDERING, ORDERING)
            .is_ok()
    }

    pub fn set_each<'a>(words: impl IntoIterator<Item = &'a Word>, values: &[u64]) {
        let values = values.iter().chain(std::iter::repeat(&0));
        let pairs = words.into_iter().zip(values);
        pairs.for_each(|(word, value)| word.set(*value));
    }
}

/// A plain value as words, with zeroes after it.
pub fn to_words<T: NoUninit, const WORDS: usize>(value: &T) -> [u64; WORDS] {
    const { assert!(size_of::<T>() <= WORDS * size_of::<u64>()) };
    let mut words = [0; WORDS];
    bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(value));
    words
}

/// None if the words are no valid value.
pub fn from_words<T: CheckedBitPattern>(words: &[u64]) -> Option<T> {
    let bytes = bytemuck::cast_slice(words).get(..size_of::<T>())?;
    bytemuck::checked::try_pod_read_unaligned(bytes).ok()
}

record! {
    /// A figure that may be unknown. It is stored as one more than itself.
    pub struct Maybe {
        word: Word,
    }
}

impl Maybe {
    pub fn get(&self) -> Option<u64> {
        self.word.get().checked_sub(1)
    }

    pub fn set(&self, figure: Option<u64>) {
        self.word.set(figure.map_or(0, |it| it.saturating_add(1)));
    }

    /// Whether `figure` is a new highest.
    pub fn raise(&self, figure: u64) -> bool {
        self.word.raise(figure.saturating_add(1))
    }
}

/// More than there are, so that a new kind of memory does not move what follows.
const ROOM_FOR_KINDS: usize = 10;
const _: () = assert!(Kind::ALL.len() <= ROOM_FOR_KINDS);

record! {
    /// Bytes of each kind.
    pub struct Kinds {
        words: [Word; ROOM_FOR_KINDS],
    }
}

impl Kinds {
    pub fn get(&self) -> ByKind {
        ByKind(std::array::from_fn(|kind| self.words[kind].get()))
    }

    pub fn set(&self, bytes: ByKind) {
        Word::set_each(&self.words, &bytes.0);
    }

    pub fn shift(&self, kind: Kind, by: i64) {
        self.words[kind as usize].shift(by);
    }
}

pub type LabelText = Text<{ crate::units::Label::MAX_BYTES / 8 }>;

/// Text of up to `8 * WORDS` bytes, ended by a NUL where it is shorter.
#[repr(C)]
pub struct Text<const WORDS: usize>([Word; WORDS]);

#[allow(unsafe_code)]
// SAFETY: it is made of `Word`s.
unsafe impl<const WORDS: usize> Shareable for Text<WORDS> {}

impl<const WORDS: usize> Text<WORDS> {
    pub const CAPACITY: usize = 8 * WORDS;

    pub fn set(&self, text: &str) {
        let mut bytes = text.bytes();
        for word in &self.0 {
            let eight = std::array::from_fn(|_| bytes.next().unwrap_or(0));
            word.set(u64::from_le_bytes(eight));
        }
    }

    pub fn get(&self) -> String {
        let bytes = self.0.iter().flat_map(|word| word.get().to_le_bytes());
        String::from_utf8_lossy(&bytes.take_while(|byte| *byte != 0).collect::<Vec<_>>()).into()
    }
}

/// A key for a stored table that is the same in every build, and never 0 (FNV-1a).
pub fn key_of(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step).max(1)
}
