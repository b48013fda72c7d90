//! An address that is looked up once, with no lock: a hook may be entered under the loader's lock,
//! which a thread that held ours could be waiting for. Unlike a `once_cell`, it can be forgotten.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

pub struct Address(AtomicUsize);

impl Address {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub fn get(&self) -> Option<usize> {
        Some(self.0.load(SeqCst)).filter(|address| *address != 0)
    }

    /// Racing threads may each call `find`, and all get the first answer. A failure is not kept.
    pub fn get_or_find(&self, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
        self.get().or_else(|| {
            let _ = self.0.compare_exchange(0, find()?, SeqCst, SeqCst);
            self.get()
        })
    }

    pub fn forget(&self) -> Option<usize> {
        Some(self.0.swap(0, SeqCst)).filter(|address| *address != 0)
    }
}
