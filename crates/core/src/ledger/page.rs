//! What one root says of one card, with no name in it. That is all that other users learn.
//!
//! A page is read from this process's own root, or from another root's notice. Nothing that uses
//! one can tell which.

use std::collections::BTreeSet;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

use super::entry::{Entry, EntryOf, Head, Wish};
use super::presence::{Attendance, Origin, Presence};
use super::reserves::{bid_of, count_bid};
use super::{CardEntry, Member};
use crate::os;
use crate::rule::{self, Path};
use crate::settings::{UNLIMITED, UserBudget};
use crate::standing::{AlongPath, Holder, Standing, Tenant};
use crate::store::{Maybe, Word, record};
use crate::units::{Identity, printable};

/// Nobody reads a card sooner than this after somebody else has. So a long queue costs little more
/// than a short one.
const READING_PAUSE_US: u64 = 300_000;

record! {
    struct Stored in READING {
        /// When a job in the queue last set out to read the card, and when one last had its answer.
        asked_us: Word,
        read_us: Word,
        /// What programs outside vramcap held then, and the time before.
        outside: [Maybe; 2],
        refusals: Word,
    }
}

/// A card in a root, as far as this goes.
#[derive(Clone, Copy)]
pub struct Readings<'a>(pub CardEntry<'a>);

impl Readings<'_> {
    fn stored(&self) -> &Stored {
        self.0.record()
    }

    /// Whether the caller should read the card anew. Of several that ask, one is told to.
    pub fn is_due(self) -> bool {
        let (asked_us, now) = (&self.stored().asked_us, os::now_us());
        let last = asked_us.get();
        now.abs_diff(last) >= READING_PAUSE_US && asked_us.compare_and_swap(last, now)
    }

    /// When the card was last read.
    pub fn read_us(self) -> u64 {
        self.stored().read_us.get()
    }

    pub fn note_outside(self, bytes: u64) {
        let stored = self.stored();
        let is_recent = os::now_us().abs_diff(self.read_us()) < 10 * READING_PAUSE_US;
        stored.outside[1].set(stored.outside[0].get().filter(|_| is_recent));
        stored.outside[0].set(Some(bytes));
        stored.read_us.set(os::now_us());
    }

    pub(crate) fn count_refusal(self) {
        self.stored().refusals.add(1);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CardRow {
    pub key: u64,
    uuid: [u8; 48],
    index: u64,
    real_total: u64,
    /// When the card was last read, and what programs outside vramcap held then.
    pub read_us: u64,
    pub outside: u64,
    pub refusals: u64,
    is_integrated: u64,
}

impl CardRow {
    pub(super) fn of(card: CardEntry) -> Self {
        let (identity, stored) = (card.identity(), card.record::<Stored>());
        let mut uuid = identity.uuid.bytes();
        // A context is on the card before it is on record, and must not pass for another program's.
        let outside = stored.outside.iter().filter_map(Maybe::get).min();
        Self {
            key: card.key(),
            uuid: std::array::from_fn(|_| uuid.next().unwrap_or(0)),
            index: identity.index.into(),
            real_total: identity.real_total,
            read_us: stored.read_us.get(),
            outside: outside.unwrap_or(0),
            refusals: stored.refusals.get(),
            is_integrated: identity.is_integrated.into(),
        }
    }

    pub fn identity(&self) -> Identity {
        Identity {
            uuid: printable(String::from_utf8_lossy(&self.uuid).trim_end_matches('\0')),
            index: self.index as u32,
            name: String::new(),
            real_total: self.real_total,
            is_integrated: self.is_integrated != 0,
        }
    }
}

/// A [`MemberRow`] begins with this, which changes at every request.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Use {
    on_record: u64,
    arriving: u64,
}

