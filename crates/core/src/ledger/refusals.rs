//! Refusals: grouped by size and caller for the report, and counted by the second for health.

use super::annex;
use super::history::{BudgetHit, BudgetLevel, Holder, RefusalGroup, Refuser};
use super::layout::{self, HEALTH_SECONDS, Word};
use super::protocol::Counter;
use super::{Account, ByKind, CardId, Kind, Ledger, Member, MemberView, NameId, key_of};

/// A refusal is recovered if the same process gets at least that size within this time.
pub(super) const RECOVERY_US: u64 = 1_000_000;
/// How far back health can look.
pub const LONGEST_WINDOW_S: u64 = HEALTH_SECONDS as u64 - 1;
/// How many entries a kind of refusal may choose from before it displaces the stalest.
const CHOICES: usize = 16;

/// A request that failed, and what the process knew at that moment.
pub struct Refusal {
    pub size: u64,
    /// What a request that came in pieces had been granted. It is part of `size`, which is then a
    /// lower bound, and the program is expected to give it back.
    pub granted: u64,
    pub caller: NameId,
    pub phase: Option<String>,
    pub kind: Option<Kind>,
    pub can_spill: bool,
    pub budget: Option<BudgetHit>,
    pub refuser: Refuser,
    pub code: u32,
    pub limit: u64,
    pub total: u64,
    pub real_free: Option<u64>,
}

/// Finds a refusal again, should it be recovered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RefusalId {
    key: u64,
    second: u64,
}

/// The refusals of one second that still stand, in one word.
struct Second {
    number: u64,
    /// When within the second the latest came.
    latest_ms: u64,
    count: u64,
}

impl Second {
    const MAX_COUNT: u64 = (1 << 22) - 1;

    fn unpack(word: u64) -> Self {
        Self {
            number: word >> 32,
            latest_ms: (word >> 22) & 0x3ff,
            count: word & Self::MAX_COUNT,
        }
    }

    fn pack(&self) -> u64 {
        (self.number << 32) | (self.latest_ms << 22) | self.count.min(Self::MAX_COUNT)
    }
}

impl Member {
    /// Records it at every level. The ids are in the order of [`Self::ledgers`].
    pub fn record_refusal(&self, account: &Account, refusal: &Refusal) -> Vec<RefusalId> {
        let levels = self.seats().zip(account.in_each_ledger());
        let ids = levels.map(|((ledger, seat), (_, card))| {
            let caller = ledger.translate(refusal.caller, self.ledger());
            let member = ledger.view(&ledger.state.slots[seat.index]);
            ledger.record_refusal(card, &member, caller, refusal)
        });
        ids.collect()
    }
}

impl Ledger {
    fn record_refusal(
        &self,
        card: CardId,
        member: &MemberView,
        caller: NameId,
        refusal: &Refusal,
    ) -> RefusalId {
        let (now_us, kinds) = (self.elapsed_us(), self.by_kind(card));
        let now_ms = now_us / 1000;
        self.card(card).refusals.add(1);
        self.card(card).largest_refused.raise(refusal.size);
        self.plot(card, now_ms, kinds);

        let identity = [
            card.index() as u64,
            refusal.size,
            caller.0.into(),
            refusal.refuser as u64,
            u64::from(refusal.code) | (u64::from(refusal.granted > 0) << 32),
        ];
        let key = key_of(identity.into_iter().flat_map(u64::to_le_bytes));
        let entry = self.refusal_entry(key, now_ms);
        let fields = [
            &entry.card,
            &entry.size,
            &entry.caller,
            &entry.refuser,
            &entry.code,
        ];
        fields
            .into_iter()
            .zip(identity)
            .for_each(|(word, value)| word.set(value));
        entry.last_us.set(now_us);
        entry.pid.set(member.slot.pid.get());
        entry.process.set(member.slot.name.get());
        entry.phase.set(0);
        entry.limit.set(refusal.limit);
        entry.total.set(refusal.total);
        let before = kinds.minus(Kind::Vmm, refusal.granted);
        let given_back = kinds.sum() - before.sum();
        entry.used.set(before.sum());
        let real_free = refusal
            .real_free
            .map(|free| free.saturating_add(given_back));
        entry
            .real_free
            .set(real_free.map_or(0, |free| free.saturating_add(1)));
        before.store(&entry.kinds);
        self.note_refusal(entry, member, refusal);
        entry.count.add(1);

        let number = now_ms / 1000;
        self.second(number).0.change(|word| {
            let before = Second::unpack(word);
            let count = if before.number == number {
                before.count + 1
            } else {
                1
            };
            Some(
                Second {
                    number,
                    latest_ms: now_ms % 1000,
                    count,
                }
                .pack(),
            )
        });
        RefusalId {
            key,
            second: number,
        }
    }

    fn notes_on(&self, entry: &layout::Refusal) -> &annex::Refusal {
        let index = self
            .state
            .refusals
            .iter()
            .position(|it| std::ptr::eq(it, entry));
        &self.annex.refusals[index.unwrap_or(0)]
    }

    fn note_refusal(&self, entry: &layout::Refusal, member: &MemberView, refusal: &Refusal) {
        let notes = self.notes_on(entry);
        notes.label.set(&member.label());
        notes
            .phase
            .set(refusal.phase.as_deref().unwrap_or_default());
        notes.kind.set(refusal.kind.map(|kind| kind as u64));
        notes.can_spill.set(refusal.can_spill.into());
        notes
            .budget_level
            .set(refusal.budget.as_ref().map(|it| it.level as u64));
        if let Some(budget) = &refusal.budget {
            notes.budget_name.set(&budget.name);
            notes.budget_limit.set(budget.limit);
            notes
                .budget_used
                .set(budget.used.saturating_sub(refusal.granted));
        }
        let grower = self.grower().unwrap_or_default();
        notes.grower_label.set(&grower.label.unwrap_or_default());
        notes.grower_pid.set(grower.pid.unwrap_or(0).into());
        notes.grower_bytes.set(grower.bytes);
        notes.last_us.set(entry.last_us.get());
    }

