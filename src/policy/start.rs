//! What is due once CUDA has started: the warnings about settings, and the group's reserve.

use vramcap_core::account::Membership;
use vramcap_core::group::{Ask, Bid, ReserveError, wanted_reserves};
use vramcap_core::settings::{Settings, warnings};
use vramcap_core::units::Identity;

use super::device::{Card, Cards};
use super::limits::Budgets;
use crate::driver::device;

pub struct Start {
    pub(super) settings: &'static Settings,
    pub(super) member: &'static Membership,
    pub(super) cards: &'static Cards,
    pub(super) budgets: &'static Budgets,
}

impl Start {
    /// After each `cuInit`. An error is why the group's reserve cannot be had.
    pub fn after_init(&self) -> Result<(), ReserveError> {
        let (settings, chain) = (self.settings, self.member.chain());
        let (budgets, installed) = (|| self.budgets.all(), || self.cards.installed());
        self.budgets
            .warn(warnings::at_start(settings, budgets, installed));
        self.budgets
            .warn(warnings::on_managed(settings, &chain.policy.get()));
        let wanted = wanted_reserves(chain, settings);
        if wanted.is_empty() {
            return Ok(());
        }
        let cards = device::all().filter_map(|device| self.cards.of_device(device).ok()?);
        let mut cards: Vec<_> = cards.map(Card::identity).collect();
        cards.retain(|it| settings.from_run.is_jobs_card(it));
        let each = wanted
            .into_iter()
            .flat_map(|(link, sizes)| Ask::each(link, sizes, &cards));
        // A `run`, an earlier member or a `set` may have settled it.
        let asks: Vec<_> = each
            .filter(|it| it.bytes > 0 && it.present(chain).is_none())
            .collect();
        if asks.is_empty() {
            return Ok(());
        }
        let real_free = |wanted: &Identity| {
            let card = self
                .cards
                .all()
                .find(|it| it.identity().uuid == wanted.uuid);
            Ok(card.and_then(|it| it.really_free(None)))
        };
        Bid::new(chain, &self.budgets.of_links(), &asks)?
            .behind_the_queue()?
            .place(real_free)?;
        self.budgets
            .warn(warnings::on_notice(chain.machine().post_all()));
        Ok(())
    }
}
