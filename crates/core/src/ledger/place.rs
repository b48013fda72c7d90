//! A process's place in the root: the ledger of all of one user's processes, where reserves are
//! promised and queued for. A promise lasts for as long as anybody in its group has a place.

use std::io;

use super::annex::{self, Annex, Promise};
use super::layout::Word;
use super::level::Level;
use super::members::Seat;
use super::tree::{Ceilings, Path, Standing, Tree};
use super::{CardId, Ledger};
use crate::label::Label;
use crate::os;
use crate::per_device::Identity;

/// A waiter that has been silent for this long is stopped, and is passed by until it goes on.
const SILENCE_US: u64 = 3_000_000;
/// The waiters take turns to sweep, so that a long queue costs no more than a short one.
const SWEEP_PERIOD_US: u64 = 100_000;

pub struct Place {
    root: Ledger,
    seat: Seat,
    path: Path,
    /// Whether the machine's policy gives the user a budget.
    has_budget: bool,
}

/// A reserve that is asked for on one card.
pub struct Ask {
    pub card: Identity,
    pub bytes: u64,
    pub ceilings: Ceilings,
}

/// Why a reserve cannot be promised now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// On the card of the ask with this index, in the group with this id, or at the root for 0.
    Room {
        ask: usize,
        available: u64,
        within: u64,
    },
    /// This many jobs have waited for the same room for longer.
    Queue { ahead: usize },
}

/// A job in the queue.
pub struct Waiter {
    /// The id of its group.
    pub group: u64,
    pub pid: u32,
    pub label: String,
    /// The most that it asks for on any card.
    pub reserve: u64,
}

impl Place {
    /// `groups` are the process's own, and then each one above it. `root` must have been entered.
    pub fn take(
        root: Ledger,
        groups: &[Ledger],
        label: &Label,
        has_budget: bool,
    ) -> io::Result<Self> {
        let mut ids = groups.iter().rev().map(Ledger::id);
        let path: Path = std::array::from_fn(|_| ids.next().unwrap_or(0));
        let seat = root.take_seat("", label, |notes| {
            notes
                .path
                .iter()
                .zip(path)
                .for_each(|(word, id)| word.set(id));
            let flags = [&notes.is_claiming, &notes.waiting_us, &notes.waits_in];
            notes
                .wanted
                .iter()
                .chain(flags)
                .for_each(|word| word.set(0));
        })?;
        Ok(Self {
            root,
            seat,
            path,
            has_budget,
        })
    }

    pub(super) fn path(&self) -> Path {
        self.path
    }

    fn notes(&self) -> &annex::Slot {
        &self.root.annex.slots[self.seat.index]
    }

