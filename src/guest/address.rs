//! An address that is looked up once, with no lock: a hook may be entered under the loader's lock,
//! which a thread that held ours could be waiting for.

use std::num::NonZeroUsize;

use once_cell::race::OnceNonZeroUsize;

pub struct Address(OnceNonZeroUsize);

impl Address {
    pub const fn new() -> Self {
        Self(OnceNonZeroUsize::new())
    }

    pub fn get(&self) -> Option<usize> {
        self.0.get().map(NonZeroUsize::get)
    }

    /// Racing threads may each call `find`, and all get the first answer. A failure is not kept.
    pub fn get_or_find(&self, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let find = || find().and_then(NonZeroUsize::new).ok_or(());
        self.0.get_or_try_init(find).ok().map(NonZeroUsize::get)
    }
}
