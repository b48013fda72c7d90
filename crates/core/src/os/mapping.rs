//! Memory that other processes may write.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A type that can live in such memory.
///
/// # Safety
/// It consists of atomics alone, so any bytes are a valid value.
pub unsafe trait Shareable: Sync + Sized {
    const SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<Self>()).unwrap();
}

// SAFETY: it is an atomic.
unsafe impl Shareable for AtomicU64 {}
// SAFETY: each element is shareable.
unsafe impl<T: Shareable, const N: usize> Shareable for [T; N] {}

/// A `T` in mapped memory.
pub struct Mapping<T: Shareable>(NonNull<T>);

// SAFETY: the mapping is owned, and gives only shared references to a type that is `Sync`.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Mapping<T> {}

impl<T: Shareable> Mapping<T> {
    /// All zeroes, for this process alone.
    pub fn private() -> io::Result<Self> {
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: a new mapping disturbs nothing.
        let address = unsafe { mmap_anonymous(None, T::SIZE, ACCESS, flags) }?;
        Ok(Self(address.cast()))
    }

    /// At the address `hint`, if that is given and free. Before the first use, the caller has
    /// checked that `file` is as long as a `T`.
    pub fn shared(file: &File, hint: Option<NonZeroUsize>) -> io::Result<Self> {
        // SAFETY: without MAP_FIXED, a new mapping disturbs nothing.
        let address = unsafe { mmap(hint, T::SIZE, ACCESS, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self(address.cast()))
    }

    /// The caller must not use it in a forked child.
    pub(super) fn hide_from_children(&self) -> io::Result<()> {
        // SAFETY: the range is the mapping's own.
        Ok(unsafe { madvise(self.0.cast(), T::SIZE.get(), MmapAdvise::MADV_DONTFORK) }?)
    }
}

impl<T: Shareable> Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping lives as long as `self`, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shareable> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: no reference from `deref` outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), T::SIZE.get()) };
    }
}
