//! One card as the whole machine has it: what each user holds, and what has been promised to them.
//!
//! A bid and the queue's plan both ask [`Standing::fit`], which asks the rule. So the plan cannot
//! count on a start that the bid would refuse.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use crate::rule::{self, Bound, Level, Load, Path, Tree};
use crate::settings::UNLIMITED;
use crate::units::MAX_DEPTH;

/// One figure for each group along a [`Path`].
pub type AlongPath = [u64; MAX_DEPTH];

/// A job's user, and its id. Another user's notice could give any id.
pub type JobId = (u32, u64);

/// A process that holds memory, or keeps its groups' reserves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holder {
    /// The id of the preemptible job that it is part of, or 0.
    pub job: u64,
    pub path: Path,
    /// What the driver has granted it.
    pub on_record: u64,
    /// What it is asking the driver for just now.
    pub arriving: u64,
    /// The `run` that started it has ended.
    pub is_orphan: bool,
}

/// One user's part of the card, over all of their state folders.
#[derive(Clone, Debug)]
pub struct Tenant {
    /// The machine's policy gives these two.
    pub budget: u64,
    pub reserve: u64,
    pub holders: Vec<Holder>,
    /// With no processes in it.
    pub promises: Tree,
}

impl Default for Tenant {
    fn default() -> Self {
        Self {
            budget: UNLIMITED,
            reserve: 0,
            holders: Vec::new(),
            promises: Tree::default(),
        }
    }
}

impl Tenant {
    fn tree(&self) -> Tree {
        let process = |it: &Holder| {
            let mut load = Load::plain(it.on_record.saturating_add(it.arriving));
            load.used = it.on_record;
            (it.path, load)
        };
        let mut processes: Vec<_> = self.holders.iter().map(process).collect();
        processes.sort_unstable();
        Tree {
            processes,
            ..self.promises.clone()
        }
    }

    /// What the holders that `which` picks have on record.
    pub fn held_by(&self, which: impl Fn(&Holder) -> bool) -> u64 {
        let picked = self.holders.iter().filter(|it| which(it));
        picked.map(|it| it.on_record).fold(0, u64::saturating_add)
    }

    /// A user counts only up to their budget, whatever their notice says.
    pub fn on_record(&self) -> u64 {
        self.held_by(|_| true).min(self.budget)
    }

    /// What their processes hold or their groups have reserved, up to the budget.
    pub fn weight(&self) -> u64 {
        self.tree().inside(&[]).weight.min(self.budget)
    }

    /// The same, or else the reserve that the policy gives them.
    fn share(&self) -> u64 {
        self.weight().max(self.reserve)
    }

    pub fn has_promises(&self) -> bool {
        !self.promises.reserves.is_empty() || !self.promises.bids.is_empty()
    }

    /// What others must leave really free for them.
    pub fn unspent(&self) -> u64 {
        self.share().saturating_sub(self.on_record())
    }
}

/// What a job asks of one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Want {
    pub reserves: AlongPath,
    pub limits: AlongPath,
    /// The user's.
    pub budget: u64,
    pub headroom: u64,
    /// What must be there for it to start, though it is not reserved.
    pub room: u64,
}

impl Default for Want {
    fn default() -> Self {
        Self {
            limits: [UNLIMITED; MAX_DEPTH],
            budget: UNLIMITED,
            ..Self::zeroed()
        }
    }
}

impl Want {
    /// The largest of its sizes.
    pub fn bytes(&self) -> u64 {
        self.reserves.into_iter().fold(self.room, u64::max)
    }

    /// Each group of `path`, with its limit and what it is to weigh.
    fn along(&self, path: Path) -> impl Iterator<Item = (u64, u64, u64)> {
        let depth = rule::depth(path);
        (0..depth).map(move |index| {
            let room = if index + 1 == depth { self.room } else { 0 };
            let bytes = self.reserves[index].max(room);
            (path[index], self.limits[index], bytes)
        })
    }
}

/// What the rule says of a want.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fit {
    /// How much more than now its groups would weigh at the least.
    pub needed: u64,
    /// What its own group could have.
    pub room: u64,
    /// The outermost of its reserves that does not fit.
    pub lack: Option<Lack>,
    /// It would not fit on an endless card either, for its groups' limits or the user's budget.
    pub is_past_own_limits: bool,
    /// It would take something that is not reserved for a group above it.
    pub exceeds_parents_reserve: bool,
    /// The same, counting the user's reserve too.
    pub exceeds_users_reserve: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Lack {
    /// That of the group which the reserve is for, from 1.
    pub depth: usize,
    /// The largest reserve that there is room for.
    pub available: u64,
    /// Its `Bound::Ledger` has a group's depth, or 0 for the user's budget.
    pub tightest: Level,
}

