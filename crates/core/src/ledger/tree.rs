//! The arithmetic of nested groups: a group counts in its parent as the larger of its use and its
//! reserve.

use std::collections::BTreeMap;

use super::protocol::MAX_BYTES;

/// How deep groups may nest.
pub const MAX_DEPTH: usize = 4;

/// The ids of a process's groups, outermost first, and then zeroes.
pub type Path = [u64; MAX_DEPTH];

/// The most that may be held at each level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ceilings {
    /// By this process.
    pub own: u64,
    /// By its group, and by each one above that.
    pub groups: [u64; MAX_DEPTH],
    /// By all of the user's processes.
    pub root: u64,
}

impl Ceilings {
    pub const NONE: Self = Self {
        own: MAX_BYTES,
        groups: [MAX_BYTES; MAX_DEPTH],
        root: MAX_BYTES,
    };

    pub fn raised_by(self, bytes: u64) -> Self {
        let raise = |ceiling: u64| ceiling.saturating_add(bytes);
        Self {
            own: raise(self.own),
            groups: self.groups.map(raise),
            root: raise(self.root),
        }
    }
}

/// What a user's processes hold on one card, and what their groups have been promised.
#[derive(Default)]
pub struct Tree {
    pub holders: Vec<(Path, u64)>,
    /// By group.
    pub reserves: BTreeMap<u64, u64>,
    /// Reserves that are being asked for. Others must leave them, but nobody may rely on them yet.
    pub claims: BTreeMap<u64, u64>,
}

/// What one process can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    pub room: u64,
    /// The part of `room` that is left of the nearest reserve, which no other group can change.
    pub reserved: u64,
    /// What is promised to anybody and not yet used.
    pub unspent: u64,
    /// The id of the group whose ceiling sets `room`; 0 for the root.
    pub tightest: u64,
    /// What the process's own group counts as, apart from its own reserve.
    pub used: u64,
}

impl Tree {
    /// What lies directly in the level that `holders` share, which is `depth` below the root.
    fn inside(&self, holders: &[(Path, u64)], depth: usize) -> u64 {
        let child = |(path, _): &(Path, u64)| path.get(depth).copied().unwrap_or(0);
        let count = |holders: &[(Path, u64)]| match child(&holders[0]) {
            0 => held(holders),
            id => {
                let promised = [&self.reserves, &self.claims].map(|all| all.get(&id).copied());
                let used = self.inside(holders, depth + 1);
                promised.into_iter().flatten().fold(used, u64::max)
            }
        };
        let children = holders.chunk_by(|a, b| child(a) == child(b));
        children.map(count).fold(0, u64::saturating_add)
    }

    /// `held_in` gives a group's use by its own ledger, counting from the process's own group. That
    /// includes the members that the root does not know.
    pub fn standing(
        mut self,
        path: Path,
        ceilings: Ceilings,
        held_in: impl Fn(usize) -> u64,
    ) -> Standing {
        self.holders.sort_unstable();
        let mut holders = &self.holders[..];
        let used = self.inside(holders, 0);
        let mut standing = Standing {
            room: ceilings.root.saturating_sub(used),
            reserved: 0,
            unspent: used.saturating_sub(held(holders)),
            tightest: 0,
            used,
        };
        let depth = path.iter().take_while(|id| **id != 0).count();
        for (above, id) in path.into_iter().enumerate().take(depth) {
            let start = holders.partition_point(|(other, _)| other[above] < id);
            let end = holders.partition_point(|(other, _)| other[above] <= id);
            holders = &holders[start..end];
            let level = depth - 1 - above;
            let used = self.inside(holders, above + 1).max(held_in(level));
            let unspent = self
                .reserves
                .get(&id)
                .map_or(0, |it| it.saturating_sub(used));
            let below_ceiling = ceilings.groups[level].saturating_sub(used);
            standing.used = used;
            standing.room = standing.room.saturating_add(unspent);
            if below_ceiling <= standing.room {
                (standing.room, standing.tightest) = (below_ceiling, id);
            }
            if unspent > 0 {
                standing.reserved = unspent;
            }
        }
        standing.reserved = standing.reserved.min(standing.room);
        standing
    }
}

fn held(holders: &[(Path, u64)]) -> u64 {
    let each = holders.iter().map(|(_, bytes)| *bytes);
    each.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEAM: u64 = 7;
    const JOB: Path = [TEAM, 8, 0, 0];
    const OTHER_JOB: Path = [TEAM, 9, 0, 0];
    const STRANGER: Path = [3, 0, 0, 0];

    fn room(path: Path, groups: [u64; 2], holders: &[(Path, u64)]) -> (u64, u64) {
        let tree = Tree {
            holders: [holders, &[(JOB, 0), (OTHER_JOB, 0), (STRANGER, 0)]].concat(),
            reserves: [(TEAM, 6), (JOB[1], 4)].into(),
            ..Tree::default()
        };
        let ceilings = Ceilings {
            groups: [groups[0], groups[1], 99, 99],
            root: 12,
            ..Ceilings::NONE
        };
        let standing = tree.standing(path, ceilings, |_| 0);
        (standing.room, standing.reserved)
    }

    #[test]
    fn a_group_counts_as_the_larger_of_its_use_and_its_reserve() {
        assert_eq!(room(STRANGER, [99, 99], &[]), (6, 0));
        assert_eq!(room(STRANGER, [99, 99], &[(OTHER_JOB, 3)]), (5, 0));
        assert_eq!(room(OTHER_JOB, [99, 10], &[]), (6, 2));
        assert_eq!(room(JOB, [99, 10], &[(JOB, 1)]), (9, 3));
        assert_eq!(
            room(JOB, [99, 10], &[(STRANGER, 6), (OTHER_JOB, 2)]),
            (4, 4)
        );
    }

    #[test]
    fn nothing_is_taken_back_when_a_level_above_is_overfull() {
        assert_eq!(room(JOB, [99, 1], &[(STRANGER, 11)]), (4, 4));
        assert_eq!(room(JOB, [2, 10], &[]), (2, 2));
    }
}
