//! The sizes that a verdict suggests, and the flags that give them to one card.

use vramcap_core::settings::{Budget, Key};
use vramcap_core::units::{GIB, MIB, Size};

use super::step::Flag;
use crate::{Device, Report};

/// Leaves a desktop room to open a window, and the driver room to load a kernel.
pub const HEADROOM: u64 = 256 * MIB;
/// The bound on spill where the overflow is not known. It is only a bound, and costs nothing unused.
pub const AMPLE_SPILL: u64 = 4 * GIB;

/// Suggested sizes are multiples of this, which is 1 to 3% of them.
pub fn step_for(bytes: u64) -> u64 {
    (1 << (bytes / 32).checked_ilog2().unwrap_or(0)).clamp(2 * MIB, GIB)
}

pub fn round_down(bytes: u64) -> u64 {
    bytes - bytes % step_for(bytes)
}

pub fn round_up(bytes: u64, step: u64) -> u64 {
    bytes.checked_next_multiple_of(step).unwrap_or(bytes)
}

/// The flag that gives this card `bytes`, and leaves the job's other cards as they were.
pub fn flag(report: &Report, device: &Device, key: Key, bytes: u64) -> Flag {
    let before = report.settings.get(key.name());
    flag_over(report, device, key, Size::Bytes(bytes).to_string(), before)
}

/// The flag that gives this card `value`, and leaves the other cards as `before` has them.
pub fn flag_over(
    report: &Report,
    device: &Device,
    key: Key,
    value: String,
    before: Option<&String>,
) -> Flag {
    if report.devices.len() <= 1 && !before.is_some_and(|text| text.contains('=')) {
        return Flag::Setting(key, value);
    }
    let (own, mut budget) = (format!("{}={value}", device.index), Budget::default());
    let merged = before
        .into_iter()
        .chain([&own])
        .try_for_each(|text| budget.set(key, text));
    Flag::Setting(key, merged.map_or(own, |()| budget.spell(key)))
}