impl Use {
    pub fn of(member: Member, card: CardEntry) -> Self {
        Self {
            arriving: member.holding(card.id.index()).arriving.get(),
            on_record: member.by_kind(card.id).sum(),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MemberRow {
    held: Use,
    pub presence: Presence,
    origin: Origin,
    path: Path,
    reserves: AlongPath,
    limits: AlongPath,
    bid: AlongPath,
    bid_until_us: u64,
    /// The row counts while this byte of the notice is locked; 0 for an empty row.
    pub ticket: u64,
}

impl MemberRow {
    pub fn of(member: Member, card: CardEntry, ticket: u64) -> Self {
        let (attendance, path) = (Attendance(member), member.path());
        // The bid comes first, for the reason that `Reserves::tree` gives.
        let (presence, (bid, bid_until_us)) = (attendance.presence(), bid_of(member, card.id));
        let along = || card.ledger.reserves().along(path, card.id);
        let (reserves, limits) = presence.keeps_reserves().then(along).unwrap_or_default();
        Self {
            held: Use::of(member, card),
            presence,
            origin: attendance.origin(),
            path,
            reserves,
            limits,
            bid,
            bid_until_us,
            ticket,
        }
    }
}

#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct EntryRow {
    head: Head,
    wish: Wish,
    turn_us: u64,
}

impl EntryRow {
    /// None unless the member is a job that has business with the card.
    pub fn of(member: Member, card: CardEntry) -> Option<Self> {
        let entry = EntryOf(member);
        Some(Self {
            head: entry.head()?,
            wish: entry
                .wishes()
                .into_iter()
                .find(|it| it.card == card.key())?,
            turn_us: entry.turn_us(),
        })
    }
}

#[derive(Clone)]
pub struct Page {
    pub user: u32,
    /// The id of its root.
    pub root: u64,
    pub card: CardRow,
    /// The entries are left out of a page that is read for a request.
    pub(super) rows: Vec<(MemberRow, Option<EntryRow>)>,
}

impl Page {
    /// `card` is in a root of `user`. A member that is at home in another root is on that one's page.
    pub(crate) fn of(user: u32, card: CardEntry, with_entries: bool) -> Self {
        let members = card.ledger.members().iter();
        let row = |it: Member| {
            let entry = with_entries.then(|| EntryRow::of(it, card)).flatten();
            (MemberRow::of(it, card, 0), entry)
        };
        Self {
            user,
            root: card.ledger.id(),
            card: CardRow::of(card),
            rows: members
                .filter(|it| Attendance(*it).is_home())
                .map(row)
                .collect(),
        }
    }

    /// Whether anything is reserved, or being bid for.
    pub(crate) fn has_promises(&self) -> bool {
        let has_some = |it: &MemberRow| it.bid_until_us != 0 || it.reserves != AlongPath::default();
        self.rows.iter().any(|(it, _)| has_some(it))
    }

    pub(crate) fn holds_any(&self) -> bool {
        self.rows.iter().any(|(it, _)| it.held.on_record > 0)
    }

    /// Each has only its wish for this card.
    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry> {
        self.rows.iter().filter_map(|(member, entry)| {
            entry.map(|it| Entry {
                head: it.head,
                wishes: vec![it.wish],
                user: self.user,
                path: member.path,
                turn_us: it.turn_us,
                is_silent: member.presence.is_silent(),
            })
        })
    }

    fn add_to(&self, tenant: &mut Tenant) {
        let rows = || self.rows.iter().map(|(member, _)| member);
        let runs = rows().map(|it| it.origin).filter(|it| it.is_run != 0);
        let runs: BTreeSet<u64> = runs.map(|it| it.run).collect();
        for row in rows().filter(|it| it.presence.keeps_reserves()) {
            let (mut path, promises) = (row.path, &mut tenant.promises);
            path[rule::depth(row.path)..].fill(0);
            tenant.holders.push(Holder {
                job: row.origin.job,
                path,
                on_record: row.held.on_record,
                arriving: row.held.arriving,
                is_orphan: row.origin.run != 0 && !runs.contains(&row.origin.run),
            });
            count_bid(promises, path, (row.bid, row.bid_until_us));
            for (index, group) in path.into_iter().enumerate() {
                if row.reserves[index] > promises.reserve(group) {
                    promises.reserves.insert(group, row.reserves[index]);
                }
                if row.limits[index] != UNLIMITED {
                    promises.limits.insert(group, row.limits[index]);
                }
            }
        }
    }
}

/// The card as these pages have it, if no other program holds any of it.
pub fn standing_of<'a>(
    card: &Identity,
    pages: impl IntoIterator<Item = &'a Page>,
    policy: &UserBudget,
) -> Standing {
    let mut standing = Standing {
        capacity: card.real_total,
        ..Standing::default()
    };
    for page in pages {
        page.add_to(standing.tenants.entry(page.user).or_default());
    }
    for (user, bytes) in policy.reserves(card) {
        standing.tenants.entry(user).or_default().reserve = bytes;
    }
    for (user, tenant) in &mut standing.tenants {
        tenant.budget = policy.budget_of(*user).limits(card).limit;
    }
    standing
}
