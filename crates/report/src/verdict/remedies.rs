//! The steps that would have covered a shortage. Each is offered only where it can work, and is
//! marked as sure only where the evidence leaves nothing open.

use vramcap_core::settings::Key;
use vramcap_core::units::{Kind, MIB, Size, check_group_name};

use super::asker::Asker;
use super::levels::{Obstacle, Owner};
use super::shortage::Shortage;
use super::sizes::{self, HEADROOM, round_down, round_up, step_for};
use super::spill;
use super::step::{Advice, Command, Flag, Need, Step};

fn flag(it: &Shortage, key: Key, bytes: u64) -> Flag {
    sizes::flag(it.report, it.device, key, bytes)
}

fn own_limit(it: &Shortage, value: String) -> Flag {
    let before = it.report.settings.get(Key::Limit.name());
    sizes::flag_over(it.report, it.device, Key::Limit, value, before)
}

/// What would have to be granted beyond the use at the time. A context's size is not known.
fn asked(it: &Shortage) -> u64 {
    match it.size {
        0 => it.held_as(Kind::Overhead).max(HEADROOM),
        _ => it.cost(),
    }
}

/// Higher limits, and then spill.
pub fn more_room(it: &Shortage) -> Vec<Step> {
    let mut steps: Vec<Step> = higher_limit(it).into_iter().chain(no_limit(it)).collect();
    // A limit just above so small a piece would only fail a moment later.
    if it.size <= it.refusal.used / 32 || it.buffer().is_some() {
        steps.reverse();
    }
    steps.extend(spill::step(it));
    steps.sort_by_key(|step| !step.sure);
    steps
}

/// For a program that may take a share of whatever it is shown: more room, out of its sight.
pub fn more_slack(it: &Shortage, slack: u64) -> Vec<Step> {
    let first = more_room(it).into_iter().next();
    let Some(mut step) = first.filter(|it| !it.flags.is_empty() || !it.commands.is_empty()) else {
        return Vec::from_iter(only_slack(it, slack));
    };
    if !matches!(
        step.advice,
        Advice::Spill { .. } | Advice::SpillSmallerRequests
    ) {
        step.flags
            .insert(0, flag(it, Key::Advertise, it.shown() / MIB * MIB));
        step.advice = Advice::ShownNoMore(Box::new(step.advice));
        return [step].into_iter().chain(only_slack(it, slack)).collect();
    }
    if let Some(total) = lower_total(it, slack) {
        step.flags.insert(0, flag(it, Key::Advertise, total));
        step.advice = Advice::SlackOrElse {
            hidden: it.shown() - total,
            otherwise: Box::new(step.advice),
        };
    }
    vec![step]
}

pub fn only_slack(it: &Shortage, slack: u64) -> Option<Step> {
    let total = lower_total(it, slack)?;
    let hidden = it.shown() - total;
    Some(Step::with(
        [flag(it, Key::Advertise, total)],
        Advice::Slack { hidden },
    ))
}

/// A total that hides at least `slack` more.
fn lower_total(it: &Shortage, slack: u64) -> Option<u64> {
    let shown = it.shown();
    Some(round_down(shown.saturating_sub(slack.max(shown / 20)))).filter(|total| *total > shown / 2)
}

/// Adds what can be changed in the program, and how to find out what a refusal does not show.
pub fn with_the_programs_part(it: &Shortage, mut steps: Vec<Step>) -> Vec<Step> {
    let is_pytorch = it.asker == Asker::PyTorch;
    if it.may_be_fragmented() && !it.is_piecemeal() {
        let more_than = it.shortfall();
        steps.push(Advice::ExpandableSegmentsIfUnused { more_than }.into());
    }
    if is_pytorch || !steps.iter().any(|step| step.sure) {
        steps.push(it.need_less().into());
    }
    if is_pytorch && it.device.traces.is_empty() {
        steps.push(Advice::Trace.into());
    }
    steps
}

