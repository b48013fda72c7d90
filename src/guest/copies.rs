//! Other copies of this library in the process, as from `/etc/ld.so.preload` beside `run`'s.
//!
//! The copy that the loader searches first acts, and passes the others over. Any other copy stands
//! by: it keeps no state, and hands what still reaches it to the first.

use std::ffi::CStr;

use once_cell::race::OnceBool;
use vramcap_core::os;
use vramcap_core::settings::STAND_BY_VARIABLE;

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

pub fn is_standing_by() -> bool {
    static IS_STANDING_BY: OnceBool = OnceBool::new();
    IS_STANDING_BY.get_or_init(|| ahead().is_some() || is_told_to_stand_by())
}

/// The command reads the real figures in a child, which `/etc/ld.so.preload` reaches too.
fn is_told_to_stand_by() -> bool {
    !os::is_secure_exec() && std::env::var_os(STAND_BY_VARIABLE).is_some()
}

/// The acting copy's function of this name. None if this copy acts, or if that one lacks it.
pub fn acting(name: &CStr) -> Option<usize> {
    is_standing_by().then(ahead)??.address_of(name)
}
