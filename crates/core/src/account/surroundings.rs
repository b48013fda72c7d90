//! What the other roots and the machine's policy leave of a card for one request.

use super::Account;
use crate::ledger::{
    CardEntry, Ceilings, Detail, Machine, Page, Question, ReallyFree, Unseen, standing_of,
};
use crate::standing::Standing;

/// One look at the other roots.
pub struct Surroundings<'a> {
    machine: Machine<'a>,
    /// In the process's own group, and in its root.
    card: CardEntry<'a>,
    in_root: Option<CardEntry<'a>>,
    /// The id of a root whose reserves the rule weighs by itself.
    weighed: Option<u64>,
    pages: Vec<Page>,
}

impl<'a> Surroundings<'a> {
    pub(super) fn of(account: &Account<'a>, ceilings: &Ceilings, detail: Detail) -> Self {
        let (unseen, levels) = (Unseen::default(), &account.levels);
        let weighed = levels.weighed(Question::of(ceilings, &unseen));
        let mut found = Self {
            machine: account.membership.chain().machine(),
            card: account.entry(),
            in_root: account.home(),
            weighed: weighed.map(|(root, _)| root.entry.ledger.id()),
            pages: Vec::new(),
        };
        found.pages = found.read(detail);
        found
    }

    fn read(&self, detail: Detail) -> Vec<Page> {
        let mut pages = self.machine.others(self.card.key(), detail);
        pages.retain(|it| Some(it.root) != self.weighed);
        pages
    }

    /// Whether any reserve on the machine has a say in requests on this card.
    pub fn have_reserves(&self) -> bool {
        self.weighed.is_some() || self.have_promises() || self.machine.policy.get().has_reserves()
    }

    fn have_promises(&self) -> bool {
        self.pages.iter().any(Page::has_promises)
    }

    /// The same look, taken once every other process can see this one's claims. That means a wait
    /// only for one that has just begun.
    pub(super) fn once_seen(mut self) -> Self {
        if self
            .in_root
            .is_some_and(|it| self.machine.wait_to_be_seen(Some(it)))
        {
            self.pages = self.read(Detail::Quick);
        }
        self
    }

    /// What `real_free` gives, less `margin`, and how much of it is spoken for.
    pub fn really_free(
        &self,
        margin: u64,
        real_free: impl FnOnce() -> Option<u64>,
    ) -> Option<ReallyFree> {
        let policy = self.machine.policy.get();
        let has_a_say = policy.has_reserves() || (!self.pages.is_empty() && self.have_reserves());
        if !has_a_say {
            return Some(real_free()?.saturating_sub(margin).into());
        }
        let (card, free) = (self.card.identity(), real_free());
        // Memory that was freed inside a reserve meanwhile is free by now, and still that reserve's.
        let has_reserved_use = self.pages.iter().any(Page::holds_any)
            && (self.have_promises() || policy.has_reserves());
        let later = has_reserved_use.then(|| self.read(Detail::Quick));
        let looks = [&self.pages].into_iter().chain(&later);
        let each =
            looks.map(|pages| self.leaves(&standing_of(&card, pages, &policy), free, margin));
        each.max_by_key(|it| it.kept)
    }

    /// `others` has all of the card but this process's own root.
    fn leaves(&self, others: &Standing, free: Option<u64>, margin: u64) -> ReallyFree {
        let (user, own_use) = (
            self.machine.user(),
            self.in_root.map_or(0, |it| it.used_at_home()),
        );
        let by_ledgers = others.free().saturating_sub(own_use);
        let free = free.unwrap_or(by_ledgers);
        let (bytes, own) = (free.saturating_sub(margin), others.tenants.get(&user));
        let for_others = others.sum(|it, tenant| if it == user { 0 } else { tenant.unspent() });
        let for_own = own.map_or(0, |it| it.weight().saturating_sub(it.on_record()));
        // The bytes of a member that has died are free, and may be its reserve's once it is swept away.
        let unswept = free.saturating_sub(by_ledgers);
        // Nobody else's claim can keep a user from the reserve that the policy gives them.
        let assured = own.map_or(0, |it| {
            it.reserve
                .saturating_sub(it.weight().saturating_add(own_use))
        });
        let kept = for_others.saturating_add(for_own).saturating_add(unswept);
        ReallyFree {
            bytes,
            kept: kept.min(bytes.saturating_sub(assured)),
            is_kept_for_other_users: for_others > 0,
        }
    }
}
