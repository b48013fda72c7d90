//! The one rule. It decides an allocation, a context, a reserve and a `set`, and gives the free
//! figure and the reason for a refusal.
//!
//! On each card, a group's *weight* is the larger of its reserve and of what lies inside it: its
//! own members' use, and its children's weights. A reserve counts only up to the limits above it.
//! A request is granted when at every level use stays within the limit, and weight stays within
//! it or does not grow.

use std::collections::BTreeMap;

use crate::units::MAX_DEPTH;

/// Whose limit a level has. Of equally tight ones, the first is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound {
    /// That of the ledger with this index in the process's chain.
    Ledger(usize),
    Process,
    Card,
}

#[derive(Clone, Copy, Debug)]
pub struct Level {
    pub bound: Bound,
    pub limit: u64,
    pub used: u64,
    /// Its own members' use, and its children's weights.
    pub inside: u64,
    pub reserve: u64,
}

impl Level {
    /// A level in which nothing is reserved.
    pub fn plain(bound: Bound, limit: u64, used: u64) -> Self {
        Self {
            bound,
            limit,
            used,
            inside: used,
            reserve: 0,
        }
    }
}

/// What one process can have.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub bytes: u64,
    /// The level that allows no more.
    pub tightest: Level,
    /// Whether that level would allow more, if other groups had no reserves.
    pub is_cut_by_reserves: bool,
    /// What is left of the nearest reserve. No other group can take it, but a limit may cut it.
    pub reserved: u64,
}

/// The largest request that the rule grants. `levels` go from the process outwards.
pub fn room(levels: impl IntoIterator<Item = Level>) -> Room {
    let mut room = Room {
        bytes: u64::MAX,
        tightest: Level::plain(Bound::Card, u64::MAX, 0),
        is_cut_by_reserves: false,
        reserved: 0,
    };
    // How much the reserves so far take in, before any weight at this level grows.
    let mut unspent = 0u64;
    for level in levels {
        let by_use = level.limit.saturating_sub(level.used);
        let by_weight = unspent.saturating_add(level.limit.saturating_sub(level.inside));
        let found = (by_use.min(by_weight), by_weight < by_use, level.bound);
        if found < (room.bytes, room.is_cut_by_reserves, room.tightest.bound) {
            (room.bytes, room.is_cut_by_reserves, room.tightest) = (found.0, found.1, level);
        }
        let left = level.reserve.min(level.limit).saturating_sub(level.inside);
        if unspent == 0 {
            room.reserved = left;
        }
        unspent = unspent.saturating_add(left);
    }
    room
}

/// The ids of a process's groups, outermost first, and then zeroes.
pub type Path = [u64; MAX_DEPTH];

/// How many groups there are along it.
pub fn depth(path: Path) -> usize {
    path.iter().take_while(|id| **id != 0).count()
}

/// The innermost group of a path.
pub fn group_of(path: Path) -> u64 {
    path[..depth(path)].last().copied().unwrap_or(0)
}

/// What a process, or all of a group, comes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load {
    /// With all claims in flight.
    pub held: u64,
    /// Without the claims that no reserve covers. Those may be about to be refused, and must not
    /// keep a sibling from its own reserve meanwhile. They still count as weight.
    pub used: u64,
    pub weight: u64,
}

impl Load {
    /// With no claim in flight, and no reserve.
    pub fn plain(held: u64) -> Self {
        let (used, weight) = (held, held);
        Self { held, used, weight }
    }
}

/// What one user's processes hold on one card, and what their groups have been promised.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    /// Sorted.
    pub processes: Vec<(Path, Load)>,
    /// By group, as are the next two.
    pub reserves: BTreeMap<u64, u64>,
    /// Reserves that are being asked for. Others must leave them, but nobody may rely on them yet.
    pub bids: BTreeMap<u64, u64>,
    /// Those of the groups that have a reserve in or under them.
    pub limits: BTreeMap<u64, u64>,
}

impl Tree {
    /// What lies inside the group whose path begins with `groups`; inside the root, for none.
    pub fn inside(&self, groups: &[u64]) -> Load {
        let depth = groups.len();
        let below = |(path, _): &(Path, Load)| &path[..depth] < groups;
        let rest = &self.processes[self.processes.partition_point(below)..];
        let own = &rest[..rest.partition_point(|(path, _)| path.starts_with(groups))];
        let child = |(path, _): &(Path, Load)| path.get(depth).copied().unwrap_or(0);
        let weigh = |same: &[(Path, Load)]| match child(&same[0]) {
            0 => sum(same.iter().map(|(_, load)| *load)),
            id => self.weigh(id, self.inside(&same[0].0[..=depth])),
        };
        sum(own.chunk_by(|a, b| child(a) == child(b)).map(weigh))
    }

    /// What the group has been promised.
    pub fn reserve(&self, group: u64) -> u64 {
        self.reserves.get(&group).copied().unwrap_or(0)
    }

    fn weigh(&self, group: u64, inside: Load) -> Load {
        let of = |sizes: &BTreeMap<u64, u64>| sizes.get(&group).copied();
        let reserve = self.reserve(group);
        let promised = inside.weight.max(reserve).max(of(&self.bids).unwrap_or(0));
        let limit = of(&self.limits).unwrap_or(u64::MAX);
        Load {
            held: inside.held,
            used: inside.used.max(inside.held.min(reserve)),
            weight: inside.held.max(promised.min(limit)),
        }
    }
}

fn sum(loads: impl Iterator<Item = Load>) -> Load {
    loads.fold(Load::default(), |a, b| Load {
        held: a.held.saturating_add(b.held),
        used: a.used.saturating_add(b.used),
        weight: a.weight.saturating_add(b.weight),
    })
}
