//! Whether host memory could have covered a shortage, and how much that takes.

use vramcap_core::settings::Key;
use vramcap_core::units::{GIB, Human, Kind, Size};

use super::shortage::{POOL_CHUNK, Shortage};
use super::sizes::{AMPLE_SPILL, HEADROOM, round_down, round_up};
use super::step::{Advice, Flag, Need, Step};

/// Pools, and cards with no host VMM, move a block whole. That is allowed for up to this size.
const LARGEST_WHOLE_BLOCK: u64 = 8 * GIB;

pub fn step(it: &Shortage) -> Option<Step> {
    let step = if is_under_spill_min(it) {
        let flag = Flag::Setting(Key::SpillMin, "0".into());
        Step::with([flag], Advice::SpillSmallerRequests)
    } else {
        let (need, may_lack_host_memory) = (it.need_shown(), it.device.may_be_wsl());
        Step::with(
            [flag(it)?],
            Advice::Spill {
                need,
                may_lack_host_memory,
            },
        )
    };
    Some(step.sure_if(is_sure(it)))
}

/// For a request that this driver cannot spill, and another could.
pub fn elsewhere(it: &Shortage) -> Option<Step> {
    let is_the_drivers_lack = it.refusal.can_spill == Some(false)
        && !it.device.integrated
        && it.is_within_reach_of_spill();
    is_the_drivers_lack.then(|| Advice::SpillOnLinux(AMPLE_SPILL.max(it.device.spill)).into())
}

/// For handles that filled the card. No handle was refused, so nothing says whether one can spill.
pub fn of_unknown_size(it: &Shortage) -> Option<Step> {
    let flag = Flag::Setting(Key::Spill, Size::Bytes(AMPLE_SPILL).to_string());
    let (need, may_lack_host_memory) = (Need::Unknown, true);
    (it.device.spill == 0 && !it.device.integrated).then(|| {
        Step::with(
            [flag],
            Advice::Spill {
                need,
                may_lack_host_memory,
            },
        )
    })
}

pub fn is_sure(it: &Shortage) -> bool {
    it.refusal.can_spill == Some(true) && !it.device.may_be_wsl() && !it.is_size_unknown()
}

pub fn flag(it: &Shortage) -> Option<Flag> {
    let least = least(it);
    let is_possible = it.refusal.can_spill != Some(false);
    if !is_possible || !it.is_within_reach_of_spill() || it.device.spill >= least {
        return None;
    }
    // Spill keeps room on the card for the driver, which may push an earlier block out too.
    let moved = least.max(it.device.spilled_peak.saturating_add(whole_block(it)));
    let for_the_unseen = match it.need_shown() {
        Need::Request => 0,
        Need::StillGrowing => AMPLE_SPILL,
        Need::Unknown => AMPLE_SPILL.max(it.device.spill.saturating_mul(2)),
    };
    let wanted = moved.saturating_add(2 * HEADROOM).max(for_the_unseen);
    let host = it.report.host_available.map_or(u64::MAX, round_down);
    let bound = round_up(wanted, GIB).min(host);
    (bound >= least).then(|| Flag::Setting(Key::Spill, Size::Bytes(bound).to_string()))
}

/// The host memory that this request needs at least, with what was spilled before it.
fn least(it: &Shortage) -> u64 {
    let overflow = it.shortfall().saturating_add(HEADROOM);
    let overflow = overflow.min(it.size).max(it.shortfall());
    let uses_pools = it.is_of_kind(Kind::Pool) || it.held_as(Kind::Pool) > 0;
    let moved = overflow.max(if uses_pools { whole_block(it) } else { 0 });
    it.device.spilled_peak.saturating_add(moved)
}

fn whole_block(it: &Shortage) -> u64 {
    match it.size <= LARGEST_WHOLE_BLOCK || it.is_of_kind(Kind::Pool) {
        true => round_up(it.size, POOL_CHUNK),
        false => 0,
    }
}

fn is_under_spill_min(it: &Shortage) -> bool {
    let text = it.report.settings.get(Key::SpillMin.name());
    let smallest = text.and_then(|text| text.parse::<Size>().ok());
    it.device.spill >= least(it)
        && smallest.is_some_and(|size| it.refusal.size < size.of(it.device.real_total))
}

pub fn why_it_did_not_help(it: &Shortage) -> Option<String> {
    let (bound, needed) = (Human(it.device.spill), Human(least(it)));
    Some(if it.device.spill == 0 {
        return None;
    } else if it.refusal.can_spill == Some(false) {
        "The driver offers no host memory that can stand in for this kind of request.".into()
    } else if is_under_spill_min(it) {
        "The request was below spill_min, so it was not spilled.".into()
    } else if it.device.spill < least(it) {
        let or_more = if it.is_size_unknown() { " or more" } else { "" };
        format!("Spill was bounded at {bound}, and this needed {needed}{or_more}.")
    } else {
        format!(
            "Spill was allowed {bound}, but this request could not be spilled: \
             `vramcap doctor` shows which kinds can be here, and how much."
        )
    })
}
