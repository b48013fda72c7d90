//! `cuGetProcAddress`: the driver answers, and we swap the answer if it is one of our originals.
//!
//! Going by address leaves every rule about versions and flags to the driver.

use std::ffi::{CStr, c_char};

use super::Call;
use super::arguments::{In, Out};
use super::entry::{Hook, Table};
use crate::driver::abi::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
use crate::driver::{CUDA, Outcome, entry_point};
use crate::guest::log;

pub(super) fn get_proc_address(
    call: impl Call,
    hooks: Table,
    name: In<c_char>,
    function: Out<usize>,
    version: i32,
    flags: u64,
) -> Outcome {
    call()?;
    if let (Some(name), Some(answer @ 1..)) = (name.text(), function.get())
        && let Some(hook) = hook_for(hooks, name, answer, version, flags)
    {
        function.set(hook.address());
    }
    Ok(())
}

/// The name that a hook is looked up by, and whether it is the per-thread twin.
fn lookup_name(hook: &Hook) -> (&[u8], bool) {
    let name = hook.name.to_bytes();
    (
        name.split(|byte| *byte == b'_').next().unwrap_or(name),
        name.ends_with(b"_ptsz"),
    )
}

fn hook_for(
    hooks: Table,
    name: &CStr,
    answer: usize,
    version: i32,
    flags: u64,
) -> Option<&'static Hook> {
    if let Some(hook) = hooks
        .of(&CUDA)
        .find(|hook| hook.known_real() == Some(answer) || hook.address() == answer)
    {
        return Some(hook);
    }
    // WSL's thin loader answers with the addresses of the library behind it.
    let wants_twin = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM != 0;
    let is_variant = |hook: &&Hook| {
        let (base, is_twin) = lookup_name(hook);
        base == name.to_bytes() && hook.since <= version && (wants_twin || !is_twin)
    };
    let mut variants: Vec<&Hook> = hooks.of(&CUDA).filter(is_variant).collect();
    variants.sort_by_key(|hook| (!lookup_name(hook).1, hook.since));
    let newest = variants
        .iter()
        .max_by_key(|hook| (lookup_name(hook).1, hook.since))?;
    // The oldest variant that is this very function: a driver answers for versions beyond its own.
    let same = variants
        .iter()
        .find(|hook| entry_point(name, hook.since, flags) == Some(answer));
    if same.is_none() && entry_point(name, newest.since, flags).is_some() {
        log::say(format_args!(
            "{name:?} for CUDA {version} is newer than this vramcap, and is not accounted for"
        ));
        return None;
    }
    let hook = same.unwrap_or(newest);
    hook.adopt(answer);
    Some(hook)
}
