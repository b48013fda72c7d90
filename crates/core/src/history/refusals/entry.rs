//! The stored form of one kind of refusal: how often it came, and the state at the latest.

use super::{OwnedLevel, Refusal, Work};
use crate::history::grower;
use crate::history::records::{
    Afterwards, BudgetHit, BudgetLevel, Holder, LevelOwner, RefusalGroup, Refuser, Sharing,
    WeighedLevel,
};
use crate::ledger::protocol::MAX_BYTES;
use crate::ledger::{CardEntry, CardId, MAX_LINKS, Member, NameId, Names};
use crate::store::{Kinds, LabelText, Maybe, Text, Word, record};
use crate::units::Kind;

/// One for each link, and those of the process, the card and its free memory.
const MOST_LEVELS: usize = MAX_LINKS + 3;

/// What tells one kind of refusal from another.
type Identity<T> = [T; 6];

record! {
    pub(super) struct Entry in REFUSALS {
        /// A hash of `identity`; 0 while the entry is free.
        key: Word,
        identity: Identity<Word>,
        count: Word,
        recovered: Word,
        first_ms: Word,
        // The rest is the state at the latest refusal of the kind.
        last_us: Word,
        pid: Word,
        process: Word,
        label: LabelText,
        phase: Text<15>,
        kind: Maybe,
        can_spill: Word,
        limit: Word,
        total: Word,
        real_free: Maybe,
        kinds: Kinds,
        budget: StoredHit,
        grower_label: LabelText,
        grower_pid: Word,
        grower_bytes: Word,
        /// The figures of a [`Sharing`], and below those of an [`Afterwards`].
        sharing: [Word; 3],
        afterwards: [Word; 3],
        /// The process's own group. The name of each group above it is the start of this.
        group: Text<16>,
        levels_used: Word,
        levels: [StoredLevel; MOST_LEVELS],
    }
}

record! {
    struct StoredHit {
        level: Maybe,
        name: Text<16>,
        limit: Word,
        used: Word,
    }
}

record! {
    struct StoredLevel {
        owner: Word,
        name_length: Word,
        is_own: Word,
        limit: Maybe,
        used: Word,
        inside: Word,
        reserve: Word,
    }
}

impl Entry {
    pub fn identity(card: CardId, caller: NameId, refusal: &Refusal) -> Identity<u64> {
        let (card, caller) = (card.index() as u64, caller.0.into());
        let (refuser, code) = (refusal.refuser as u64, refusal.code.into());
        [
            card,
            refusal.size,
            caller,
            refuser,
            code,
            (refusal.granted > 0).into(),
        ]
    }

    pub fn key(&self) -> u64 {
        self.key.get()
    }

    pub fn last_us(&self) -> u64 {
        self.last_us.get()
    }

    pub fn is_on(&self, card: CardId) -> bool {
        self.count.get() > 0 && self.identity[0].get() == card.index() as u64
    }

    /// Gives the entry to another kind of refusal. False if a rival was quicker.
    pub fn take_over(&self, key: u64, now_ms: u64) -> bool {
        let is_taken = self.key.compare_and_swap(self.key(), key);
        if is_taken {
            Word::set_each([&self.first_ms, &self.count, &self.recovered], &[now_ms]);
        }
        is_taken
    }

    /// The figures that are written are those from before the request's first piece.
    pub fn write(
        &self,
        identity: Identity<u64>,
        (card, member): (CardEntry, Member),
        refusal: &Refusal,
        now_us: u64,
    ) {
        Word::set_each(&self.identity, &identity);
        self.last_us.set(now_us);
        self.pid.set(member.pid().into());
        self.process.set(member.name_id());
        self.label.set(&member.label());
        self.phase.set(refusal.phase.as_deref().unwrap_or_default());
        self.kind.set(refusal.kind.map(|kind| kind as u64));
        self.can_spill.set(refusal.can_spill.into());
        self.limit.set(refusal.limit);
        self.total.set(refusal.total);

        let kinds = card.by_kind();
        let before = kinds.shifted(Kind::Vmm, -(refusal.granted as i64));
        let with_the_pieces = |free: u64| free.saturating_add(kinds.sum() - before.sum());
        self.real_free.set(refusal.real_free.map(with_the_pieces));
        self.kinds.set(before);
        self.budget.write(refusal.budget.as_ref(), refusal.granted);

        let grower = grower(card.ledger).unwrap_or_default();
        self.grower_label.set(&grower.label.unwrap_or_default());
        self.grower_pid.set(grower.pid.unwrap_or(0).into());
        self.grower_bytes.set(grower.bytes);

        let held = |it: Member| it.by_kind(card.id).sum();
        let sharers = card.ledger.members().sum(|it| (held(it) > 0).into());
        let own = held(member).saturating_sub(refusal.granted);
        Word::set_each(&self.sharing, &[sharers, own, refusal.cards]);
        Word::set_each(&self.afterwards, &[]);

        let levels = &refusal.weighing.levels;
        self.group.set(&refusal.weighing.group);
        for (stored, level) in self.levels.iter().zip(levels) {
            stored.write(level, card.ledger.id());
        }
        self.levels_used.set(levels.len() as u64);
        self.count.add(1);
    }

