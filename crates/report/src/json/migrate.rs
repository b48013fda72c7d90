//! Fills in what reports of version 0.1 lack, so that their readers need not know of versions.

use vramcap_core::rule::{Load, Path, Tree};
use vramcap_core::settings::{Budget, Key, UNLIMITED};
use vramcap_core::units::{Kind, MAX_DEPTH, MIB, lineage};

use super::{
    Afterwards, BudgetLevel, Device, LevelOwner, Phase, RefusalGroup, Report, Sharing, WeighedLevel,
};

/// A report from elsewhere may list any number.
const MOST_GROUPS: usize = 64;
/// Only the latest are filled in where that takes a search, for the same reason.
const MOST_RECORDS: usize = 1024;

pub fn bring_up_to_date(report: &mut Report) {
    for index in (0..report.phases.len()).rev().take(MOST_RECORDS) {
        let peak = || phase_peak(&report.phases[index..], &report.devices);
        report.phases[index].peak = report.phases[index].peak.or_else(peak);
    }
    for card in 0..report.devices.len() {
        let count = report.devices[card].refusal_groups.len();
        for index in (0..count).rev().take(MOST_RECORDS) {
            let device = &report.devices[card];
            let refusal = &device.refusal_groups[index];
            // Looks were first recorded together with labels. Most programs do look.
            let look = refusal.label.is_none().then_some(0);
            let refusal = completed(report, device, refusal);
            let device = &mut report.devices[card];
            device.refusal_groups[index] = refusal;
            device.first_look_ms = device.first_look_ms.or(look);
        }
    }
}

/// That of the first of `phases`, read off the timeline.
fn phase_peak(phases: &[Phase], devices: &[Device]) -> Option<u64> {
    let (phase, later) = phases.split_first().filter(|(it, _)| it.name.is_some())?;
    let next = later.iter().find(|it| it.pid == phase.pid);
    let end_ms = next.map_or(u64::MAX, |it| it.at_ms);
    let samples = devices.iter().flat_map(|device| &device.timeline);
    let within = samples.filter(|it| it.until_ms > phase.at_ms && it.at_ms <= end_ms);
    within.map(|it| it.used).max()
}

fn completed(report: &Report, device: &Device, old: &RefusalGroup) -> RefusalGroup {
    let mut new = old.clone();
    if old.levels.is_empty() {
        new.levels = levels(report, device, old);
    }
    if old.label.is_none() {
        new.label = Some(old.process.clone());
        let handles = old.used_by_kind.get(Kind::Vmm.name());
        new.kind = handles
            .filter(|it| **it > old.used / 2)
            .map(|_| Kind::Vmm.name().into());
    }
    new.sharing.get_or_insert(Sharing {
        processes: 1,
        own: old.used,
        cards: report.devices.len() as u64,
    });
    new.afterwards
        .get_or_insert_with(|| afterwards(device, old));
    new
}

/// Use that rose well past the refusal shows that some later request was granted.
fn afterwards(device: &Device, refusal: &RefusalGroup) -> Afterwards {
    let pieces = if refusal.at_least { refusal.size } else { 0 };
    let enough = refusal.used.saturating_add(pieces.max(64 * MIB));
    let samples = device.timeline.iter().map(|it| (it.at_ms, it.used));
    let mut all = samples.chain([(device.peak_makeup.at_ms, device.peak)]);
    let went_on = all.any(|(at_ms, used)| at_ms > refusal.last_ms && used >= enough);
    Afterwards {
        grants: went_on.into(),
        synchronisations: 0,
        until_ms: refusal.last_ms,
    }
}

