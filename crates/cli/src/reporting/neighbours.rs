//! Adds to a report what its ledger does not know: the groups beside the job, and the queue.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsStr;

use procfs::ProcError;
use procfs::process::Process;
use vramcap_core::group::{self, Scene};
use vramcap_core::ledger::{Entry, Ledger};
use vramcap_core::os;
use vramcap_core::settings::{Settings, UNLIMITED, UserBudget};
use vramcap_core::store::{ROOT, StateDir};
use vramcap_core::units::lineage;
use vramcap_report::{Device, Holder, Neighbour, Report, Snapshot, Waiting};

use crate::queue::plan;

const MOST_NEIGHBOURS: usize = 64;
const MOST_MEMBERS: usize = 16;

/// `own` is the ledger that `report` was made of.
pub fn add(report: &mut Report, own: &Ledger, settings: &Settings) {
    let user = UserBudget::load().unwrap_or_default();
    let root = StateDir::new(&group::root_dir(settings, &user)).open(ROOT);
    let root = root.ok().flatten().map(Ledger::from);
    report.waiting = root
        .and_then(|root| waiting(&root, own, &user))
        .filter(|_| own.members().iter().next().is_none());
    // Opening every group is slow, and only these two need an explanation.
    if report.waiting.is_none() && report.devices.iter().all(|it| it.refusals == 0) {
        return;
    }
    let state_dir = StateDir::new(&settings.state_dir);
    let is_inside = |name: &str| lineage(name).any(|it| Some(it) == own.name());
    let names = state_dir.group_names().unwrap_or_default().into_iter();
    let open = |name: String| Some(Ledger::from(state_dir.open(&name).ok()??));
    // Innermost first, so that each member is put down to its own group.
    let groups: Vec<Ledger> = names
        .filter(|it| !is_inside(it))
        .rev()
        .filter_map(open)
        .collect();
    for device in &mut report.devices {
        let mut counted: BTreeSet<u32> = own.members().iter().map(|it| it.pid()).collect();
        let mut found: Vec<_> = groups
            .iter()
            .filter_map(|it| neighbour(it, device, &mut counted))
            .collect();
        let is_above = |name: &str| {
            report
                .group
                .iter()
                .flat_map(|it| lineage(it))
                .any(|it| it == name)
        };
        found.sort_by_key(|it| (!is_above(&it.group), Reverse(it.used.max(it.reserve))));
        found.truncate(MOST_NEIGHBOURS);
        device.neighbours = found;
        device.user_limit =
            Some(user.budget.limits(&device.identity()).limit).filter(|it| *it != UNLIMITED);
    }
}

fn neighbour(group: &Ledger, device: &Device, counted: &mut BTreeSet<u32>) -> Option<Neighbour> {
    let card = group
        .cards()
        .all()
        .into_iter()
        .find(|it| it.identity().uuid == device.uuid)?;
    let own = group
        .members()
        .iter()
        .filter(|it| !counted.contains(&it.pid()));
    let mut members: Vec<Holder> = own
        .map(|it| Holder::of(it, it.by_kind(card.id).sum()))
        .collect();
    counted.extend(members.iter().filter_map(|it| it.pid));
    members.retain(|it| it.bytes > 0);
    members.sort_by_key(|it| Reverse(it.bytes));
    let used = members
        .iter()
        .map(|it| it.bytes)
        .fold(0, u64::saturating_add);
    members.truncate(MOST_MEMBERS);
    let limit = group
        .budget()
        .in_force()
        .ok()?
        .limits(&card.identity())
        .limit;
    Some(Neighbour {
        group: group.name()?.into(),
        limit: Some(limit).filter(|it| *it != UNLIMITED),
        reserve: Snapshot::of(card).ok()?.reserve,
        is_orphaned: has_lost_its_run(group.name()?, &members),
        used,
        members,
    })
}

/// A run's own group is named for its PID. In another PID namespace that says nothing, and there
/// the members' PIDs are not ours to name either.
fn has_lost_its_run(name: &str, members: &[Holder]) -> bool {
    let pid = group::run_of_unnamed(name);
    let is_ours = |it: &Holder| {
        let variables = it
            .pid
            .and_then(|pid| Process::new(pid.cast_signed()).ok()?.environ().ok());
        variables.is_some_and(|all| {
            all.get(OsStr::new("VRAMCAP_GROUP"))
                .is_some_and(|it| it == name)
        })
    };
    let is_gone = |pid: u32| matches!(Process::new(pid.cast_signed()), Err(ProcError::NotFound(_)));
    pid.is_some_and(is_gone) && members.iter().all(is_ours)
}

fn waiting(root: &Ledger, own: &Ledger, policy: &UserBudget) -> Option<Waiting> {
    let waiters = group::Queue(root).waiters();
    let waiter = waiters.iter().find(|it| it.group == own.id())?;
    let mut scene = Scene::from_outside(Some(root), policy);
    scene.narrow_to(waiter.entry.wishes.iter().map(|it| it.card).collect());
    let describe = |entry: &Entry| {
        let named = waiters.iter().find(|it| it.entry.id() == entry.id());
        let nameless = || format!("a job of user {}", os::user_name(entry.user));
        Holder {
            name: named.map_or_else(nameless, |it| it.label.clone()),
            pid: named.map(|it| it.pid),
            label: None,
            bytes: entry.bytes(),
        }
    };
    let ahead = plan::line(&scene)
        .into_iter()
        .take_while(|it| it.id() != waiter.entry.id());
    Some(Waiting {
        reserve: waiter.entry.bytes(),
        waits_for: waiter.waits_for.clone(),
        ahead: ahead.map(describe).collect(),
    })
}