impl Fit {
    pub fn fits(&self) -> bool {
        self.lack.is_none()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// The card's size, less what programs outside vramcap hold.
    pub capacity: u64,
    /// By the user's number.
    pub tenants: BTreeMap<u32, Tenant>,
}

impl Standing {
    pub fn sum(&self, figure: impl Fn(u32, &Tenant) -> u64) -> u64 {
        let each = self.tenants.iter().map(|(user, it)| figure(*user, it));
        each.fold(0, u64::saturating_add)
    }

    pub fn on_record(&self) -> u64 {
        self.sum(|_, it| it.on_record())
    }

    /// What is really free.
    pub fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.on_record())
    }

    /// What a preemptible job's processes have on record.
    pub fn held_by(&self, (user, id): JobId) -> u64 {
        let tenant = self.tenants.get(&user);
        tenant.map_or(0, |it| it.held_by(|it| it.job == id))
    }

    /// What has been promised to a user's group.
    pub fn reserve(&self, user: u32, group: u64) -> u64 {
        let tenant = self.tenants.get(&user);
        tenant.map_or(0, |it| it.promises.reserve(group))
    }

    /// The card once some jobs have ended. A reserve ends with the last holder in its group.
    pub fn without(&self, is_gone: impl Fn(JobId) -> bool) -> Self {
        let mut rest = self.clone();
        for (user, tenant) in &mut rest.tenants {
            tenant.holders.retain(|it| !is_gone((*user, it.job)));
            let is_kept = |group: &u64| tenant.holders.iter().any(|it| it.path.contains(group));
            tenant.promises.reserves.retain(|group, _| is_kept(group));
        }
        rest
    }

    /// Makes it the card as it will be once the job has started.
    pub fn let_in(&mut self, (user, job): JobId, path: Path, want: &Want) {
        let tenant = self.tenants.entry(user).or_default();
        tenant.holders.push(Holder {
            job,
            path,
            ..Holder::default()
        });
        for (group, limit, bytes) in want.along(path) {
            promise(&mut tenant.promises, group, limit, bytes);
        }
    }

    /// Judges each reserve along `path`, outermost first, as if those before it had been granted.
    pub fn fit(&self, user: u32, path: Path, want: &Want) -> Fit {
        let mut tenant = self.tenants.get(&user).cloned().unwrap_or_default();
        tenant.holders.push(Holder {
            path,
            ..Holder::default()
        });
        let others = self.sum(|other, it| if other == user { 0 } else { it.share() });
        let (mut tree, mut fit) = (tenant.tree(), Fit::default());
        let (budget, on_record) = (want.budget.min(tenant.budget), self.on_record());
        for (group, _, bytes) in want.along(path) {
            // A rival in the same group asks for the same memory, and not for more beside it.
            tree.bids.retain(|it, _| *it != group || bytes == 0);
        }
        for (depth, (group, limit, bytes)) in (1..).zip(want.along(path)) {
            let level = |depth: usize, limit: u64, reserve: u64| {
                let load = tree.inside(&path[..depth]);
                Level {
                    inside: load.weight,
                    reserve,
                    ..Level::plain(Bound::Ledger(depth), limit, load.used)
                }
            };
            let of_group = |it: usize| level(it, want.limits[it - 1], tree.reserve(path[it - 1]));
            let mut levels: Vec<Level> = (1..=depth).rev().map(of_group).collect();
            let (own, of_user) = (levels[0], level(0, budget, tenant.reserve));
            let needed = match own.reserve >= bytes {
                true => 0,
                false => bytes.saturating_sub(own.inside),
            };
            let is_reserved = needed <= rule::room(levels.clone()).reserved;
            levels.push(of_user);
            let within_limits = rule::room(levels.clone());
            let reach = self.capacity.saturating_sub(want.headroom);
            levels.push(Level {
                inside: others
                    .saturating_add(of_user.inside.min(tenant.budget).max(tenant.reserve)),
                ..Level::plain(Bound::Card, reach, on_record)
            });
            let room = rule::room(levels);
            fit.exceeds_parents_reserve |= !is_reserved;
            fit.exceeds_users_reserve |= needed > within_limits.reserved;
            fit.is_past_own_limits |= needed > within_limits.bytes;
            (fit.needed, fit.room) = (fit.needed.saturating_add(needed), room.bytes);
            fit.lack = fit.lack.or((needed > room.bytes).then(|| Lack {
                depth,
                available: bytes - needed + room.bytes,
                tightest: room.tightest,
            }));
            promise(&mut tree, group, limit, bytes);
        }
        fit
    }
}

fn promise(tree: &mut Tree, group: u64, limit: u64, bytes: u64) {
    tree.limits.insert(group, limit);
    if bytes > tree.reserve(group) {
        tree.reserves.insert(group, bytes);
    }
}
