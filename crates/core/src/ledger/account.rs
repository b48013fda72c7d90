//! A member's account on one card, or for the host memory that stands in for that card's. What it
//! holds is charged at every level: to its group, to each above that, and to its user.

use std::io;
use std::sync::atomic::AtomicU64;

use super::history::{BudgetHit, BudgetLevel};
use super::layout::Holding;
use super::level::Level;
use super::protocol::{Counter, Levels, MAX_BYTES, Own, reserve_across};
use super::tree::Standing;
use super::{ByKind, CardId, Ceilings, Kind, Ledger, Member, NameId, Place, Reservation};
use crate::brief::Brief;
use crate::per_device::Identity;

pub struct Account<'a> {
    /// In the order of [`Member::ledgers`], and then the root.
    levels: Vec<Level<'a>>,
    /// How many of them are not the root. Every request asks several times.
    recording: usize,
    /// Given if the last of `levels` is the root.
    place: Option<&'a Place>,
    turn: &'a Brief<()>,
    /// Counts the changes to the record.
    changes: AtomicU64,
}

impl Member {
    /// The card's account, and the one for what is spilled from it. All cards share the spill's bound.
    pub fn accounts(&self, card: &Identity) -> io::Result<[Account<'_>; 2]> {
        let account = |is_host| {
            let level =
                |seat: (_, _)| Ok(Level::new(seat, Ledger::register(seat.0, card)?, is_host));
            let mut levels = self.seats().map(level).collect::<io::Result<Vec<_>>>()?;
            let place = self.chain().place.as_ref().filter(|_| !is_host);
            let root = place.map(|place| place.level(card)).transpose()?.flatten();
            let place = place.filter(|_| root.is_some());
            let recording = levels.len();
            levels.extend(root);
            let changes = AtomicU64::new(0);
            io::Result::Ok(Account {
                levels,
                recording,
                place,
                turn: &self.turn,
                changes,
            })
        };
        Ok([account(false)?, account(true)?])
    }
}