/// Raises each limit that was in the way, to what this request takes and a margin.
pub fn higher_limit(it: &Shortage) -> Option<Step> {
    // The next kernel to load, or the next small block, would fail a limit that fits exactly.
    let with_a_margin = it.levels.raises(asked(it).saturating_add(it.need / 16));
    let raises = match with_a_margin.or_else(|_| it.levels.raises(asked(it))) {
        Ok(raises) => Some(raises).filter(|it| !it.is_empty())?,
        Err(Obstacle::Card | Obstacle::Reserves) => return None,
        Err(Obstacle::Process(limit)) => return Some(Advice::RaiseProcessLimit(limit).into()),
        Err(Obstacle::User(limit)) => return Some(Advice::RaiseUserBudget(limit).into()),
    };
    // A budget that others share is not to be lifted altogether.
    let is_shared = raises.iter().any(|(owner, _)| *owner != Owner::Job);
    let need = match it.need_shown() {
        Need::Unknown if is_shared => Need::StillGrowing,
        need => need,
    };
    let mut step = Step::from(Advice::HigherLimit(need));
    for (owner, least) in raises {
        let bytes = round_up(least, step_for(least)).min(it.device.real_total.max(least));
        let value = match need {
            Need::Unknown => "none".into(),
            _ => Size::Bytes(bytes).to_string(),
        };
        match owner {
            Owner::Group(group) => {
                // The name goes into a command, and a report may come from anywhere.
                check_group_name(&group).ok()?;
                let flags = vec![sizes::flag_over(
                    it.report,
                    it.device,
                    Key::Limit,
                    value,
                    None,
                )];
                step.commands.push(Command::Set { group, flags });
            }
            _ => step.flags = vec![own_limit(it, value)],
        }
    }
    Some(step.sure_if(!it.is_size_unknown() && it.size > 0))
}

/// For a job that was still taking small pieces, and whose need no figure can be given for.
fn no_limit(it: &Shortage) -> Option<Step> {
    let raises = it.levels.raises(asked(it)).ok()?;
    if !matches!(raises[..], [(Owner::Job, _)]) || it.growth.is_some() {
        return None;
    }
    let spill = match it.need_shown() {
        Need::StillGrowing => None,
        // The buffer may be larger than the card too. Without spill, `higher_limit` says it all.
        Need::Unknown if it.buffer().is_some() => Some(spill::flag(it)?),
        Need::Unknown | Need::Request => return None,
    };
    let advice = Advice::NoLimit {
        spills: spill.is_some(),
    };
    let flags = [own_limit(it, "none".into())].into_iter().chain(spill);
    Some(Step::with(flags, advice).sure_if(!it.is_size_unknown()))
}

pub fn own_reserve(it: &Shortage) -> Step {
    let size = Size::Bytes(round_up(it.need, step_for(it.need)));
    let flags = [Flag::Setting(Key::Reserve, size.to_string()), Flag::Queue];
    Step::with(flags, Advice::OwnReserve)
}

/// Shows the program only what other programs leave it, and spills the rest.
pub fn share_the_card(it: &Shortage) -> Option<Step> {
    let is_first_try = it.device.headroom == 0;
    let left = it
        .card_room
        .saturating_sub(if is_first_try { HEADROOM } else { 0 });
    if left < HEADROOM || (it.asker == Asker::PyTorch && !it.has_looked()) {
        return spill::step(it);
    }
    // Headroom allows only for what others held at the start.
    let came_later = it.others > it.device.others.unwrap_or(0).saturating_add(HEADROOM);
    let headroom = is_first_try.then(|| flag(it, Key::Headroom, HEADROOM));
    let total = (came_later || !is_first_try).then(|| flag(it, Key::Advertise, round_down(left)));
    let spill = spill::flag(it);
    let spills = spill.is_some();
    let flags = [headroom, total, spill].into_iter().flatten();
    Some(
        Step::with(flags, Advice::ShareTheCard { left, spills })
            .sure_if(spills && spill::is_sure(it)),
    )
}

pub fn end_orphans(it: &Shortage) -> Option<Step> {
    let orphans = || it.orphans().flat_map(|it| &it.members);
    let pids =
        Some(Vec::from_iter(orphans().filter_map(|it| it.pid))).filter(|it| !it.is_empty())?;
    let held = orphans().map(|it| it.bytes).fold(0, u64::saturating_add);
    Some(Step {
        commands: vec![Command::Kill(pids)],
        sure: held >= it.shortfall() && it.levels.limits_allow(asked(it)) && !it.is_size_unknown(),
        ..Advice::EndOrphans { held }.into()
    })
}
