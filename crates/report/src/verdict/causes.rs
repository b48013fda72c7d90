//! Chooses the cause of a shortage, and the steps that go with it.

use vramcap_core::settings::Key;
use vramcap_core::units::{GIB, Human, Kind, MIB, TIB};

use super::asker::Asker;
use super::leak::Growth;
use super::levels::Obstacle;
use super::remedies::{
    end_orphans, higher_limit, more_room, more_slack, only_slack, own_reserve, share_the_card,
    with_the_programs_part,
};
use super::shortage::{NOISE, Shortage};
use super::step::{Advice, Flag, Step};
use super::text::{OUT_OF_MEMORY, counted, holder, refuser, with_callers};
use super::{Cause, Verdict, facts, spill, unified};
use crate::{BudgetLevel, Device, Refuser};

/// A context or a module that fails with more than this free did not fail for lack of room.
const LARGEST_LOAD: u64 = GIB;
/// No machine has this much memory of any kind.
const ABSURD: u64 = 128 * TIB;
/// What expandable segments can leave unused: a part of a page at each end of a few gaps.
const GAPS_THAT_STAY: u64 = 64 * MIB;

/// The cause, the end of the headline, and the steps.
type Finding = (Cause, String, Vec<Step>);

pub fn verdict(it: &Shortage) -> Verdict {
    let by = it.refusal.by;
    let (cause, reason, mut steps) = match &it.growth {
        _ if it.size >= ABSURD => return bad_size(it),
        _ if by == Refuser::PinnedHost => return pinned_host(it),
        _ if by == Refuser::Driver && it.size == 0 => return failed_load(it),
        _ if by == Refuser::Driver && it.need.saturating_add(NOISE) <= it.card_room => {
            return unexplained(it);
        }
        // Under a user's budget it cannot be ignored, and is like any other memory.
        _ if by == Refuser::Vramcap
            && it.is_of_kind(Kind::Managed)
            && !it.levels.has_user_budget() =>
        {
            managed(it)
        }
        _ if is_too_large(it) => too_large(it),
        _ if is_crowded(it) => crowded(it),
        None if hides_the_need(it) => unknown_size(it),
        _ if is_kept_out_by_reserves(it) => reserved(it),
        Some(growth) => grew(it, growth),
        None if others_are_to_blame(it) => crowded_out(it),
        None if is_fragmented(it) => fragmented(it),
        None if had_filled_what_it_saw(it) => filled(it),
        None if it.is_size_unknown() => unknown_size(it),
        None => missed(it),
    };
    steps.sort_by_key(|step| !step.sure);
    let mut facts = facts::of(it, cause);
    if !steps.iter().any(|step| step.sure) {
        facts.push("No setting is sure to help.".into());
    }
    out_of_memory(it, (cause, reason, steps), facts)
}

fn out_of_memory(it: &Shortage, (cause, reason, steps): Finding, facts: Vec<String>) -> Verdict {
    Verdict {
        cause,
        device: Some(it.device.index),
        headline: format!("Out of memory on GPU {}: {reason}.", it.device.index),
        facts,
        steps,
    }
}

/// Within 1% of the card counts as well: a context takes that much.
fn is_too_large(it: &Shortage) -> bool {
    let card = it.device.real_total;
    it.size > card / 100 * 99 && it.need > card
}

/// Whether the job's other processes hold what this one lacked, while another card has room.
fn is_crowded(it: &Shortage) -> bool {
    held_by_its_fellows(it) >= it.shortfall().max(it.refusal.used / 4)
        && !cards_with_room(it).is_empty()
}

fn held_by_its_fellows(it: &Shortage) -> u64 {
    let sharing = it.refusal.sharing;
    sharing.map_or(0, |sharing| it.refusal.used.saturating_sub(sharing.own))
}

/// A request in pieces always fails by less than one piece, so anything that holds that much would
/// seem to be the cause. Only a tensor that is small beside the rest leaves other causes open.
fn hides_the_need(it: &Shortage) -> bool {
    it.is_size_unknown() && (it.asker != Asker::PyTorch || it.size > it.refusal.used / 4)
}

fn is_kept_out_by_reserves(it: &Shortage) -> bool {
    let room = it.levels.room();
    // Other users' reserves are no level of their own: they come off what is free.
    let was_told_so = it
        .refusal
        .budget
        .as_ref()
        .is_some_and(|it| it.level == BudgetLevel::Reserves);
    match room.is_cut_by_reserves {
        true => {
            room.tightest.used.saturating_add(it.cost()) <= room.tightest.limit
                && it.need <= it.card_room
        }
        false => was_told_so && it.need <= it.card_room,
    }
}