impl<'a> Account<'a> {
    fn own(&self) -> &Level<'a> {
        &self.levels[0]
    }

    fn root(&self) -> Option<(&'a Place, &Level<'a>)> {
        self.place.zip(self.levels.last())
    }

    /// The levels that keep a record of what is held as what: all but the root.
    fn recording(&self) -> &[Level<'a>] {
        &self.levels[..self.recording]
    }

    pub fn card(&self) -> CardId {
        self.own().card
    }

    /// The card as each of [`Member::ledgers`] knows it.
    pub fn in_each_ledger(&self) -> impl Iterator<Item = (&'a Ledger, CardId)> {
        self.recording()
            .iter()
            .map(|level| (level.ledger, level.card))
    }

    fn ceiling(&self, level: usize, ceilings: &Ceilings) -> u64 {
        if level < self.recording {
            ceilings.groups.get(level).copied().unwrap_or(MAX_BYTES)
        } else {
            ceilings.root
        }
    }

    /// What all members of its own group hold, calls in flight included.
    pub fn held_by_group(&self) -> u64 {
        self.own().held_by_all()
    }

    /// What the other members hold, with their calls in flight and without.
    pub fn held_by_fellows(&self) -> (u64, u64) {
        let is_fellow = |holding: &Holding| !std::ptr::eq(holding, self.own().holding);
        let of_fellows = |figure: fn(&Holding) -> u64| {
            self.own()
                .sum(|it| if is_fellow(it) { figure(it) } else { 0 })
        };
        (
            of_fellows(|holding| holding.held.get()),
            of_fellows(|holding| ByKind::load(&holding.kinds).sum()),
        )
    }

    /// What this member holds, calls in flight included.
    pub fn held(&self) -> u64 {
        self.own().holding.held.get()
    }

    /// What this member holds, leaving out calls in flight.
    pub fn by_kind(&self) -> ByKind {
        ByKind::load(&self.own().holding.kinds)
    }

    /// What has been announced and the driver may not have taken yet.
    pub fn arriving(&self) -> u64 {
        let root = self.root().filter(|_| self.is_among_reserves());
        let widest = root.map_or(self.own(), |(_, level)| level);
        widest.sum(|holding| holding.arriving.get())
    }

    /// Whether the user has a reserve on any card.
    pub fn is_among_reserves(&self) -> bool {
        self.place.is_some_and(Place::has_promises)
    }

    /// Where it stands among the reserves, as if it had `claimed` less. None if the card has none.
    pub fn standing(&self, ceilings: &Ceilings, claimed: u64) -> Option<Standing> {
        let (place, root) = self.root().filter(|_| self.is_among_reserves())?;
        let ceilings = Ceilings {
            root: ceilings.root.min(self.own().ledger.real_total(self.card())),
            ..*ceilings
        };
        let held_in = |level: usize| self.levels[level].held_by_all().saturating_sub(claimed);
        let tree = place.tree(root.card, claimed);
        let has_reserves = !tree.reserves.is_empty() || !tree.claims.is_empty();
        has_reserves.then(|| tree.standing(place.path(), ceilings, held_in))
    }

    /// The most that a reservation could get now.
    pub fn room(&self, ceilings: &Ceilings) -> u64 {
        let room = |(index, level): (usize, &Level)| match self.ceiling(index, ceilings) {
            MAX_BYTES.. => MAX_BYTES,
            ceiling => ceiling.saturating_sub(level.held_by_all()),
        };
        let plainly = || self.levels.iter().enumerate().map(room).min().unwrap_or(0);
        let room = self
            .standing(ceilings, 0)
            .map_or_else(plainly, |it| it.room);
        room.min(ceilings.own.saturating_sub(self.held()))
    }

    /// The budget that keeps `bytes` from fitting.
    pub fn budget_hit(&self, ceilings: &Ceilings, bytes: u64, user: &str) -> Option<BudgetHit> {
        let hit = |level, name: &str, limit, used| BudgetHit {
            level,
            name: name.into(),
            limit,
            used,
        };
        let levels = self.levels.iter().enumerate().map(|(index, level)| {
            let group = level.ledger.group().unwrap_or_default();
            let (which, name) = match index {
                0 => (BudgetLevel::Group, group),
                _ if index < self.recording => (BudgetLevel::Parent, group),
                _ => (BudgetLevel::User, user),
            };
            hit(
                which,
                name,
                self.ceiling(index, ceilings),
                level.held_by_all(),
            )
        });
        let own = hit(BudgetLevel::Process, "", ceilings.own, self.held());
        let reserves = self.standing(ceilings, 0).map(|standing| {
            let held = self.held_by_group();
            hit(
                BudgetLevel::Reserves,
                "",
                held.saturating_add(standing.room),
                held,
            )
        });
        // The first of equals is the one to name.
        (levels.chain([own]).chain(reserves))
            .filter(|hit| hit.used.saturating_add(bytes) > hit.limit)
            .min_by_key(|hit| hit.limit.saturating_sub(hit.used))
    }

    /// Whether use is more than `allowance` above any ceiling.
    pub fn is_above(&self, ceilings: &Ceilings, allowance: u64) -> bool {
        let ceilings = ceilings.raised_by(allowance);
        let is_above =
            |(index, level): (usize, &Level)| level.is_above(self.ceiling(index, &ceilings), || ());
        let plainly = || self.levels.iter().enumerate().any(is_above);
        // With one byte of its use set aside, there is room unless it is past the ceiling.
        let among_reserves = self.standing(&ceilings, 1).map(|it| it.room == 0);
        self.held() > ceilings.own || among_reserves.unwrap_or_else(plainly)
    }

    /// Frees the slots of the dead at every level.
    pub fn sweep(&self) {
        self.levels.iter().for_each(|level| level.ledger.sweep());
    }

    pub fn sweep_if_due(&self) {
        self.levels
            .iter()
            .for_each(|level| level.ledger.sweep_if_due());
    }

    /// Sets `bytes` aside if they fit. The dead are swept away before any refusal.
    pub fn reserve(&self, bytes: u64, ceilings: &Ceilings) -> Option<Reservation<'_>> {
        self.attempt(bytes, ceilings, true)
    }

    /// The same just after a refusal, which has swept already.
    pub fn reserve_again(&self, bytes: u64, ceilings: &Ceilings) -> Option<Reservation<'_>> {
        self.attempt(bytes, ceilings, false)
    }

    fn attempt(&self, bytes: u64, ceilings: &Ceilings, may_sweep: bool) -> Option<Reservation<'_>> {
        let attempt = Attempt {
            account: self,
            ceilings,
            may_sweep,
        };
        let is_possible = self.held().saturating_add(bytes) <= ceilings.own.min(MAX_BYTES);
        let admitted = bytes == 0 || (is_possible && reserve_across(&attempt, bytes));
        admitted.then(|| Reservation::of(self, bytes))
    }

    /// Charges `bytes` that the driver has already taken.
    pub fn force(&self, bytes: u64) -> Reservation<'_> {
        let mut reservation = Reservation::of(self, 0);
        reservation.resize(bytes);
        reservation
    }

    /// Turns recorded bytes back into a reservation: drop it once the driver has freed them, or
    /// commit it again if the driver would not.
    pub fn withdraw(&self, bytes: u64, kind: Kind, library: NameId) -> Reservation<'_> {
        self.record(-(bytes as i64), kind, library);
        Reservation::of(self, bytes)
    }

    pub(super) fn record(&self, by: i64, kind: Kind, library: NameId) {
        let (levels, turn) = (self.recording(), self.turn.lock());
        Own(&self.changes).shift(1);
        levels.iter().for_each(|level| level.record(by, kind));
        drop(turn);
        for level in levels.iter().filter(|level| level.must_follow(by)) {
            level.follow_record(by, || level.ledger.translate(library, self.own().ledger));
        }
    }

    /// A number that changes whenever the record does; none while anything is reserved.
    pub fn settled_version(&self) -> Option<u64> {
        let _turn = self.turn.lock();
        (self.held() == self.by_kind().sum()).then(|| self.changes.read())
    }

    pub(super) fn hold(&self, bytes: u64) {
        let _turn = self.turn.lock();
        self.levels.iter().for_each(|level| level.force(bytes));
    }

    pub(super) fn release(&self, bytes: u64) {
        let _turn = self.turn.lock();
        self.levels.iter().for_each(|level| level.release(bytes));
    }

    #[cold]
    pub(super) fn shift_arriving(&self, by: i64) {
        let root = self.root().map(|(_, level)| level);
        for level in root.into_iter().chain([self.own()]) {
            level.holding.arriving.shift(by);
        }
    }

    /// Runs `make`, which makes a context, where the other members can see that it is going on.
    pub fn while_starting_context<T>(&self, make: impl FnOnce() -> T) -> T {
        let step = |change: i64| {
            self.own().holding.contexts_starting.shift(change);
            self.own().ledger.card(self.card()).context_events.add(1);
        };
        step(1);
        let made = make();
        step(-1);
        made
    }

    pub fn set_contexts(&self, count: usize) {
        self.own().holding.contexts.set(count as u64);
    }
}

