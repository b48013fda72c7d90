//! A driver that is preloaded ahead of us gets a linked program's calls first.

use crate::driver::CUDA;
use crate::guest::{copies, elf, log};

pub fn warn_if_bypassed() {
    let mut ahead = elf::preloaded().take_while(|object| !object.is_ours());
    if let Some(driver) = ahead.find(|object| CUDA.includes(object))
        && elf::preloaded().any(elf::Object::is_ours)
        && !copies::is_standing_by()
    {
        log::say(format_args!(
            "{:?} comes before vramcap in LD_PRELOAD, so a program that is linked to it is not capped; put vramcap first",
            driver.path()
        ));
    }
}