    /// None where the root has no room for another card, and no budget depends on that.
    pub(super) fn level(&self, card: &Identity) -> io::Result<Option<Level<'_>>> {
        let level = self.root.register(card);
        let level = level.map(|card| Level::new((&self.root, &self.seat), card, false));
        if self.has_budget {
            level.map(Some)
        } else {
            Ok(level.ok().map(Level::without_total))
        }
    }

    pub(super) fn has_promises(&self) -> bool {
        self.root.promises().iter().any(|it| it.group.get() != 0)
    }

    /// The card's holders and reserves, with this process's `claimed` bytes and claims left out.
    pub(super) fn tree(&self, card: CardId, claimed: u64) -> Tree {
        let mut tree = Tree::default();
        // Claims are read before promises, because a claim is dropped after its promise is made.
        for (member, notes) in self.root.annexed() {
            let (path, is_own) = (path_of(notes), std::ptr::eq(notes, self.notes()));
            let held = member.slot.holdings[card.index()].held.get();
            tree.holders
                .push((path, held.saturating_sub(if is_own { claimed } else { 0 })));
            if notes.is_claiming.get() != 0 && !is_own {
                let claim = tree.claims.entry(group_of(path)).or_default();
                *claim = notes.wanted[card.index()].get().max(*claim);
            }
        }
        for promise in self.root.promises() {
            let (group, bytes) = (promise.ready.get(), promise.bytes[card.index()].get());
            if group == 0 || promise.group.get() != group {
                continue;
            }
            if !tree.holders.iter().any(|(path, _)| path.contains(&group)) {
                self.root.forget_if_ended(promise, group);
            } else if let Some(bytes @ 1..) = bytes {
                let reserve = tree.reserves.entry(group).or_default();
                *reserve = bytes.max(*reserve);
            }
        }
        tree
    }

    fn own_promises(&self) -> impl Iterator<Item = &Promise> {
        let id = group_of(self.path);
        let promises = self.root.promises().iter();
        promises.filter(move |it| (it.group.get(), it.ready.get()) == (id, id))
    }

    /// The group's reserve on the card; none if nobody has settled that.
    pub fn reserve(&self, card: &Identity) -> Option<u64> {
        let card = self.root.register(card).ok()?.index();
        self.own_promises()
            .filter_map(|it| it.bytes[card].get())
            .max()
    }

    /// Makes the group's reserves what `asks` say, if they all fit and it is this job's turn.
    ///
    /// `real_free` is given the index of an ask.
    pub fn promise(
        &self,
        asks: &[Ask],
        mut real_free: impl FnMut(usize) -> Option<u64>,
    ) -> io::Result<Result<(), Shortfall>> {
        let cards = asks.iter().map(|ask| self.root.register(&ask.card));
        let cards = cards.collect::<io::Result<Vec<CardId>>>()?;
        for (ask, card) in asks.iter().zip(&cards) {
            self.notes().wanted[card.index()].set(ask.bytes);
        }
        self.sweep_in_turn();
        let mut look = || {
            let mut each = asks.iter().zip(&cards).enumerate();
            each.try_for_each(|(index, (ask, card))| self.look(index, ask, *card, &mut real_free))
        };
        // Looking first keeps a doomed claim from ever standing in anybody's way.
        let outcome = match self.take_turn(asks, &cards).and_then(|()| look()) {
            Err(shortfall) => Err(shortfall),
            Ok(()) => {
                self.make_entry()?;
                self.notes().is_claiming.set(1);
                look().map(|()| self.keep(asks, &cards))
            }
        };
        self.notes().is_claiming.set(0);
        if let Err(Shortfall::Room { within, .. }) = outcome {
            self.notes().waits_in.set(within);
        }
        Ok(outcome)
    }

    fn keep(&self, asks: &[Ask], cards: &[CardId]) {
        for promise in self.own_promises() {
            for (ask, card) in asks.iter().zip(cards) {
                promise.bytes[card.index()].set(Some(ask.bytes));
            }
        }
    }

    fn standing(&self, ask: &Ask, card: CardId) -> Standing {
        let ceilings = Ceilings {
            root: ask.ceilings.root.min(ask.card.real_total),
            ..ask.ceilings
        };
        self.tree(card, 0).standing(self.path, ceilings, |_| 0)
    }

    fn look(
        &self,
        index: usize,
        ask: &Ask,
        card: CardId,
        real_free: &mut impl FnMut(usize) -> Option<u64>,
    ) -> Result<(), Shortfall> {
        let standing = self.standing(ask, card);
        let needed = ask.bytes.saturating_sub(standing.used);
        let short = |room: u64, within| Shortfall::Room {
            ask: index,
            available: standing.used.saturating_add(room),
            within,
        };
        if needed > standing.room {
            return Err(short(standing.room, standing.tightest));
        }
        if needed <= standing.reserved {
            return Ok(());
        }
        // Programs outside vramcap show only here.
        let free = real_free(index).unwrap_or(u64::MAX);
        match free.saturating_sub(standing.unspent - standing.reserved.min(standing.unspent)) {
            room if room < needed => Err(short(room, 0)),
            _ => Ok(()),
        }
    }

    fn make_entry(&self) -> io::Result<()> {
        if self.own_promises().next().is_some() {
            return Ok(());
        }
        let id = group_of(self.path);
        for (index, promise) in self.root.annex.promises.iter().enumerate() {
            self.root.allocate_in_annex(Annex::promise_bytes(index))?;
            self.root.annex.promises_used.raise(index as u64 + 1);
            self.root.forget_if_ended(promise, promise.group.get());
            if promise.group.swap(0, id) {
                promise.ready.set(0);
                promise.bytes.iter().for_each(|bytes| bytes.set(None));
                promise.ready.set(id);
                return Ok(());
            }
        }
        let most = self.root.annex.promises.len();
        Err(io::Error::other(format!(
            "a user can have at most {most} reserves at once"
        )))
    }

    /// Lets earlier waiters go first, unless they wait for room that this job does not need.
    fn take_turn(&self, asks: &[Ask], cards: &[CardId]) -> Result<(), Shortfall> {
        let (now, own_ticket) = (os::now_us(), self.notes().owner.get());
        let is_ahead = |notes: &&annex::Slot| {
            let (seen_us, within) = (notes.waiting_us.get(), notes.waits_in.get());
            notes.owner.get() < own_ticket
                && seen_us != 0
                && now.saturating_sub(seen_us) < SILENCE_US
                && (within == 0 || self.path.contains(&within))
                // One that has only just come has not said yet which cards it wants.
                && (cards.iter().any(|card| notes.wanted[card.index()].get() > 0)
                    || notes.wanted.iter().all(|bytes| bytes.get() == 0))
        };
        let waiters = self.root.annexed().map(|(_, notes)| notes);
        let mut ahead: Vec<&annex::Slot> = waiters.filter(is_ahead).collect();
        let is_reserved = |(ask, card): (&Ask, &CardId)| {
            let standing = self.standing(ask, *card);
            ask.bytes.saturating_sub(standing.used) <= standing.reserved
        };
        // What comes out of a parent's reserve is of no use to a job outside that parent.
        if !ahead.is_empty() && asks.iter().zip(cards).all(is_reserved) {
            ahead.retain(|notes| notes.waits_in.get() != 0);
        }
        let Some(last) = ahead.iter().max_by_key(|notes| notes.owner.get()) else {
            return Ok(());
        };
        self.notes().waits_in.set(last.waits_in.get());
        Err(Shortfall::Queue { ahead: ahead.len() })
    }

    fn sweep_in_turn(&self) {
        let (swept_us, now) = (&self.root.annex.swept_us, os::now_us());
        let last = swept_us.get();
        let is_due = || now.abs_diff(last) >= SWEEP_PERIOD_US && swept_us.swap(last, now);
        if self.notes().waiting_us.get() == 0 || is_due() {
            self.root.sweep();
        }
    }

    /// Joins the queue or stays in it, which a waiter does at least once a second; or leaves it.
    pub fn set_waiting(&self, is_waiting: bool) {
        let now = if is_waiting { os::now_us() } else { 0 };
        self.notes().waiting_us.set(now);
    }
}