    /// Adds what the annex knows of `entry`.
    fn with_notes(&self, entry: &layout::Refusal, group: RefusalGroup) -> RefusalGroup {
        use BudgetLevel::*;
        let notes = self.notes_on(entry);
        if notes.last_us.get() != entry.last_us.get() {
            return group;
        }
        let budget = notes.budget_level.get().map(|level| BudgetHit {
            level: [Process, Group, Parent, User, Reserves][level as usize % 5],
            name: notes.budget_name.get(),
            limit: notes.budget_limit.get(),
            used: notes.budget_used.get(),
        });
        let grower = Holder {
            name: notes.grower_label.get(),
            pid: Some(notes.grower_pid.get() as u32),
            label: None,
            bytes: notes.grower_bytes.get(),
        };
        let kind = notes
            .kind
            .get()
            .and_then(|kind| Kind::ALL.get(kind as usize));
        RefusalGroup {
            label: Some(notes.label.get()),
            phase: Some(notes.phase.get()).filter(|phase| !phase.is_empty()),
            kind: kind.map(|kind| kind.name().into()),
            can_spill: Some(notes.can_spill.get() != 0),
            budget,
            grower: (grower.bytes > 0).then_some(grower),
            ..group
        }
    }

    fn second(&self, number: u64) -> &Word {
        &self.state.seconds[number as usize % HEALTH_SECONDS]
    }

    fn choices(&self, key: u64) -> &[layout::Refusal] {
        let all = &self.state.refusals;
        &all[(key >> 32) as usize % (all.len() / CHOICES) * CHOICES..][..CHOICES]
    }

    fn refusal_entry(&self, key: u64, now_ms: u64) -> &layout::Refusal {
        let choices = self.choices(key);
        loop {
            if let Some(entry) = choices.iter().find(|entry| entry.key.get() == key) {
                return entry;
            }
            let age = |entry: &&layout::Refusal| (entry.key.get() != 0, entry.last_us.get());
            let stalest = choices.iter().min_by_key(age).unwrap_or(&choices[0]);
            if stalest.key.swap(stalest.key.get(), key) {
                stalest.count.set(0);
                stalest.recovered.set(0);
                stalest.first_ms.set(now_ms);
                return stalest;
            }
        }
    }

    /// Notes that `count` such refusals were made good.
    pub fn recover(&self, id: RefusalId, count: u64) {
        if let Some(entry) = self
            .choices(id.key)
            .iter()
            .find(|entry| entry.key.get() == id.key)
        {
            entry.recovered.add(count);
        }
        self.second(id.second).0.change(|word| {
            let second = Second::unpack(word);
            let count = second.count.saturating_sub(count);
            (second.number == id.second).then(|| Second { count, ..second }.pack())
        });
    }

    /// In how many different seconds of the window a refusal went unrecovered.
    ///
    /// Refusals that may yet be recovered count only beside one that no longer can.
    pub fn unrecovered_seconds(&self, window_s: u64) -> usize {
        let now_ms = self.elapsed_ms();
        let seconds = self
            .state
            .seconds
            .iter()
            .map(|word| Second::unpack(word.get()));
        let ages_ms: Vec<u64> = seconds
            .filter(|second| second.count > 0)
            .map(|second| now_ms.saturating_sub(second.number * 1000 + second.latest_ms))
            .filter(|age_ms| *age_ms <= window_s.saturating_mul(1000))
            .collect();
        if ages_ms.iter().any(|age_ms| *age_ms >= RECOVERY_US / 1000) {
            ages_ms.len()
        } else {
            0
        }
    }

    /// Every refusal so far, by us or by the driver.
    pub fn refusals(&self, card: CardId) -> u64 {
        self.card(card).refusals.get()
    }

    pub fn largest_refused(&self, card: CardId) -> u64 {
        self.card(card).largest_refused.get()
    }

    /// The most recent kinds of refusal, the latest last.
    pub fn refusal_groups(&self, card: CardId) -> Vec<RefusalGroup> {
        let on_card = |entry: &&layout::Refusal| {
            entry.count.get() > 0 && entry.card.get() == card.index() as u64
        };
        let mut entries: Vec<_> = self.state.refusals.iter().filter(on_card).collect();
        entries.sort_by_cached_key(|entry| entry.last_us.get());
        let describe = |entry: &layout::Refusal| RefusalGroup {
            size: entry.size.get(),
            at_least: entry.code.get() >> 32 != 0,
            caller: self.name_or_unknown(entry.caller.get()),
            by: [Refuser::Vramcap, Refuser::Driver, Refuser::PinnedHost]
                [entry.refuser.get() as usize % 3],
            code: entry.code.get() as u32,
            count: entry.count.get(),
            recovered: entry.recovered.get(),
            first_ms: entry.first_ms.get(),
            last_ms: entry.last_us.get() / 1000,
            pid: entry.pid.get() as u32,
            process: self.name_or_unknown(entry.process.get()),
            phase: self.name(entry.phase.get()),
            limit: entry.limit.get(),
            total: entry.total.get(),
            used: entry.used.get(),
            used_by_kind: ByKind::load(&entry.kinds).named(),
            real_free: entry.real_free.get().checked_sub(1),
            ..<_>::default()
        };
        let noted = |entry| self.with_notes(entry, describe(entry));
        entries.into_iter().map(noted).collect()
    }
}
