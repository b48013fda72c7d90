//! Reads the stored refusals into the report's groups.

use super::Refusals;
use crate::history::records::{
    Afterwards, BudgetHit, BudgetLevel, Holder, RefusalGroup, Refuser, Sharing,
};
use crate::ledger::CardId;
use crate::store::annex;
use crate::units::Kind;

impl Refusals<'_> {
    /// The card's most recent kinds of refusal, the latest last.
    pub fn groups(self, card: CardId) -> Vec<RefusalGroup> {
        let mut entries: Vec<_> = self.0.store.state.refusals.iter().enumerate().collect();
        entries.retain(|(_, it)| it.count.get() > 0 && it.card.get() == card.index() as u64);
        entries.sort_by_cached_key(|(_, it)| it.last_us.get());
        entries.iter().map(|it| self.describe(it.0)).collect()
    }

    fn describe(self, index: usize) -> RefusalGroup {
        use {BudgetLevel::*, Refuser::*};
        let (store, names) = (&self.0.store, self.0.names());
        let entry = &store.state.refusals[index];
        // Where a member of an older release was refused last, an annex tells of an earlier refusal.
        let last_us = entry.last_us.get();
        let annex = Some(&store.annex.refusals[index]).filter(|it| it.last_us.get() == last_us);
        let second = Some(&store.second.refusals[index]).filter(|it| it.last_us.get() == last_us);
        let budget = |it: &annex::Refusal| {
            let levels = [Process, Group, Parent, User, Reserves];
            Some(BudgetHit {
                level: levels[it.budget_level.get()? as usize % levels.len()],
                name: it.budget_name.get(),
                limit: it.budget_limit.get(),
                used: it.budget_used.get(),
            })
        };
        let grower = |it: &annex::Refusal| Holder {
            name: it.grower_label.get(),
            pid: Some(it.grower_pid.get() as u32),
            label: None,
            bytes: it.grower_bytes.get(),
        };
        let kind = annex.and_then(|it| Kind::ALL.get(it.kind.get()? as usize));
        let phase = annex.map(|it| it.phase.get()).filter(|it| !it.is_empty());
        RefusalGroup {
            levels: Vec::new(),
            size: entry.size.get(),
            at_least: entry.code.get() >> 32 != 0,
            caller: names.or_unknown(entry.caller.get()),
            by: [Vramcap, Driver, PinnedHost][entry.refuser.get() as usize % 3],
            code: entry.code.get() as u32,
            count: entry.count.get(),
            recovered: entry.recovered.get(),
            first_ms: entry.first_ms.get(),
            last_ms: last_us / 1000,
            pid: entry.pid.get() as u32,
            process: names.or_unknown(entry.process.get()),
            phase: phase.or_else(|| names.get(entry.phase.get())),
            limit: entry.limit.get(),
            total: entry.total.get(),
            used: entry.used.get(),
            used_by_kind: entry.kinds.get().named(),
            real_free: entry.real_free.get(),
            label: annex.map(|it| it.label.get()),
            kind: kind.map(|kind| kind.name().into()),
            can_spill: annex.map(|it| it.can_spill.get() != 0),
            budget: annex.and_then(budget),
            sharing: second.map(|it| Sharing {
                processes: it.processes.get(),
                own: it.own.get(),
                cards: it.cards.get(),
            }),
            afterwards: second.map(|it| Afterwards {
                grants: it.grants.get(),
                synchronisations: it.synchronisations.get(),
                until_ms: it.last_work_ms.get(),
            }),
            grower: annex.map(grower).filter(|it| it.bytes > 0),
        }
    }
}
