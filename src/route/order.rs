//! A driver that is preloaded ahead of us gets a linked program's calls first.

use crate::driver::CUDA;
use crate::guest::loader::is_glibc;
use crate::guest::{elf, log};

pub fn warn_if_bypassed() {
    let objects = || elf::initial_objects().take_while(|object| !is_glibc(object));
    let mut ahead = objects().take_while(|object| !object.is_ours());
    if let Some(driver) = ahead.find(|object| CUDA.includes(object))
        && objects().any(elf::Object::is_ours)
    {
        log::say(format_args!(
            "{:?} comes before vramcap in LD_PRELOAD, so a program that is linked to it is not capped; put vramcap first",
            driver.path()
        ));
    }
}
