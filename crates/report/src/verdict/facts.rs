//! What a verdict says of a shortage besides its cause.

use vramcap_core::units::{Human, Kind};

use super::asker::Asker;
use super::levels::Owner;
use super::shortage::{NOISE, Shortage};
use super::text::{asked, asker, holder, largest_lines, neighbour, parts, refuser, with_callers};
use super::{Cause, spill};
use crate::{BudgetLevel, Holder};

const MOST_NAMED: usize = 3;

pub fn of(it: &Shortage, cause: Cause) -> Vec<String> {
    let (request, used, refuser) = (request(it), Human(it.refusal.used), refuser(it.refusal));
    let mut facts = Vec::new();
    if cause == Cause::UnknownSize {
        facts.push(where_to_find_the_size(it.asker).into());
        // How far one piece fell short says nothing of the whole.
        let bound = bound(it);
        facts.push(format!(
            "{request} with {used} in use, and {bound}; {refuser} refused."
        ));
    } else {
        let is_open = it.is_size_unknown() || it.size == 0;
        let (least, short) = (
            if is_open { "at least " } else { "" },
            Human(it.shortfall()),
        );
        facts.push(format!(
            "{request} with {used} in use, and fell {least}{short} short; {refuser} refused."
        ));
    }
    facts.extend(requesting_line(it));
    facts.extend(
        it.failure
            .iter()
            .flat_map(|(_, moment)| largest_lines(moment)),
    );
    facts.extend(it.by_pytorch().map(|moment| {
        let (live, cached) = (Human(moment.live), Human(moment.cached));
        format!("PyTorch held {live} in tensors, and {cached} more in its cache.")
    }));
    facts.extend(it.by_pytorch().and_then(parts));
    let leak = it.growth.as_ref().and_then(|it| it.line.as_ref());
    if leak
        .and_then(|it| it.growth)
        .is_some_and(|it| it.is_by_graph)
    {
        facts.push(
            "An autograd graph keeps that memory: a result of each turn is still attached to it."
                .into(),
        );
    }
    facts.extend([budget(it), sharers(it), grower(it)].into_iter().flatten());
    if cause != Cause::Others && it.lacked_what_others_held() {
        facts.push(format!("Other programs held {}.", Human(it.others)));
    }
    facts.extend(neighbours(it));
    let overhead = it.held_as(Kind::Overhead);
    if overhead > it.refusal.used / 2 {
        facts.push(format!(
            "Contexts and modules alone took {}.",
            Human(overhead)
        ));
    }
    facts.extend(spill::why_it_did_not_help(it));
    facts
}

pub fn where_to_find_the_size(asker: Asker) -> &'static str {
    match asker {
        Asker::PyTorch => "PyTorch's own error gives the size, after \"Tried to allocate\".",
        _ => {
            "Compare that with the size of the model's weights: an engine build seems to need them all in one buffer."
        }
    }
}

/// Whose memory it is.
pub fn place(it: &Shortage) -> &'static str {
    if it.device.integrated {
        "machine"
    } else {
        "card"
    }
}

/// As in `the limit is 4 GiB`.
pub fn bound(it: &Shortage) -> String {
    let room = Human(it.room);
    match it.levels.tightest() {
        _ if it.levels.room().is_cut_by_reserves => {
            format!("other groups' reserves leave it {room}")
        }
        Owner::Card => format!("the {} has room for {room}", place(it)),
        Owner::Job | Owner::Process => format!("the limit is {room}"),
        Owner::Group(_) | Owner::User => format!("a budget that it shares leaves it {room}"),
    }
}

pub fn request(it: &Shortage) -> String {
    let phase = it.refusal.phase.as_ref();
    let phase = phase.map_or(String::new(), |name| format!(", in phase \"{name}\","));
    let size = match it.size == it.refusal.size {
        true => asked(it.refusal),
        false => Human(it.size).to_string(),
    };
    let piece = if it.buffer().is_some() {
        "a piece of "
    } else {
        ""
    };
    format!("{}{phase} asked for {piece}{size}", asker(it.refusal))
}

pub fn requesting_line(it: &Shortage) -> Option<String> {
    let (_, moment) = it.failure?;
    let line = moment.request.as_ref().filter(|it| !it.file.is_empty())?;
    Some(format!("That request came from {}.", with_callers(line)))
}

/// Names a budget that is not the job's own.
fn budget(it: &Shortage) -> Option<String> {
    let hit = it.refusal.budget.as_ref()?;
    let what = match hit.level {
        BudgetLevel::Parent => "group",
        BudgetLevel::User => "user",
        _ => return None,
    };
    let (name, used, limit) = (&hit.name, Human(hit.used), Human(hit.limit));
    Some(format!(
        "The budget of {what} {name} was hit: {used} of {limit} in use."
    ))
}

/// The group's other processes on this card, by name where they outlived the refused one.
fn sharers(it: &Shortage) -> Option<String> {
    let sharing = it.refusal.sharing.filter(|it| it.processes > 1)?;
    let is_another = |other: &&Holder| other.pid != Some(it.refusal.pid) && other.bytes >= NOISE;
    let living = it.device.holders.iter().filter(is_another).take(MOST_NAMED);
    let living = living.map(|it| format!("; {} still holds {}", holder(it), Human(it.bytes)));
    Some(format!(
        "{} processes of its group were on this card, and the one that asked held {}{}.",
        sharing.processes,
        Human(sharing.own),
        living.collect::<String>()
    ))
}

fn grower(it: &Shortage) -> Option<String> {
    let grower = it
        .refusal
        .grower
        .as_ref()
        .filter(|_| it.report.processes > 1)?;
    let (name, bytes) = (holder(grower), Human(grower.bytes));
    Some(format!(
        "{name} had grown the most before that, by {bytes}."
    ))
}

/// The other groups that stood in its way, if more than its own limit did.
pub fn neighbours(it: &Shortage) -> Vec<String> {
    let is_shared = it.need > it.card_room || it.size == 0 || *it.levels.tightest() != Owner::Job;
    let all = it.device.neighbours.iter();
    let large = all.filter(|it| is_shared && it.used.max(it.reserve) >= NOISE);
    large.take(MOST_NAMED).map(neighbour).collect()
}