struct Attempt<'a> {
    account: &'a Account<'a>,
    ceilings: &'a Ceilings,
    may_sweep: bool,
}

impl Levels for Attempt<'_> {
    fn count(&self) -> usize {
        self.account.levels.len()
    }

    fn may_fit(&self, index: usize, bytes: u64) -> bool {
        let level = &self.account.levels[index];
        let sweep = || {
            if self.may_sweep {
                level.ledger.sweep()
            }
        };
        let most = self
            .account
            .ceiling(index, self.ceilings)
            .checked_sub(bytes);
        most.is_some_and(|most| !level.is_above(most, sweep))
    }

    fn turn(&self) -> impl Sized {
        self.account.turn.lock()
    }

    fn claim(&self, index: usize, bytes: u64, is_forced: bool) -> bool {
        let ceiling = self.account.ceiling(index, self.ceilings);
        let ceiling = if is_forced { MAX_BYTES } else { ceiling };
        let own = if index == 0 {
            self.ceilings.own
        } else {
            MAX_BYTES
        };
        self.account.levels[index].claim(bytes, ceiling, own)
    }

    fn release(&self, index: usize, bytes: u64) {
        self.account.levels[index].release(bytes);
    }

    fn fits_among_reserves(&self, bytes: u64, claimed: u64) -> Option<bool> {
        let is_among_reserves = self.account.is_among_reserves();
        is_among_reserves.then(|| self.has_room(bytes, claimed))?
    }
}

impl Attempt<'_> {
    #[cold]
    fn has_room(&self, bytes: u64, claimed: u64) -> Option<bool> {
        let fits = || Some(self.account.standing(self.ceilings, claimed)?.room >= bytes);
        match fits() {
            Some(false) if self.may_sweep && claimed == 0 => {
                self.account.sweep();
                fits()
            }
            answer => answer,
        }
    }
}
