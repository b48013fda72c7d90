//! The memory that processes share, and the lock-free protocol that changes it.
//!
//! A slot's holding is `taken - given`. Both only ever rise, so a late or repeated write is
//! harmless. Giving back is one addition. Taking must be decided against the sum of all slots, so
//! it is ordered: a process writes its intent in its own slot, and commits it by swapping
//! `last_grant`, which fails if anyone has taken memory since it summed. Whoever comes next
//! finishes applying the committed intent, so its owner may stop or die at any point.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{MAX_CARDS, Model};

pub(crate) const MAX_PROCESSES: usize = 2048;
/// Device memory per card, managed memory per card, and the host.
pub(crate) const ACCOUNTS: usize = 2 * MAX_CARDS + 1;
/// One per card, and the host's.
const PEAKS: usize = MAX_CARDS + 1;
const MAGIC: u64 = u64::from_le_bytes(*b"vcsim\0\0\x04");

/// Everything that is shared. All zeroes is an empty state.
#[repr(C)]
pub struct State {
    magic: AtomicU64,
    pub(crate) desktop: [AtomicU64; MAX_CARDS],
    pub(crate) peaks: [AtomicU64; PEAKS],
    pub(crate) tickets: AtomicU64,
    /// When everybody in a crowd was last probed, in microseconds since 1970.
    pub(crate) last_sweep: AtomicU64,
    /// When the lock over all GPUs will be free, in the same unit.
    pub(crate) locked_until_us: AtomicU64,
    slots_in_use: AtomicU64,
    /// The sequence number of the latest grant, times `MAX_PROCESSES`, plus its slot.
    last_grant: AtomicU64,
    slots: [Slot; MAX_PROCESSES],
}

#[repr(C)]
pub(crate) struct Slot {
    /// The owner's ticket, which never repeats; 0 when vacant.
    pub owner: AtomicU64,
    /// The owner's pid in the high half, and a bit per card on which it has a context.
    pub presence: AtomicU64,
    /// The owner's PID namespace.
    pub namespace: AtomicU64,
    /// By parity of the sequence number: the next is written while the last may still be read.
    intents: [[AtomicU64; 4]; 2],
    taken: [AtomicU64; ACCOUNTS],
    given: [AtomicU64; ACCOUNTS],
}

/// A request that fits, ready to be committed.
pub(crate) struct Grant {
    pub account: usize,
    pub bytes: u64,
    pub peak: usize,
    pub peak_value: u64,
}

impl Slot {
    pub fn held(&self, account: usize) -> u64 {
        self.taken[account]
            .load(SeqCst)
            .saturating_sub(self.given[account].load(SeqCst))
    }

    pub fn give_back(&self, account: usize, bytes: u64) {
        self.given[account].fetch_add(bytes, SeqCst);
    }
}

impl State {
    /// A state that only this process sees.
    pub(crate) fn private(cards: &[Model]) -> io::Result<&'static Self> {
        let state = Self::map(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
        for (desktop, card) in state.desktop.iter().zip(cards) {
            desktop.store(card.desktop, SeqCst);
        }
        Ok(state)
    }

    /// The state in the file at `path`, which is made if it is missing.
    pub(crate) fn shared(path: &Path, cards: &[Model]) -> io::Result<(&'static Self, File)> {
        if !path.exists() {
            Self::publish(path, cards)?;
        }
        let file = File::options().read(true).write(true).open(path)?;
        if file.metadata()?.len() == size_of::<Self>() as u64 {
            let state = Self::map(libc::MAP_SHARED, file.as_raw_fd())?;
            if state.magic.load(SeqCst) == MAGIC {
                return Ok((state, file));
            }
        }
        Err(io::Error::other(
            "its state file is damaged, or from another version",
        ))
    }

