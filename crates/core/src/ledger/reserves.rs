//! A root's table of reserves. One lasts for as long as a member in its group is present.

use super::presence::{Attendance, Presence, SILENCE_US};
use super::{CardId, Ledger, Member, Unseen};
use crate::os;
use crate::rule::{Load, Path, Tree};
use crate::settings::UNLIMITED;
use crate::standing::AlongPath;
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
        /// Tells this use of the entry from every other, for the same group too; 0 while it is free.
        stamp: Word,
        /// Equals `stamp` once an earlier use's figures have been cleared from the entry.
        ready: Word,
        group: Word,
        bytes: [Maybe; MAX_CARDS],
        /// For each card, the limit of each group along this one's path.
        limits: [[Maybe; MAX_DEPTH]; MAX_CARDS],
    }
}

record! {
    /// The reserves that a member is asking for.
    struct Bid in BID {
        /// When it lapses, in case the bidder is stopped; 0 while there is none.
        until_us: Word,
        bytes: [[Word; MAX_DEPTH]; MAX_CARDS],
    }
}

/// An entry that is in use, as it was when it was found.
#[derive(Clone, Copy)]
struct Found<'a> {
    entry: &'a Reserve,
    stamp: u64,
    group: u64,
}

impl<'a> Found<'a> {
    /// Each group along `path` down to this one, with the place for its limit.
    fn limits(self, path: Path, card: CardId) -> impl Iterator<Item = (u64, &'a Maybe)> {
        let index = path.iter().position(|id| *id == self.group);
        let each = path.into_iter().zip(&self.entry.limits[card.index()]);
        each.take(index.map_or(0, |it| it + 1))
    }

    fn bytes(self, card: CardId) -> &'a Maybe {
        &self.entry.bytes[card.index()]
    }

    fn free(self) {
        self.entry.stamp.compare_and_swap(self.stamp, 0);
    }
}

/// The reserves that a member is bidding for on the card, and until when.
pub(super) fn bid_of(member: Member, card: CardId) -> (AlongPath, u64) {
    let bid: &Bid = member.record();
    match bid.until_us.get() {
        0 => <_>::default(),
        until_us => (bid.bytes[card.index()].each_ref().map(Word::get), until_us),
    }
}

/// Adds a bid to the tree, unless it has lapsed.
pub(super) fn count_bid(tree: &mut Tree, path: Path, (sizes, until_us): (AlongPath, u64)) {
    let is_open =
        until_us != 0 && (1..=SILENCE_US).contains(&until_us.saturating_sub(os::now_us()));
    for (group, bytes) in path.into_iter().zip(sizes).filter(|it| is_open && it.1 > 0) {
        let highest = tree.bids.entry(group).or_default();
        *highest = bytes.max(*highest);
    }
}

pub struct Reserves<'a>(pub(super) &'a Ledger);

impl<'a> Reserves<'a> {
    fn entries(&self) -> impl Iterator<Item = &'a Reserve> + use<'a> {
        let store = &self.0.store;
        store
            .table()
            .take(store.only::<Table>().used.get() as usize)
    }

    fn in_use(&self) -> impl Iterator<Item = Found<'a>> + use<'a> {
        self.entries().filter_map(|entry| {
            let (stamp, group) = (entry.ready.get(), entry.group.get());
            (stamp != 0 && entry.stamp.get() == stamp).then_some(Found {
                entry,
                stamp,
                group,
            })
        })
    }

    /// Whether any group has a reserve or asks for one, on any card.
    pub fn is_any(&self) -> bool {
        self.entries().any(|it| it.stamp.get() != 0)
    }

    /// The group's reserve on the card; none if nobody has settled that.
    pub fn of(&self, group: u64, card: CardId) -> Option<u64> {
        let own = self.in_use().filter(|it| it.group == group);
        let kept = own.filter(|it| self.path_or_free(*it).is_some());
        kept.filter_map(|it| it.bytes(card).get()).max()
    }

    /// The reserve and the limit of each group along the path of a member that is present.
    pub(super) fn along(&self, path: Path, card: CardId) -> (AlongPath, AlongPath) {
        let (mut reserves, mut limits) = ([0; MAX_DEPTH], [UNLIMITED; MAX_DEPTH]);
        for found in self.in_use() {
            let index = path.iter().position(|id| *id == found.group);
            if let (Some(index), Some(bytes @ 1..)) = (index, found.bytes(card).get()) {
                reserves[index] = bytes.max(reserves[index]);
                for (limit, (_, stored)) in limits.iter_mut().zip(found.limits(path, card)) {
                    *limit = stored.get().unwrap_or(*limit);
                }
            }
        }
        (reserves, limits)
    }

    /// The group must have an entry.
    pub fn set(&self, group: u64, card: CardId, bytes: Option<u64>) {
        let own = self.in_use().filter(|it| it.group == group);
        own.for_each(|it| it.bytes(card).set(bytes));
    }

