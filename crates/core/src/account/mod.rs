//! A member's account on one card, or for the host memory that stands in for that card's. What it
//! holds is charged in every ledger of its chain, and followed in their histories.

mod charge;
mod claim;
mod membership;
mod reasons;
mod record;
mod recovery;
mod surroundings;

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use charge::Charge;
pub use claim::Claim;
pub use membership::Membership;
pub use recovery::{MOST_LATER_WORK, Recoveries};
pub use surroundings::Surroundings;

use crate::history::Peaks;
use crate::ledger::protocol::{self, Share};
use crate::ledger::{
    CardEntry, Ceilings, Detail, Holding, Levels, Member, NameId, Question, ReallyFree, Role, Rung,
    Unseen,
};
use crate::os;
use crate::overhead::Processes;
use crate::rule::Room;
use crate::store::Result;
use crate::units::{ByKind, Identity, Kind};

pub struct Account<'a> {
    membership: &'a Membership,
    levels: Levels<'a>,
    /// For each rung of `levels`: this process there, and its share.
    own: Vec<Member<'a>>,
    shares: Vec<Share<'a, AtomicU64>>,
    /// As of the last survey.
    unseen: Mutex<Unseen>,
}

impl<'a> Account<'a> {
    /// With `is_host`, it is for what is spilled from the card. All cards share the spill's bound.
    pub fn open(membership: &'a Membership, card: &Identity, is_host: bool) -> Result<Self> {
        let levels = Levels::new(membership.chain(), card, is_host)?;
        let own: Vec<Member> = levels.rungs.iter().filter_map(|it| it.link.own()).collect();
        let share = |(rung, own): (&Rung, &Member<'a>)| own.share(rung.column);
        let shares = levels.rungs.iter().zip(&own).map(share).collect();
        Ok(Self {
            membership,
            levels,
            own,
            shares,
            unseen: Mutex::default(),
        })
    }

    fn each(&self) -> impl Iterator<Item = (&Rung<'a>, Member<'a>, &Share<'a, AtomicU64>)> {
        let rungs = self.levels.rungs.iter().zip(&self.own).zip(&self.shares);
        rungs.map(|((rung, own), share)| (rung, *own, share))
    }

    fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.each().map(|(rung, own, _)| own.holding(rung.column))
    }

