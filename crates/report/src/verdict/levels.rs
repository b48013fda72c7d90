//! The budgets above a refused request, rebuilt from the report, so that the one rule can say what
//! would have let it in.

use crate::{BudgetLevel, Device, RefusalGroup, Report};
use vramcap_core::rule::{self, Bound, Level, Load, Path, Room, Tree};
use vramcap_core::settings::{Budget, Key, UNLIMITED};
use vramcap_core::units::{MAX_DEPTH, lineage};

/// A report from elsewhere may list any number.
const MOST_GROUPS: usize = 64;

/// Whose limit a level has.
#[derive(Clone, PartialEq)]
pub enum Owner {
    /// The report's own, which flags can change.
    Job,
    Group(String),
    User,
    Process,
    Card,
}

#[derive(Clone)]
pub struct Levels {
    /// From the job outwards.
    owners: Vec<Owner>,
    levels: Vec<Level>,
}

/// Why no higher limits would let a request in.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    Card,
    Reserves,
    User(u64),
    Process(u64),
}

impl Levels {
    /// `card_room` is the most that the job could have held beside other programs.
    pub fn of(report: &Report, device: &Device, refusal: &RefusalGroup, card_room: u64) -> Self {
        let mut all = Self {
            owners: Vec::new(),
            levels: Vec::new(),
        };
        let (used, hit) = (refusal.used, refusal.budget.as_ref());
        let limit = own_limit(report, device, refusal);
        match hit.filter(|it| it.level == BudgetLevel::Process && it.limit != limit) {
            Some(hit) => all.add(Owner::Process, hit.limit, Load::plain(hit.used), 0),
            // Older reports do not say which budget was hit.
            None if refusal.label.is_none() && refusal.limit < device.limit => {
                all.add(Owner::Process, refusal.limit, Load::plain(used), 0);
            }
            None => {}
        }
        all.add(Owner::Job, limit, Load::plain(used), device.reserve);
        let own = report.group.as_deref().unwrap_or_default();
        let tree = tree(own, device, used);
        for name in lineage(own).take(MAX_DEPTH) {
            let listed = device.neighbours.iter().find(|it| it.group == name);
            let hit = hit.filter(|it| it.level == BudgetLevel::Parent && it.name == name);
            let limit = hit.map(|it| it.limit).or(listed.and_then(|it| it.limit));
            let path = path(name, own, device);
            let mut load = tree.inside(&path[..lineage(name).count().min(MAX_DEPTH)]);
            if let Some(hit) = hit {
                (load.used, load.weight) = (hit.used, load.weight.max(hit.used));
            }
            let reserve = listed.map_or(0, |it| it.reserve);
            all.add(
                Owner::Group(name.into()),
                limit.unwrap_or(UNLIMITED),
                load,
                reserve,
            );
        }
        let load = tree.inside(&[]);
        match hit.filter(|it| it.level == BudgetLevel::User) {
            Some(hit) => all.add(Owner::User, hit.limit, Load::plain(hit.used), 0),
            None => all.add(Owner::User, device.user_limit.unwrap_or(UNLIMITED), load, 0),
        }
        let with_neighbours = card_room.saturating_add(load.held.saturating_sub(used));
        all.add(Owner::Card, with_neighbours, load, 0);
        // The reserves that refused it may have ended before the report was made.
        if let Some(hit) = hit.filter(|it| it.level == BudgetLevel::Reserves)
            && !all.room().is_cut_by_reserves
        {
            let weight = used.saturating_add(card_room.saturating_sub(hit.limit));
            all.add(
                Owner::Card,
                card_room,
                Load {
                    weight,
                    ..Load::plain(used)
                },
                0,
            );
        }
        all
    }

    fn add(&mut self, owner: Owner, limit: u64, load: Load, reserve: u64) {
        let (bound, used, inside) = (Bound::Ledger(self.levels.len()), load.used, load.weight);
        self.levels.push(Level {
            bound,
            limit,
            used,
            inside,
            reserve,
        });
        self.owners.push(owner);
    }

    /// How much more the job could have had.
    pub fn room(&self) -> Room {
        rule::room(self.levels.iter().copied())
    }

    pub fn tightest(&self) -> &Owner {
        &self.owners[self.index_of(&self.room())]
    }

    fn index_of(&self, room: &Room) -> usize {
        match room.tightest.bound {
            Bound::Ledger(index) => index,
            _ => self.levels.len() - 1,
        }
    }

    /// Whether every limit has room for `bytes` more, whatever the card has.
    pub fn limits_allow(&self, bytes: u64) -> bool {
        let limits = self
            .levels
            .iter()
            .zip(&self.owners)
            .filter(|(_, owner)| **owner != Owner::Card);
        rule::room(limits.map(|(level, _)| *level)).bytes >= bytes
    }

    /// The limits that must rise for `bytes` more to be granted, each with the least that will do.
    pub fn raises(&self, bytes: u64) -> Result<Vec<(Owner, u64)>, Obstacle> {
        let (mut raised, mut raises) = (self.clone(), Vec::new());
        for _ in 0..=self.levels.len() {
            let room = raised.room();
            if room.bytes >= bytes {
                return Ok(raises);
            }
            let (index, level) = (self.index_of(&room), room.tightest);
            match &self.owners[index] {
                Owner::Card
                    if room.is_cut_by_reserves
                        && level.used.saturating_add(bytes) <= level.limit =>
                {
                    return Err(Obstacle::Reserves);
                }
                Owner::Card => break,
                Owner::User => return Err(Obstacle::User(level.limit)),
                Owner::Process => return Err(Obstacle::Process(level.limit)),
                owner => {
                    raised.levels[index].limit = level.used.max(level.inside).saturating_add(bytes);
                    raises.push((owner.clone(), raised.levels[index].limit));
                }
            }
        }
        Err(Obstacle::Card)
    }
}

/// The job's own limit when it was refused. A device's `limit` has those above it merged in.
fn own_limit(report: &Report, device: &Device, refusal: &RefusalGroup) -> u64 {
    let is_own =
        |level, name: &str| level == BudgetLevel::Group && report.group.as_deref() == Some(name);
    let mut budget = Budget::default();
    let given = report.settings.get(Key::Limit.name());
    let given = given.and_then(|text| budget.set(Key::Limit, text).ok());
    let given = given.map_or(UNLIMITED, |()| budget.limits(&device.identity()).limit);
    // A hit at the card's size, less headroom, is no limit's doing.
    let ceiling = device.real_total.saturating_sub(device.headroom);
    let hit = refusal
        .budget
        .as_ref()
        .filter(|it| is_own(it.level, &it.name) && it.limit < ceiling);
    hit.map_or(given, |it| it.limit)
}

/// A group's id is its place among the neighbours, and the job's own come after those.
fn path(name: &str, own: &str, device: &Device) -> Path {
    let listed = device.neighbours.iter().map(|it| it.group.as_str());
    let names: Vec<&str> = listed.take(MOST_GROUPS).chain(lineage(own)).collect();
    let id = |part| {
        names
            .iter()
            .position(|it| *it == part)
            .map_or(u64::MAX, |it| it as u64 + 1)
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
