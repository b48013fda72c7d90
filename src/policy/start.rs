//! What is due once CUDA has started: the warnings about settings, and the group's reserve.

use vramcap_core::ledger::Member;
use vramcap_core::per_device::Identity;
use vramcap_core::reserve::{self, Asks};
use vramcap_core::settings::Settings;
use vramcap_core::{join, warnings};

use super::device::{Card, Cards};
use super::limits::Budgets;
use crate::driver::device;

pub struct Start {
    pub(super) settings: &'static Settings,
    pub(super) member: &'static Member,
    pub(super) cards: &'static Cards,
    pub(super) budgets: &'static Budgets,
}

impl Start {
    /// After each `cuInit`. An error is why the group's reserve cannot be had.
    pub fn after_init(&self) -> Result<(), String> {
        let (settings, chain) = (self.settings, self.member.chain());
        let (budgets, installed) = (|| self.budgets.all(), || self.cards.installed());
        self.budgets
            .warn(warnings::at_start(settings, budgets, installed));
        if settings.reserve == <_>::default() || join::host(settings).is_some() {
            return Ok(());
        }
        let cards = device::all().filter_map(|device| self.cards.of_device(device).ok()?);
        // A `run`, an earlier member or a `set` may have settled it.
        let is_kept = |promised: Option<u64>, bytes| bytes == 0 || promised.is_some();
        let sizes = reserve::wanted(
            chain,
            &settings.reserve.0,
            cards.map(Card::identity),
            is_kept,
        );
        if sizes.is_empty() {
            return Ok(());
        }
        let real_free = |wanted: &Identity| {
            let card = self.cards.all().find(|it| it.identity() == *wanted)?;
            card.lower_with_nvml(None)
        };
        let promised = Asks::new(chain, &self.budgets.policy, sizes)?.promise(real_free);
        let promised = promised.map_err(|error| error.to_string())?;
        promised.map_err(|why| format!("cannot have {why}"))
    }
}