/// Rebuilds what the rule knew, from the budget that was hit and the groups beside the job.
fn levels(report: &Report, device: &Device, refusal: &RefusalGroup) -> Vec<WeighedLevel> {
    let level = |owner, name: &str, limit: Option<u64>, load: Load, reserve| WeighedLevel {
        owner,
        is_own: false,
        name: name.into(),
        limit,
        used: load.used,
        inside: load.weight,
        reserve,
    };
    let plain = |owner, limit, used| level(owner, "", Some(limit), Load::plain(used), 0);
    let hit = |level| refusal.budget.as_ref().filter(|it| it.level == level);
    let (own, used) = (report.group.as_deref().unwrap_or_default(), refusal.used);
    let mut levels = Vec::new();

    // A hit at the card's size, less headroom, is no limit's doing.
    let limit =
        hit(BudgetLevel::Group).filter(|it| it.name == own && it.limit < device.room_beside(0));
    let limit = limit
        .map(|it| it.limit)
        .or_else(|| given_limit(report, device));
    if let Some(hit) = hit(BudgetLevel::Process).filter(|it| Some(it.limit) != limit) {
        levels.push(plain(LevelOwner::Process, hit.limit, hit.used));
    } else if refusal.label.is_none() && refusal.limit < device.limit {
        // The very first reports do not say which budget was hit.
        levels.push(plain(LevelOwner::Process, refusal.limit, used));
    }
    levels.push(WeighedLevel {
        is_own: true,
        ..level(
            LevelOwner::Group,
            own,
            limit,
            Load::plain(used),
            device.reserve,
        )
    });

    let tree = tree(own, device, used);
    for name in lineage(own).take(MAX_DEPTH).filter(|it| *it != own) {
        let listed = device.neighbours.iter().find(|it| it.group == name);
        let hit = hit(BudgetLevel::Parent).filter(|it| it.name == name);
        let limit = hit.map(|it| it.limit).or(listed.and_then(|it| it.limit));
        let depth = lineage(name).count().min(MAX_DEPTH);
        let mut load = tree.inside(&path(name, own, device)[..depth]);
        if let Some(hit) = hit {
            (load.used, load.weight) = (hit.used, load.weight.max(hit.used));
        }
        let reserve = listed.map_or(0, |it| it.reserve);
        levels.push(level(LevelOwner::Group, name, limit, load, reserve));
    }

    let load = tree.inside(&[]);
    levels.push(match hit(BudgetLevel::User) {
        Some(hit) => plain(LevelOwner::User, hit.limit, hit.used),
        None => level(LevelOwner::User, "", device.user_limit, load, 0),
    });
    let card_room = device.room_beside(device.others_at(refusal));
    let with_neighbours = card_room.saturating_add(load.held.saturating_sub(used));
    levels.push(level(LevelOwner::Card, "", Some(with_neighbours), load, 0));
    // The reserves that refused it may have ended before the report was made.
    if let Some(hit) = hit(BudgetLevel::Reserves) {
        levels.push(plain(
            LevelOwner::Free,
            hit.limit.saturating_sub(hit.used),
            0,
        ));
    }
    levels
}

/// A device's own `limit` has those above it merged in.
fn given_limit(report: &Report, device: &Device) -> Option<u64> {
    let mut budget = Budget::default();
    budget
        .set(Key::Limit, report.settings.get(Key::Limit.name())?)
        .ok()?;
    Some(budget.limits(&device.identity()).limit).filter(|it| *it != UNLIMITED)
}

/// A group's id is its place among the neighbours, and the job's own come after those.
fn path(name: &str, own: &str, device: &Device) -> Path {
    let listed = device.neighbours.iter().map(|it| it.group.as_str());
    let names: Vec<&str> = listed.take(MOST_GROUPS).chain(lineage(own)).collect();
    let id = |part| {
        let place = names.iter().position(|it| *it == part);
        place.map_or(u64::MAX, |it| it as u64 + 1)
    };
    let mut ids: Vec<u64> = lineage(name).map(id).collect();
    std::array::from_fn(|_| ids.pop().unwrap_or(0))
}

fn tree(own: &str, device: &Device, used: u64) -> Tree {
    let mut tree = Tree::default();
    let mut add = |name: &str, held: u64, reserve: u64, limit: Option<u64>| {
        let path = path(name, own, device);
        let id = path.into_iter().rfind(|id| *id != 0).unwrap_or(0);
        tree.processes.push((path, Load::plain(held)));
        tree.reserves.entry(id).or_insert(reserve);
        tree.limits.extend(limit.map(|limit| (id, limit)));
    };
    for it in device.neighbours.iter().take(MOST_GROUPS) {
        add(&it.group, it.used, it.reserve, it.limit);
    }
    add(own, used, device.reserve, None);
    tree.processes.sort();
    tree
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &[u8] = include_bytes!("../../../../tests/fixtures/report/format-1.json");

    #[test]
    fn the_first_reports_gain_what_they_lack_once() {
        let report = Report::parse(FIRST).unwrap();
        let (device, refusal) = (&report.devices[0], &report.devices[0].refusal_groups[0]);
        let levels = refusal
            .levels
            .iter()
            .map(|it| (it.owner, it.is_own, it.limit));
        let expected = [
            (LevelOwner::Group, true, None),
            (LevelOwner::User, false, None),
            (LevelOwner::Card, false, Some(device.real_total)),
        ];
        assert_eq!(levels.collect::<Vec<_>>(), expected);
        assert_eq!(refusal.afterwards.map(|it| it.grants), Some(0));
        assert!(device.first_look_ms.is_some() && refusal.sharing.is_some());
        assert_eq!(
            Report::parse(&serde_json::to_vec(&report).unwrap()).unwrap(),
            report
        );
    }
}