    /// The caller must be present in the group.
    pub fn make_entry(&self, group: u64) -> Result<()> {
        if self.in_use().any(|it| it.group == group) {
            return Ok(());
        }
        self.free_lapsed();
        let (store, stamp) = (&self.0.store, os::unique_number() | 1);
        for index in 0..MAX_RESERVES {
            store.allocate(RESERVE_BLOCKS, index)?;
            store.only::<Table>().used.raise(index as u64 + 1);
            let entry: &Reserve = store.record(index);
            if entry.stamp.compare_and_swap(0, stamp) {
                entry.group.set(group);
                let figures = entry.bytes.iter().chain(entry.limits.as_flattened());
                figures.for_each(|it| it.set(None));
                entry.ready.set(stamp);
                return Ok(());
            }
        }
        Err(StoreError::TooManyReserves)
    }

    /// Has the other members count `wanted` as promised to the groups of `own`, until the time that
    /// this gives.
    pub fn open_bid(&self, own: Member, wanted: impl Iterator<Item = (CardId, AlongPath)>) -> u64 {
        let (bid, until_us) = (own.record::<Bid>(), os::now_us() + SILENCE_US);
        Word::set_each(bid.bytes.as_flattened(), &[]);
        wanted.for_each(|(card, sizes)| Word::set_each(&bid.bytes[card.index()], &sizes));
        bid.until_us.set(until_us);
        until_us
    }

    pub fn close_bid(&self, own: Member) {
        own.record::<Bid>().until_us.set(0);
    }

    /// The path of a member in the entry's group that `counts`.
    ///
    /// The entry must have been found before this call. A process arrives before it makes an entry,
    /// so a list of members from sooner could lack the maker. The members are gone through twice,
    /// since one may arrive behind us while another leaves ahead of us.
    fn keeper(&self, found: Found, counts: impl Fn(Member, Presence) -> bool) -> Option<Path> {
        let members = self.0.members().iter();
        let is_in_group = |it: &Member| it.path().contains(&found.group);
        let mut in_group = members.clone().chain(members).filter(is_in_group);
        let keeper = in_group.find(|it| counts(*it, Attendance(*it).presence()));
        keeper.map(|it| it.path())
    }

    /// The path of a member that keeps the reserve. If there is none, its entry is freed.
    fn path_or_free(&self, found: Found) -> Option<Path> {
        let path = self.keeper(found, |_, it| it.keeps_reserves());
        if path.is_none() {
            found.free();
        }
        path
    }

    /// Frees the entries that nobody keeps.
    pub(super) fn free_lapsed(&self) {
        self.in_use().for_each(|it| _ = self.path_or_free(it));
    }

    /// Frees the entries of the groups of `own` that no other member has been keeping.
    pub(super) fn drop_lapsed(&self, own: Member) {
        let is_other =
            |it: Member, presence: Presence| it.slot != own.slot && presence.is_settled();
        let along = self.in_use().filter(|it| own.path().contains(&it.group));
        let lapsed = along.filter(|it| self.keeper(*it, is_other).is_none());
        lapsed.for_each(Found::free);
    }

    /// Notes groups' limits beside the reserves that they bound. A process cannot read the ledger
    /// of a group that it is not in, and must still count that group's reserves up to its limit.
    pub fn note_limits(&self, card: CardId, limit_of: impl Fn(u64) -> Option<u64>) {
        for found in self.in_use() {
            let path = self.path_or_free(found).unwrap_or_default();
            for (id, stored) in found.limits(path, card) {
                limit_of(id).inspect(|limit| stored.set(Some(*limit)));
            }
        }
    }

    /// The card as `own` sees it: without the `claimed` bytes that it asks about.
    pub fn tree(&self, card: CardId, own: Option<Member>, claimed: u64, unseen: &Unseen) -> Tree {
        let mut tree = Tree::default();
        // A bidder writes its reserve and then closes its bid. If we read the reserves first, it
        // could do both in between, and we would see neither.
        let members = self.0.members().iter();
        for member in members.filter(|it| Attendance(*it).presence().keeps_reserves()) {
            let is_own = own.is_some_and(|own| own.slot == member.slot);
            let claimed = if is_own { claimed } else { 0 };
            let late = unseen.of(member, card.index());
            let held = member.holding(card.index()).held();
            let mut load = Load::plain(held.saturating_sub(claimed).saturating_add(late));
            let on_record = member.by_kind(card).sum().saturating_add(late);
            load.used = load.held.min(on_record);
            tree.processes.push((member.path(), load));
            if !is_own {
                count_bid(&mut tree, member.path(), bid_of(member, card));
            }
        }
        tree.processes.sort_unstable();
        for found in self.in_use() {
            let mut paths = tree.processes.iter().map(|(path, _)| *path);
            let known = paths.find(|path| path.contains(&found.group));
            let path = known.or_else(|| self.path_or_free(found));
            if let (Some(path), Some(bytes @ 1..)) = (path, found.bytes(card).get()) {
                let reserve = tree.reserves.entry(found.group).or_default();
                *reserve = bytes.max(*reserve);
                let limits = found.limits(path, card);
                tree.limits
                    .extend(limits.filter_map(|(id, it)| Some((id, it.get()?))));
            }
        }
        tree
    }
}
