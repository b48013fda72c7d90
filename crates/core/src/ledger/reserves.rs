//! A root's table of reserves. One lasts for as long as anybody in its group is a member of the root.

use super::{CardId, Ledger, Member, Unseen};
use crate::rule::{Load, Path, Tree};
use crate::store::layout::{MAX_CARDS, MAX_RESERVES, RESERVE_BLOCKS};
use crate::store::{Maybe, Result, StoreError, Word, record};
use crate::units::MAX_DEPTH;

record! {
    struct Table in RESERVES {
        /// No entry from this index on has ever been used.
        used: Word,
    }
}

record! {
    struct Reserve in RESERVE {
        /// The group's id; 0 while the entry is free.
        group: Word,
        /// Equals `group` once an earlier group's figures have been cleared from the entry.
        ready: Word,
        bytes: [Maybe; MAX_CARDS],
        /// For each card, the limit of each group along this one's path.
        limits: [[Maybe; MAX_DEPTH]; MAX_CARDS],
    }
}

record! {
    /// The reserve that a member is asking for.
    struct Bid in BID {
        is_open: Word,
        bytes: [Word; MAX_CARDS],
    }
}

pub struct Reserves<'a>(pub(super) &'a Ledger);

/// The innermost group of a path.
pub fn group_of(path: Path) -> u64 {
    path.into_iter().rfind(|id| *id != 0).unwrap_or(0)
}

impl Reserve {
    /// Each group along `path` down to `group`, with the place for its limit.
    fn limits(&self, group: u64, path: Path, card: CardId) -> impl Iterator<Item = (u64, &Maybe)> {
        let depth = path
            .iter()
            .position(|id| *id == group)
            .map_or(0, |it| it + 1);
        path.into_iter().zip(&self.limits[card.index()]).take(depth)
    }
}

impl<'a> Reserves<'a> {
    fn entries(&self) -> impl Iterator<Item = &'a Reserve> + use<'a> {
        let store = &self.0.store;
        store
            .table()
            .take(store.only::<Table>().used.get() as usize)
    }

    /// Each entry that is in use, with its group.
    fn ready(&self) -> impl Iterator<Item = (u64, &'a Reserve)> + use<'a> {
        let each = self.entries().map(|entry| (entry.ready.get(), entry));
        each.filter(|(group, entry)| *group != 0 && entry.group.get() == *group)
    }

    /// Whether any group has a reserve or asks for one, on any card.
    pub fn is_any(&self) -> bool {
        self.entries().any(|it| it.group.get() != 0)
    }

    /// The group's reserve on the card; none if nobody has settled that.
    pub fn of(&self, group: u64, card: CardId) -> Option<u64> {
        let own = self.ready().filter(|(id, _)| *id == group);
        own.filter_map(|(_, it)| it.bytes[card.index()].get()).max()
    }

    /// The group must have an entry.
    pub fn set(&self, group: u64, card: CardId, bytes: u64) {
        let own = self.ready().filter(|(id, _)| *id == group);
        own.for_each(|(_, it)| it.bytes[card.index()].set(Some(bytes)));
    }

    pub fn make_entry(&self, group: u64) -> Result<()> {
        if self.ready().any(|(id, _)| id == group) {
            return Ok(());
        }
        let store = &self.0.store;
        for index in 0..MAX_RESERVES {
            store.allocate(RESERVE_BLOCKS, index)?;
            store.only::<Table>().used.raise(index as u64 + 1);
            let entry: &Reserve = store.record(index);
            self.path_or_free(entry, entry.group.get());
            if entry.group.compare_and_swap(0, group) {
                entry.ready.set(0);
                let figures = entry.bytes.iter().chain(entry.limits.as_flattened());
                figures.for_each(|it| it.set(None));
                entry.ready.set(group);
                return Ok(());
            }
        }
        Err(StoreError::TooManyReserves)
    }

    /// Runs `settle` while the other members count `wanted` as promised to the group of `own`.
    pub fn while_bidding<T>(
        &self,
        own: Member,
        wanted: impl Iterator<Item = (CardId, u64)>,
        settle: impl FnOnce() -> T,
    ) -> T {
        let bid: &Bid = own.record();
        Word::set_each(&bid.bytes, &[]);
        wanted.for_each(|(card, bytes)| bid.bytes[card.index()].set(bytes));
        bid.is_open.set(1);
        let settled = settle();
        bid.is_open.set(0);
        settled
    }

    /// The path of a member that is in `group`. If there is none, the group has ended, and its entry
    /// is freed.
    ///
    /// `group` must have been read from the entry before this call. A process joins before it makes
    /// an entry, so a list of members from sooner could lack the maker, and free a living reserve.
    fn path_or_free(&self, entry: &Reserve, group: u64) -> Option<Path> {
        let mut paths = self.0.members().iter().map(|it| it.path());
        let found = paths.find(|path| group != 0 && path.contains(&group));
        if found.is_none() {
            entry.group.compare_and_swap(group, 0);
        }
        found
    }

    /// Notes groups' limits beside the reserves that they bound. A process cannot read the ledger
    /// of a group that it is not in, and must still count that group's reserves up to its limit.
    pub fn note_limits(&self, card: CardId, limit_of: impl Fn(u64) -> Option<u64>) {
        for (group, entry) in self.ready() {
            let path = self.path_or_free(entry, group).unwrap_or_default();
            for (id, stored) in entry.limits(group, path, card) {
                limit_of(id).inspect(|limit| stored.set(Some(*limit)));
            }
        }
    }

    /// The card as `own` sees it: without its own bid, or the `claimed` bytes that it asks about.
    pub fn tree(&self, card: CardId, own: Option<Member>, claimed: u64, unseen: &Unseen) -> Tree {
        let mut tree = Tree::default();
        // A bidder writes its reserve and then closes its bid. If we read the reserves first, it
        // could do both in between, and we would see neither.
        for member in self.0.members().iter() {
            let is_own = own.is_some_and(|own| own.slot == member.slot);
            let claimed = if is_own { claimed } else { 0 };
            let late = unseen.of(member, card.index());
            let held = member.holding(card.index()).held();
            let mut load = Load::plain(held.saturating_sub(claimed).saturating_add(late));
            let on_record = member.by_kind(card).sum().saturating_add(late);
            load.used = load.held.min(on_record);
            let (path, bid) = (member.path(), member.record::<Bid>());
            tree.processes.push((path, load));
            if bid.is_open.get() != 0 && !is_own {
                let highest = tree.bids.entry(group_of(path)).or_default();
                *highest = bid.bytes[card.index()].get().max(*highest);
            }
        }
        tree.processes.sort_unstable();
        for (group, entry) in self.ready() {
            let mut paths = tree.processes.iter().map(|(path, _)| *path);
            let known = paths.find(|path| path.contains(&group));
            let path = known.or_else(|| self.path_or_free(entry, group));
            if let (Some(path), Some(bytes @ 1..)) = (path, entry.bytes[card.index()].get()) {
                let reserve = tree.reserves.entry(group).or_default();
                *reserve = bytes.max(*reserve);
                let limits = entry.limits(group, path, card);
                tree.limits
                    .extend(limits.filter_map(|(id, it)| Some((id, it.get()?))));
            }
        }
        tree
    }
}
