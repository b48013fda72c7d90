//! The name of the group of a `run` that was given none, such as `run-30434-4ae760`.

use crate::os;

const PREFIX: &str = "run-";
const DIGITS: usize = 6;

pub fn make_up_a_name() -> String {
    let digits = &os::unique_suffix()[..DIGITS];
    format!("{PREFIX}{}-{digits}", std::process::id())
}

/// The PID of the `run` that made this name up. None for one such as `run-42`, which a user may choose.
pub fn run_of_unnamed(group: &str) -> Option<u32> {
    let (pid, digits) = group.strip_prefix(PREFIX)?.split_once('-')?;
    let is_made_up = digits.len() == DIGITS && digits.bytes().all(|it| it.is_ascii_hexdigit());
    pid.parse().ok().filter(|_| is_made_up)
}

pub fn is_unnamed(group: &str) -> bool {
    run_of_unnamed(group).is_some()
}
