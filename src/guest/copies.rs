//! Other copies of this library in the process, as from `/etc/ld.so.preload` beside `run`'s.
//!
//! The copy that the loader searches first acts, and passes the others over. Any other copy stands
//! by: it keeps no state, and hands what still reaches it to the first.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBool;

use super::elf::{self, Object};

/// Whether `object` is another copy of this library, of any version.
pub fn is_other_copy(object: &Object) -> bool {
    let defines = |name| object.definition(name).is_some();
    !object.is_ours() && defines(c"vramcap_active") && defines(c"cuInit")
}

/// The copy that acts, if that is not this one.
pub fn ahead() -> Option<&'static Object> {
    let mut earlier = elf::preloaded().take_while(|object| !object.is_ours());
    earlier.find(|object| is_other_copy(object))
}

static IS_TOLD_TO_STAND_BY: AtomicBool = AtomicBool::new(false);

pub fn is_standing_by() -> bool {
    static IS_BEHIND: OnceBool = OnceBool::new();
    IS_TOLD_TO_STAND_BY.load(Relaxed) || IS_BEHIND.get_or_init(|| ahead().is_some())
}

/// The command reads the real figures in a child, which `/etc/ld.so.preload` reaches too. That child
/// calls this before it loads the driver. A variable would lift the cap of any program that had it.
#[unsafe(no_mangle)]
pub extern "C" fn vramcap_stand_by() {
    IS_TOLD_TO_STAND_BY.store(true, Relaxed);
}

/// The acting copy's function of this name. None if this copy acts, or if that one lacks it.
pub fn acting(name: &CStr) -> Option<usize> {
    is_standing_by().then(ahead)??.address_of(name)
}