impl Ledger {
    fn promises(&self) -> &[Promise] {
        let all = &self.annex.promises;
        &all[..all.len().min(self.annex.promises_used.get() as usize)]
    }

    /// The members are read after the promise, because its maker had a place before it made it.
    fn forget_if_ended(&self, promise: &Promise, group: u64) {
        if group != 0
            && !self
                .annexed()
                .any(|(_, notes)| path_of(notes).contains(&group))
        {
            promise.group.swap(group, 0);
        }
    }

    /// In the root's ledger: the queue, the longest waiting first.
    pub fn waiters(&self) -> Vec<Waiter> {
        let mut waiting: Vec<_> = self
            .annexed()
            .filter(|(_, it)| it.waiting_us.get() != 0)
            .collect();
        waiting.sort_by_cached_key(|(_, notes)| notes.owner.get());
        let describe = |(member, notes): (super::MemberView, &annex::Slot)| Waiter {
            group: group_of(path_of(notes)),
            pid: member.pid(),
            label: member.label(),
            reserve: notes.wanted.iter().map(Word::get).max().unwrap_or(0),
        };
        waiting.into_iter().map(describe).collect()
    }
}

fn path_of(notes: &annex::Slot) -> Path {
    notes.path.each_ref().map(Word::get)
}

/// The innermost.
fn group_of(path: Path) -> u64 {
    path.into_iter().rfind(|id| *id != 0).unwrap_or(0)
}
