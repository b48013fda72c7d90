//! A ledger's budget, which `set` can change while members read it.

use super::{Result, Store, StoreError, Text, Word, record};
use crate::settings::Budget;

type BudgetText = Text<512>;

record! {
    struct Texts in BUDGET {
        /// Selects one of `changed`; the other is where the next change is written.
        generation: Word,
        founding: BudgetText,
        changed: [BudgetText; 2],
    }
}

pub struct StoredBudget<'a> {
    store: &'a Store,
    texts: &'a Texts,
}

impl<'a> StoredBudget<'a> {
    pub(crate) fn of(store: &'a Store) -> Self {
        let texts = store.only();
        Self { store, texts }
    }

    /// For a ledger that nobody else can see yet.
    pub(super) fn found(&self, budget: &Budget) -> Result<()> {
        let text = spell(budget)?;
        self.texts.founding.set(&text);
        self.texts.changed[0].set(&text);
        Ok(())
    }

    /// Moves whenever the budget changes.
    pub fn generation(&self) -> u64 {
        self.texts.generation.get()
    }

    pub fn in_force(&self) -> Result<Budget> {
        loop {
            let generation = self.generation();
            let text = self.texts.changed[generation as usize % 2].get();
            if self.generation() == generation {
                return text.parse().map_err(StoreError::Damaged);
            }
        }
    }

    /// The one that the group was made with.
    pub fn founding(&self) -> Result<Budget> {
        let text = self.texts.founding.get();
        text.parse().map_err(StoreError::Damaged)
    }

    /// Puts what `change` makes of the budget in its place, if `check` then passes that too.
    /// Members see it at their next call.
    pub(crate) fn change<E: From<StoreError>>(
        &self,
        change: impl FnOnce(&mut Budget),
        check: impl FnOnce(&Budget) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let _editing = self.store.lock_for_editing()?;
        let mut budget = self.in_force()?;
        change(&mut budget);
        let text = spell(&budget)?;
        check(&budget)?;
        let next = self.generation().wrapping_add(1);
        self.texts.changed[next as usize % 2].set(&text);
        self.texts.generation.set(next);
        Ok(())
    }
}

fn spell(budget: &Budget) -> Result<String> {
    let text = Some(budget.to_string()).filter(|text| text.len() <= BudgetText::CAPACITY);
    text.ok_or(StoreError::BudgetTooLong)
}