fn others_are_to_blame(it: &Shortage) -> bool {
    let fits_alone = it.need <= it.device.real_total.min(it.refusal.limit);
    let was_shown_theirs = it.refusal.total >= it.card_room.saturating_add(NOISE);
    let hold_much = it.others >= it.device.real_total / 10;
    let is_theirs_enough = was_shown_theirs && (hold_much || !had_filled_what_it_saw(it));
    it.lacked_what_others_held()
        && fits_alone
        && (is_theirs_enough || it.orphans().next().is_some())
}

/// What PyTorch kept in its segments and could not give back.
fn cached(it: &Shortage) -> u64 {
    let failure = it.failure.filter(|_| it.is_by_segments());
    failure.map_or(0, |(_, moment)| moment.cached)
}

/// Every cache has some gaps, and a job that fills its room with tensors is not cured of them.
fn is_fragmented(it: &Shortage) -> bool {
    let cached = cached(it);
    let usable = cached.saturating_sub(GAPS_THAT_STAY.max(cached / 8));
    cached >= it.refusal.used / 8 && usable >= it.shortfall()
}

fn had_filled_what_it_saw(it: &Shortage) -> bool {
    let used = it.refusal.used;
    used >= it.shown() / 5 * 4 && it.held_as(Kind::Overhead) <= used / 2 && it.size <= used / 4
}

/// A phrase for each kind of card that could have taken this process with its request.
fn cards_with_room(it: &Shortage) -> Vec<String> {
    let has_room = |card: &&Device| {
        let taken = card.peak.saturating_add(card.others.unwrap_or(0));
        card.uuid != it.device.uuid && taken.saturating_add(it.size) <= card.limit
    };
    let roomy = it.report.devices.iter().filter(has_room);
    let roomy: Vec<String> = roomy.map(|it| it.index.to_string()).collect();
    let roomy = match roomy.len() {
        0 => None,
        1 => Some(format!("GPU {} had room", roomy[0])),
        _ => Some(format!("GPUs {} had room", roomy.join(", "))),
    };
    let sharing = it.refusal.sharing.unwrap_or_default();
    let unused = sharing.cards.saturating_sub(it.report.devices.len() as u64);
    // With fewer cards than processes, some have to share.
    let unused = (unused > 0 && sharing.cards >= sharing.processes)
        .then(|| format!("it left {} unused", counted(unused, "other card")));
    roomy.into_iter().chain(unused).collect()
}

fn bad_size(it: &Shortage) -> Verdict {
    let origin = match it.size.cast_signed() {
        negative @ ..0 => {
            format!("As a signed number it is {negative}: a negative size has wrapped around.")
        }
        _ => "It may be a product that overflowed, or a value that was never set.".into(),
    };
    let facts = [format!("{}.", facts::request(it)), origin].into_iter();
    let (size, is_traced) = (it.size, it.failure.is_some());
    Verdict {
        cause: Cause::BadSize,
        device: Some(it.device.index),
        headline: format!(
            "A request for {size} bytes is a fault in the program, and no shortage of memory."
        ),
        facts: facts.chain(facts::requesting_line(it)).collect(),
        steps: vec![Advice::CheckTheSize { is_traced }.into()],
    }
}

fn too_large(it: &Shortage) -> Finding {
    let (size, card, spill) = (it.size, it.device.real_total, spill::step(it));
    let relation = if size > card { "more than" } else { "nearly" };
    let so = match spill {
        Some(_) => "it can only be spilled",
        None => "no setting fits it on this card",
    };
    let (size, card) = (Human(size), Human(card));
    let place = facts::place(it);
    let reason = format!("one request of {size} is {relation} the whole {place} ({card}), so {so}");
    let steps = spill.into_iter().chain([it.need_less().into()]);
    (Cause::TooLarge, reason, steps.collect())
}

fn crowded(it: &Shortage) -> Finding {
    let (held, room) = (
        Human(held_by_its_fellows(it)),
        cards_with_room(it).join(" and "),
    );
    let reason = format!("the job's other processes held {held} on this card, while {room}");
    // More room would only let the next rank load here too.
    let step = Advice::OneRankForEachCard(it.asker).into();
    (Cause::Crowded, reason, vec![step])
}

