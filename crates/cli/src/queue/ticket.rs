//! A job's entry in the queue, and what it can learn and bid for with it.

use std::collections::BTreeMap;

use vramcap_core::group::{Ask, Bid, Entry, Place, ReserveError, Stage};
use vramcap_core::ledger::Chain;
use vramcap_core::os;
use vramcap_core::units::Identity;

use super::plan::{Cards, Decision, plan};
use super::readings::Readings;
use crate::process::tree;

pub struct Ticket<'a> {
    pub entry: Entry,
    pub place: Place<'a>,
    pub chain: &'a Chain,
    readings: Readings<'a>,
}

impl<'a> Ticket<'a> {
    pub fn new(entry: Entry, place: Place<'a>, chain: &'a Chain, readings: Readings<'a>) -> Self {
        Self {
            entry,
            place,
            chain,
            readings,
        }
    }

    /// This is also the sign that `run` is alive.
    pub fn publish(&self) {
        self.place.publish(&self.entry);
    }

    /// Puts `asks` into the entry. A card on which the reserve can never fit is left out, if enough
    /// others remain. Where the job has no reserve, it wants what it held when it last stepped aside.
    pub fn work_out_wants(
        &mut self,
        asks: &[Ask],
        last_held: &BTreeMap<usize, u64>,
    ) -> Result<(), ReserveError> {
        let (budgets, mut wants, mut never) = (self.chain.budgets()?, Vec::new(), None);
        for ask in asks.chunks(1) {
            match Bid::new(self.chain, &budgets, ask) {
                Ok(bid) => wants.extend(bid.wants()),
                Err(why) => never = never.or(Some(why)),
            }
        }
        for want in wants.iter_mut().filter(|it| it.bytes == 0) {
            let held = last_held.get(&want.card).copied().unwrap_or(0);
            want.bytes = want.limits.into_iter().fold(held, u64::min);
        }
        let needed = self.entry.gpus.unwrap_or(asks.len());
        let why = never.unwrap_or(ReserveError::TooFewCards(needed, wants.len()));
        self.entry.wants = Some(wants).filter(|it| it.len() >= needed).ok_or(why)?;
        Ok(())
    }

    /// Publishes the entry, and gives this job's part of the plan.
    pub fn look(&mut self) -> Option<Decision> {
        self.publish();
        let queue = self.place.queue;
        self.readings.keep_fresh();
        let mut entries = queue.entries();
        for stranded in entries.iter().filter(|it| is_stranded(it)) {
            queue.release(stranded);
        }
        // Other jobs that will not wait have no place in line. Our own entry is taken from here, since
        // the published one counts as silent after we have been stopped.
        entries.retain(|it| it.id != self.entry.id && it.stage != Stage::Asking);
        entries.push(self.entry.clone());
        let mut plan = plan(self.standings(), &entries);
        self.entry.holds_up = plan.holds_up.remove(&self.entry.id).unwrap_or(0);
        self.publish();
        plan.decisions.remove(&self.entry.id)
    }

    pub fn standings(&self) -> Cards {
        let queue = self.place.queue;
        let cards = queue.cards().into_iter();
        cards
            .map(|it| (it.id.index(), queue.standing(it)))
            .collect()
    }

    /// The card that the queue knows by this index.
    pub fn card(&self, index: usize) -> Option<Identity> {
        let mut cards = self.place.queue.cards().into_iter();
        Some(cards.find(|it| it.id.index() == index)?.identity())
    }

    /// Those of `asks` that are for these cards of the root.
    fn on(&self, asks: &[Ask], cards: &[usize]) -> Vec<Ask> {
        let cards: Vec<Identity> = cards.iter().filter_map(|it| self.card(*it)).collect();
        let is_on_one = |ask: &&Ask| cards.iter().any(|it| it.uuid == ask.card.uuid);
        asks.iter().filter(is_on_one).cloned().collect()
    }

    /// Takes the reserves of `asks` on these cards of the root, if the rule grants them.
    pub fn bid(&mut self, asks: &[Ask], cards: &[usize]) -> Result<(), ReserveError> {
        let mut asks = self.on(asks, cards);
        asks.retain(|it| it.bytes > it.present(self.chain).unwrap_or(0));
        let bid = Bid::new(self.chain, &self.chain.budgets()?, &asks)?;
        bid.place(|card| self.readings.within_reach(card))?;
        self.entry.wants.retain(|it| cards.contains(&it.card));
        self.publish();
        Ok(())
    }

    /// Why such a bid would fail now.
    pub fn check(&self, asks: &[Ask], cards: &[usize]) -> Result<(), ReserveError> {
        let asks = self.on(asks, cards);
        let bid = Bid::new(self.chain, &self.chain.budgets()?, &asks)?;
        bid.check(|card| self.readings.within_reach(card))
    }
}

/// Whether a stopped `run` keeps a reserve for a command that is not running.
fn is_stranded(entry: &Entry) -> bool {
    let (namespace, pid) = entry.command;
    entry.is_silent && namespace == os::pid_namespace() && (pid == 0 || tree::has_ended(pid as i32))
}