    /// The file appears under its name complete or not at all, so nobody waits for its maker.
    fn publish(path: &Path, cards: &[Model]) -> io::Result<()> {
        let mut unique = 0u64;
        // SAFETY: the buffer is 8 writable bytes.
        unsafe { libc::getrandom((&raw mut unique).cast(), 8, 0) };
        let draft = path.with_extension(format!("{unique:x}"));
        let file = File::create_new(&draft)?;
        let desktops = cards.iter().map(|card| card.desktop);
        let words = [MAGIC].into_iter().chain(desktops);
        let header: Vec<u8> = words.flat_map(u64::to_ne_bytes).collect();
        let linked = file
            .set_len(size_of::<Self>() as u64)
            .and_then(|()| file.write_all_at(&header, 0))
            .and_then(|()| fs::hard_link(&draft, path));
        fs::remove_file(&draft)?;
        linked.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
    }

    fn map(flags: i32, fd: i32) -> io::Result<&'static Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let at = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                size_of::<Self>(),
                access,
                flags,
                fd,
                0,
            )
        };
        if at == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: it is large enough, never unmapped, and atomics are valid with any contents.
        Ok(unsafe { &*at.cast() })
    }

    /// Every slot that has ever had an owner.
    pub(crate) fn slots(&self) -> &[Slot] {
        &self.slots[..MAX_PROCESSES.min(self.slots_in_use.load(SeqCst) as usize)]
    }

    pub(crate) fn sum(&self, account: usize) -> u64 {
        self.slots().iter().map(|slot| slot.held(account)).sum()
    }

    pub(crate) fn claim(&self, ticket: u64) -> Option<usize> {
        let vacant = |slot: &Slot| slot.owner.load(SeqCst) == 0;
        (0..MAX_PROCESSES)
            .filter(|&index| vacant(&self.slots[index]))
            .find(|&index| {
                self.slots_in_use.fetch_max(index as u64 + 1, SeqCst);
                self.slots[index]
                    .owner
                    .compare_exchange(0, ticket, SeqCst, SeqCst)
                    .is_ok()
            })
    }

    /// Returns what the dead owner of `ticket` held. Safe to repeat, however late.
    pub(crate) fn vacate(&self, slot: &Slot, ticket: u64) {
        self.settle();
        let taken = slot.taken.each_ref().map(|taken| taken.load(SeqCst));
        let presence = slot.presence.load(SeqCst);
        if slot.owner.load(SeqCst) != ticket {
            return;
        }
        for (given, taken) in slot.given.iter().zip(taken) {
            given.fetch_max(taken, SeqCst);
        }
        let _ = slot.presence.compare_exchange(presence, 0, SeqCst, SeqCst);
        let _ = slot.owner.compare_exchange(ticket, 0, SeqCst, SeqCst);
    }

    /// Finishes applying the latest grant, and names it for [`Self::commit`].
    pub(crate) fn settle(&self) -> u64 {
        loop {
            let last = self.last_grant.load(SeqCst);
            let (sequence, index) = (last as usize / MAX_PROCESSES, last as usize % MAX_PROCESSES);
            let slot = &self.slots[index];
            let [account, taken, peak, peak_value] = slot.intents[sequence % 2]
                .each_ref()
                .map(|word| word.load(SeqCst));
            if self.last_grant.load(SeqCst) != last {
                continue;
            }
            let counter = &slot.taken[account as usize % ACCOUNTS];
            if counter.load(SeqCst) < taken {
                self.peaks[peak as usize % PEAKS].fetch_max(peak_value, SeqCst);
                counter.fetch_max(taken, SeqCst);
            }
            return last;
        }
    }

    /// Commits `grant` to slot `index`, unless another has been committed since `settled`.
    pub(crate) fn commit(&self, settled: u64, index: usize, grant: Grant) -> bool {
        let slot = &self.slots[index];
        let sequence = settled as usize / MAX_PROCESSES + 1;
        let taken = slot.taken[grant.account].load(SeqCst) + grant.bytes;
        let intent = [
            grant.account as u64,
            taken,
            grant.peak as u64,
            grant.peak_value,
        ];
        for (word, value) in slot.intents[sequence % 2].iter().zip(intent) {
            word.store(value, std::sync::atomic::Ordering::Release);
        }
        let next = (sequence * MAX_PROCESSES + index) as u64;
        let committed = self
            .last_grant
            .compare_exchange(settled, next, SeqCst, SeqCst)
            .is_ok();
        self.settle();
        committed
    }
}