fn reserved(it: &Shortage) -> Finding {
    let reason = format!("other groups' reserves left it {}", Human(it.room));
    let steps = more_room(it).into_iter().chain([own_reserve(it)]);
    (Cause::Reserved, reason, steps.collect())
}

fn grew(it: &Shortage, growth: &Growth) -> Finding {
    let took_a_share = it.refusal.used.saturating_sub(growth.bytes) >= it.shown() / 2;
    let mut steps = match it.has_looked() && took_a_share {
        true => more_slack(it, growth.bytes),
        false => more_room(it).into_iter().take(1).collect(),
    };
    let has_group = it.report.group_lives_on;
    let line = growth.line.as_ref().map(|line| match line.growth {
        Some(rise) if rise.is_by_graph => Advice::DropTheGraph(with_callers(line)),
        _ => Advice::FixTheLine(with_callers(line)),
    });
    steps.push(
        line.unwrap_or(Advice::RestartWhenUnhealthy { has_group })
            .into(),
    );
    (Cause::Growth, growth.describe(), steps)
}

fn crowded_out(it: &Shortage) -> Finding {
    let known = it.device.neighbours.iter().flat_map(|it| &it.members);
    let (who, held) = match known.max_by_key(|it| it.bytes) {
        Some(largest) if it.orphans().any(|it| it.members.contains(largest)) => {
            let who = format!("{}, left running by an earlier run,", holder(largest));
            (who, largest.bytes)
        }
        Some(largest) if largest.bytes > it.others / 2 => (holder(largest), largest.bytes),
        _ => ("other programs".into(), it.others),
    };
    let (held, shown) = (Human(held), Human(it.refusal.total));
    let reason = format!("{who} held {held} of the {shown} that it was shown");
    let close = Advice::CloseOthers {
        needed: it.shortfall(),
    };
    let steps = match end_orphans(it) {
        Some(end) => [Some(end), share_the_card(it)],
        None => [share_the_card(it), Some(close.into())],
    };
    (Cause::Others, reason, steps.into_iter().flatten().collect())
}

fn fragmented(it: &Shortage) -> Finding {
    let (cached, size) = (Human(cached(it)), Human(it.size));
    let reason =
        format!("PyTorch's cache is fragmented; it had {cached} unused, but in no piece of {size}");
    let cure = Step::from(Advice::ExpandableSegments).sure_if(true);
    let steps = [cure].into_iter().chain(more_room(it));
    (Cause::Fragmented, reason, steps.collect())
}

fn filled(it: &Shortage) -> Finding {
    let share = it.refusal.used as f64 / it.shown().max(1) as f64;
    let (percent, shown) = ((share * 100.0).floor().min(100.0), Human(it.shown()));
    let reason =
        format!("it filled {percent:.0}% of the {shown} that it was shown, then needed more");
    let wanted = it.shortfall().saturating_mul(2).max(it.size);
    let mut steps = match it.has_looked() {
        true => more_slack(it, wanted),
        false => more_room(it),
    };
    // It never asked what is free, but a builder takes its share of the total.
    if !it.has_looked() && it.asker != Asker::PyTorch && it.refusal.total >= it.room {
        steps.extend(only_slack(it, wanted));
    }
    (Cause::Filled, reason, with_the_programs_part(it, steps))
}

fn missed(it: &Shortage) -> Finding {
    let (need, bound) = (Human(it.need), facts::bound(it));
    let reason = if it.is_piecemeal() {
        format!("{bound}, and it was still growing there")
    } else if it.may_be_fragmented() {
        let (held, size) = (Human(it.held_as(Kind::Plain)), Human(it.size));
        format!(
            "PyTorch held {held}, as tensors or as a fragmented cache, and asked for {size} more; {bound}"
        )
    } else if it.shortfall() <= it.room / 4 {
        format!("a near miss; it needs at least {need}, and {bound}")
    } else {
        format!("it needs at least {need}, and {bound}")
    };
    let fits_the_card = it.levels.raises(it.cost()) != Err(Obstacle::Card);
    let cause = match fits_the_card || it.is_within_reach_of_spill() {
        true => Cause::NearMiss,
        false => Cause::FarMiss,
    };
    (cause, reason, with_the_programs_part(it, more_room(it)))
}