    fn unseen(&self) -> MutexGuard<'_, Unseen> {
        self.unseen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The card in the process's own group.
    pub fn entry(&self) -> CardEntry<'a> {
        self.levels.rungs[0].entry
    }

    /// The card in each of [`Membership::ledgers`].
    pub fn entries(&self) -> impl Iterator<Item = CardEntry<'a>> {
        let rungs = self.levels.rungs.iter().filter(|it| !it.link.is_root());
        rungs.map(|it| it.entry)
    }

    /// The same, and then in the root that the process's reserves are kept in.
    pub fn entries_and_root(&self) -> impl Iterator<Item = CardEntry<'a>> {
        self.entries().chain(self.levels.root().map(|it| it.entry))
    }

    /// The card in the group that has the members of all the others.
    fn outermost_group(&self) -> CardEntry<'a> {
        let mut rungs = self.levels.rungs.iter();
        let outermost = rungs.rfind(|it| it.link.role == Role::Group);
        outermost.map_or(self.entry(), |it| it.entry)
    }

    /// The card in the ledger that has the most members: that root, or else the outermost group.
    pub fn widest(&self) -> CardEntry<'a> {
        let root = self.levels.root();
        root.map_or_else(|| self.outermost_group(), |it| it.entry)
    }

    /// What this member holds, with its claims.
    pub fn held(&self) -> u64 {
        self.own[0].holding(self.levels.rungs[0].column).held()
    }

    /// The same for all of its group.
    pub fn held_by_group(&self) -> u64 {
        self.levels.rungs[0].sum(|it| it.held())
    }

    /// What this member has on record.
    pub fn by_kind(&self) -> ByKind {
        self.own[0].by_kind(self.entry().id)
    }

    pub fn settled_version(&self) -> Option<(u64, u64)> {
        self.own[0].settled_version(self.entry().id)
    }

    /// The card in the root whose notice has this process's rows.
    fn home(&self) -> Option<CardEntry<'a>> {
        let home = self.membership.chain().root()?.ledger.id();
        let card = self.levels.root().map(|it| it.entry);
        card.filter(|it| it.ledger.id() == home)
    }

    /// Tells the other roots what this process holds, and is asking for.
    fn post(&self) {
        let machine = self.membership.chain().machine();
        self.home().inspect(|card| machine.post_use(*card));
    }

    pub fn surroundings(&self, ceilings: &Ceilings) -> Surroundings<'a> {
        Surroundings::of(self, ceilings, Detail::Quick)
    }

    /// What the rule would grant now. `really_free` is what the card has free, if that was read.
    pub fn room(&self, ceilings: &Ceilings, really_free: Option<ReallyFree>) -> Room {
        self.room_beside(0, ceilings, really_free)
    }

    fn room_beside(
        &self,
        claimed: u64,
        ceilings: &Ceilings,
        really_free: Option<ReallyFree>,
    ) -> Room {
        let unseen = &self.unseen();
        self.levels.room(Question {
            ceilings,
            claimed,
            really_free,
            unseen,
        })
    }

    /// Whether `bytes` might not fit, if each member held `each` more than it has on record.
    pub fn is_near(&self, ceilings: &Ceilings, bytes: u64, each: u64) -> bool {
        let room = if self.levels.has_reserves(ceilings) {
            self.room(ceilings, None).bytes
        } else {
            let totals = self.shares.iter().map(Share::cached_total);
            self.levels.room_by_totals(ceilings, self.held(), totals)
        };
        let is_near_with = |count: fn(&Rung) -> usize| {
            let binding = self.levels.rungs.iter().filter(|it| it.binds(ceilings));
            room < bytes.saturating_add(each * binding.map(count).max().unwrap_or(1) as u64)
        };
        // The first count is quick, and takes in the slots of those that have left.
        is_near_with(|it| it.entry.ledger.store.slots_used())
            && is_near_with(|it| it.entry.ledger.members().iter().count())
    }

    /// What the last survey found for the members of one of this account's ledgers.
    pub fn unseen_in(&self, card: CardEntry) -> u64 {
        let (unseen, members) = (self.unseen(), card.ledger.members());
        members.sum(|it| unseen.of(it, card.id.index()))
    }

    /// Finds out what the driver has taken for idle members, and counts that from now on. False if
    /// one was in a call, and could not be compared exactly.
    pub fn survey(&self, list: impl FnOnce() -> Option<Processes>) -> bool {
        let roots = self.levels.rungs.iter().filter(|it| it.link.is_root());
        let entries = roots.map(|it| it.entry).chain([self.outermost_group()]);
        // `list` may charge, which takes that lock too.
        let earlier = self.unseen().clone();
        let found =
            earlier.survey_again(entries, self.own[0].listed_pid(os::pid_namespace()), list);
        if !found.is_empty() {
            self.entries().for_each(|it| Peaks(it).look(&found, None));
        }
        let is_whole = found.is_whole();
        *self.unseen() = found;
        is_whole
    }

    pub fn note_context(&self) {
        self.own.iter().for_each(Member::note_context);
    }

    /// Tells the others which entry in NVML's list is this process's, and whether its PID there is
    /// the one that the process knows itself by.
    pub fn publish_listing(&self, listing: Option<(u32, bool)>) {
        let (pid, is_own) = listing.unwrap_or_default();
        self.own
            .iter()
            .for_each(|it| it.note_listed_pid(pid, is_own));
    }

    /// Whether use is more than `allowance` above what the rule grants.
    pub fn is_above(&self, ceilings: &Ceilings, allowance: u64) -> bool {
        // With one byte of its own use set aside, there is room unless it is past.
        let room = self.room_beside(1, &ceilings.raised_by(allowance), None);
        room.bytes == 0
    }

    /// Forgets the dead in every ledger that can matter.
    pub fn sweep(&self, ceilings: &Ceilings) {
        let binding = self.levels.rungs.iter().filter(|it| it.binds(ceilings));
        binding.for_each(|it| it.entry.ledger.members().sweep());
    }

    fn sweep_roots(&self) {
        let roots = self.levels.rungs.iter().filter(|it| it.link.is_root());
        roots.for_each(|it| it.entry.ledger.members().sweep());
    }

    pub fn sweep_if_due(&self) {
        self.each()
            .for_each(|(it, ..)| it.entry.ledger.members().sweep_if_due());
    }

    /// Brings the totals of some rungs back to their members' sum.
    fn recount(&self, which: impl Fn(&Rung) -> bool) {
        if let Ok(_alone) = self.membership.recounting.try_lock() {
            for (rung, own, share) in self.each().filter(|(rung, ..)| which(rung)) {
                share.recount(own.slot as u16 + 1, || rung.sum(|it| it.held()));
            }
        }
    }

    /// Sets `bytes` aside if the rule grants them. The dead are swept away before any refusal.
    pub fn claim(&self, bytes: u64, ceilings: &Ceilings) -> Option<Claim<'_>> {
        self.claim_without_sweeping(bytes, ceilings).or_else(|| {
            self.sweep(ceilings);
            self.claim_without_sweeping(bytes, ceilings)
        })
    }

    /// The same just after a refusal, which has swept already.
    pub fn claim_without_sweeping(&self, bytes: u64, ceilings: &Ceilings) -> Option<Claim<'_>> {
        let by_totals = |own, totals: &[u64]| {
            let totals = totals.iter().copied();
            let room = self.levels.room_by_totals(ceilings, own, totals);
            bytes <= room && !self.levels.has_reserves(ceilings) && self.unseen().is_empty()
        };
        let by_members = |claimed| {
            let mut room = self.room_beside(claimed, ceilings, None);
            // Members are read one by one, so a block that moves between two can be counted twice.
            // That must not cost a group its reserve.
            for _ in 0..4 {
                if room.bytes < bytes && bytes <= room.reserved {
                    room = self.room_beside(claimed, ceilings, None);
                }
            }
            if claimed > 0 && !self.levels.has_reserves(ceilings) {
                self.recount(|rung| rung.binds(ceilings));
            }
            bytes <= room.bytes
        };
        let is_granted = bytes == 0 || protocol::claim(&self.shares, bytes, by_totals, by_members);
        is_granted.then(|| Claim::of(self, bytes))
    }

    /// Holds `bytes` that the driver has already taken.
    pub fn force(&self, bytes: u64) -> Claim<'_> {
        let mut claim = Claim::of(self, 0);
        claim.resize(bytes);
        claim
    }

    /// Turns recorded bytes back into a claim: drop it once the driver has freed them, or commit it
    /// again if the driver would not.
    pub fn withdraw(&self, bytes: u64, kind: Kind, library: NameId) -> Claim<'_> {
        self.record(-(bytes as i64), kind, library);
        Claim::of(self, bytes)
    }

    fn shift_arriving(&self, by: i64) {
        self.holdings().for_each(|it| it.shift_arriving(by));
        self.post();
    }

    /// Runs `make`, which makes a context, where the other members can see that it is going on.
    pub fn while_starting_context<T>(&self, make: impl FnOnce() -> T) -> T {
        self.holdings().for_each(|it| it.shift_contexts_starting(1));
        let made = make();
        self.holdings()
            .for_each(|it| it.shift_contexts_starting(-1));
        made
    }
}
