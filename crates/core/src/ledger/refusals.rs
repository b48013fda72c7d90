//! Refusals: grouped by size and caller for the report, and counted by the second for health.

use super::history::{RefusalGroup, Refuser};
use super::layout::{self, HEALTH_SECONDS, Word};
use super::protocol::Counter;
use super::{ByKind, CardId, Ledger, Member, NameId, key_of};

/// A refusal is recovered if the same process gets at least that size within this time.
pub(super) const RECOVERY_US: u64 = 1_000_000;
/// How far back health can look.
pub const LONGEST_WINDOW_S: u64 = HEALTH_SECONDS as u64 - 1;
/// How many entries a kind of refusal may choose from before it displaces the stalest.
const CHOICES: usize = 16;

/// A request that failed, and what the process knew at that moment.
pub struct Refusal {
    pub card: CardId,
    pub size: u64,
    /// The request came in pieces, and `size` is that of those seen so far.
    pub at_least: bool,
    pub caller: NameId,
    pub phase: NameId,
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
    pub fn record_refusal(&self, refusal: &Refusal) -> RefusalId {
        let (ledger, card) = (&self.ledger, refusal.card);
        let (now_us, kinds) = (ledger.elapsed_us(), ledger.by_kind(card));
        let now_ms = now_us / 1000;
        ledger.card(card).refusals.add(1);
        ledger.card(card).largest_refused.raise(refusal.size);
        ledger.plot(card, now_ms, kinds);

        let identity = [
            card.index() as u64,
            refusal.size,
            refusal.caller.0.into(),
            refusal.refuser as u64,
            u64::from(refusal.code) | (u64::from(refusal.at_least) << 32),
        ];
        let key = key_of(identity.into_iter().flat_map(u64::to_le_bytes));
        let entry = ledger.refusal_entry(key, now_ms);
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
        entry.pid.set(self.slot().pid.get());
        entry.process.set(self.name().0.into());
        entry.phase.set(refusal.phase.0.into());
        entry.limit.set(refusal.limit);
        entry.total.set(refusal.total);
        entry.used.set(kinds.sum());
        entry
            .real_free
            .set(refusal.real_free.map_or(0, |free| free.saturating_add(1)));
        kinds.store(&entry.kinds);
        entry.count.add(1);

        let number = now_ms / 1000;
        ledger.second(number).0.change(|word| {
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
}

impl Ledger {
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
        };
        entries.into_iter().map(describe).collect()
    }
}