fn unknown_size(it: &Shortage) -> Finding {
    let reached = Human(it.buffer().unwrap_or(it.size));
    let reason = format!(
        "the size of the request is not known, as it came in pieces; it got as far as {reached}"
    );
    let mut steps = Vec::from_iter(end_orphans(it).filter(|_| it.lacked_what_others_held()));
    steps.extend(more_room(it));
    if it.asker == Asker::PyTorch {
        return (
            Cause::UnknownSize,
            reason,
            with_the_programs_part(it, steps),
        );
    }
    steps.extend(spill::elsewhere(it));
    steps.push(Advice::SmallerWeights.into());
    if it.lacked_what_others_held() {
        let beside_it = it.refusal.used.saturating_sub(it.buffer().unwrap_or(0));
        let alone = it.device.room_beside(beside_it);
        steps.push(Advice::CloseOthersIfItFits { alone }.into());
    }
    (Cause::UnknownSize, reason, steps)
}

fn managed(it: &Shortage) -> Finding {
    let (need, room) = (Human(it.need), Human(it.room));
    let reason = format!("managed memory counts in full, and it needs {need} of {room}");
    let flag = Flag::Setting(Key::Managed, "ignore".into());
    let ignore = Step::with([flag], Advice::IgnoreManaged).sure_if(!it.device.may_be_wsl());
    // An integrated card has no other memory to move it to.
    let other = match it.device.integrated {
        true => it.need_less().into(),
        false => ignore,
    };
    let steps = higher_limit(it).into_iter().chain([other]);
    (Cause::Managed, reason, steps.collect())
}

/// The driver lacked memory of its own. That cannot be spilled, so only room on the card helps.
fn failed_load(it: &Shortage) -> Verdict {
    let used = it.refusal.used;
    let free = it
        .device
        .real_total
        .saturating_sub(used.saturating_add(it.others));
    if free > LARGEST_LOAD {
        return unexplained(it);
    }
    let (request, free) = (facts::request(it), Human(free));
    let fact = format!(
        "{request} with {free} free; the driver refused, and does not say how much that takes."
    );
    let mut facts: Vec<String> = [fact].into_iter().chain(facts::neighbours(it)).collect();
    let so = "which left the driver no room for a context, a module or a mapping";
    let finding = if it.others >= used {
        let reason = format!("other programs held {}, {so}", Human(it.others));
        (
            Cause::Others,
            reason,
            vec![Advice::CloseOrLimitOthers.into()],
        )
    } else if let Some(reached) = it.virtual_memory() {
        // A buffer that grows may fail as its latest piece is mapped.
        facts.insert(0, facts::where_to_find_the_size(it.asker).into());
        let reason = format!(
            "the size of the request is not known, as it may have come in pieces; it got as far as {}",
            Human(reached)
        );
        let steps = spill::of_unknown_size(it)
            .into_iter()
            .chain([Advice::SmallerWeights.into()]);
        (Cause::UnknownSize, reason, steps.collect())
    } else {
        let step = only_slack(it, LARGEST_LOAD).unwrap_or(Advice::NeedLess(it.asker).into());
        (
            Cause::Filled,
            format!("it held {} itself, {so}", Human(used)),
            vec![step],
        )
    };
    out_of_memory(it, finding, facts)
}

fn pinned_host(it: &Shortage) -> Verdict {
    Verdict {
        cause: Cause::PinnedHost,
        device: None,
        headline: "Out of pinned host memory, not of GPU memory.".into(),
        facts: vec![format!("{} of it; the driver refused.", facts::request(it))],
        steps: vec![Advice::PinLess.into()],
    }
}

fn unexplained(it: &Shortage) -> Verdict {
    if let Some(verdict) = unified::page_cache(it) {
        return verdict;
    }
    let guess = match it.refusal.code {
        OUT_OF_MEMORY => Advice::LookForAnotherLimit,
        _ => Advice::LookForADriverFault,
    };
    let (index, free) = (
        it.device.index,
        Human(it.card_room.saturating_sub(it.refusal.used)),
    );
    let (request, refuser) = (facts::request(it), refuser(it.refusal));
    Verdict {
        cause: Cause::Unknown,
        device: Some(index),
        headline: format!(
            "The driver failed a request that GPU {index} had room for; vramcap cannot tell why."
        ),
        facts: vec![format!("{request} with {free} free; {refuser} refused.")],
        steps: vec![guess.into()],
    }
}