    pub fn recover(&self, count: u64) {
        self.recovered.add(count);
    }

    /// Does nothing unless this process was the last to be refused.
    pub fn outlive(&self, work: Work, now_ms: u64) {
        if self.pid.get() == u64::from(std::process::id()) {
            let [grants, synchronisations, until_ms] = &self.afterwards;
            match work {
                Work::Grant => grants.add(1),
                Work::Synchronisation => synchronisations.add(1),
            };
            until_ms.set(now_ms);
        }
    }

    pub fn read(&self, names: &Names) -> RefusalGroup {
        use Refuser::*;
        let [_, size, caller, refuser, code, at_least] = self.identity.each_ref().map(Word::get);
        let [processes, own, cards] = self.sharing.each_ref().map(Word::get);
        let [grants, synchronisations, until_ms] = self.afterwards.each_ref().map(Word::get);
        let grower = Holder {
            name: self.grower_label.get(),
            pid: Some(self.grower_pid.get() as u32),
            label: None,
            bytes: self.grower_bytes.get(),
        };
        let kind = self.kind.get().and_then(|it| Kind::ALL.get(it as usize));
        let (kinds, group) = (self.kinds.get(), self.group.get());
        let levels = self.levels.iter().take(self.levels_used.get() as usize);
        RefusalGroup {
            size,
            at_least: at_least != 0,
            caller: names.or_unknown(caller),
            by: [Vramcap, Driver, PinnedHost][refuser as usize % 3],
            code: code as u32,
            count: self.count.get(),
            recovered: self.recovered.get(),
            first_ms: self.first_ms.get(),
            last_ms: self.last_us() / 1000,
            pid: self.pid.get() as u32,
            process: names.or_unknown(self.process.get()),
            phase: Some(self.phase.get()).filter(|it| !it.is_empty()),
            limit: self.limit.get(),
            total: self.total.get(),
            used: kinds.sum(),
            used_by_kind: kinds.named(),
            real_free: self.real_free.get(),
            label: Some(self.label.get()),
            kind: kind.map(|kind| kind.name().into()),
            can_spill: Some(self.can_spill.get() != 0),
            budget: self.budget.read(),
            levels: levels.filter_map(|it| it.read(&group)).collect(),
            grower: Some(grower).filter(|it| it.bytes > 0),
            sharing: Some(Sharing {
                processes,
                own,
                cards,
            }),
            afterwards: Some(Afterwards {
                grants,
                synchronisations,
                until_ms,
            }),
        }
    }
}

impl StoredHit {
    fn write(&self, hit: Option<&BudgetHit>, granted: u64) {
        self.level.set(hit.map(|it| it.level as u64));
        if let Some(hit) = hit {
            self.name.set(&hit.name);
            self.limit.set(hit.limit);
            self.used.set(hit.used.saturating_sub(granted));
        }
    }

    fn read(&self) -> Option<BudgetHit> {
        use BudgetLevel::*;
        Some(BudgetHit {
            level: *[Process, Group, Parent, User, Reserves].get(self.level.get()? as usize)?,
            name: self.name.get(),
            limit: self.limit.get(),
            used: self.used.get(),
        })
    }
}

impl StoredLevel {
    /// `ledger` is the id of the one that this lies in.
    fn write(&self, owned: &OwnedLevel, ledger: u64) {
        let level = owned.level;
        self.owner.set(owned.owner as u64);
        self.name_length.set(owned.name_length as u64);
        self.is_own.set((owned.ledger == Some(ledger)).into());
        self.limit
            .set(Some(level.limit).filter(|it| *it < MAX_BYTES));
        self.used.set(level.used);
        self.inside.set(level.inside);
        self.reserve.set(level.reserve);
    }

    fn read(&self, group: &str) -> Option<WeighedLevel> {
        use LevelOwner::*;
        Some(WeighedLevel {
            owner: *[Process, Nest, Group, User, Card, Free].get(self.owner.get() as usize)?,
            name: group.get(..self.name_length.get() as usize)?.into(),
            is_own: self.is_own.get() != 0,
            limit: self.limit.get(),
            used: self.used.get(),
            inside: self.inside.get(),
            reserve: self.reserve.get(),
        })
    }
}
