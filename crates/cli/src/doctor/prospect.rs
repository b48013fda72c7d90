//! What a job would get that `run` started now with these settings, by the code that it would run.

use std::cell::RefCell;

use anyhow::Result;
use vramcap_core::group;
use vramcap_core::ledger::Chain;
use vramcap_core::settings::{Budget, Key, Settings, UserBudget, warnings};
use vramcap_core::units::Identity;

use crate::cards::{Card, Survey};
use crate::job;

pub struct Prospect {
    chain: Chain,
    of_links: Vec<Budget>,
    asked: Vec<Budget>,
    shows_spill: bool,
    /// What the job would be told.
    pub warnings: Vec<String>,
}

impl Prospect {
    pub fn of(settings: &Settings, policy: &UserBudget, survey: &Survey) -> Result<Self> {
        let (mut settings, said) = (settings.clone(), RefCell::new(Vec::new()));
        job::settle(&mut settings)?;
        let chain = group::foresee(&settings, policy, |it| said.borrow_mut().push(it))?;
        let (of_links, asked) = (chain.budgets()?, chain.asked_by(&settings)?);
        let (all, mut said) = ([&of_links[..], &asked].concat(), said.into_inner());
        said.extend(warnings::at_start(
            &settings,
            || all.clone(),
            || installed(survey),
        ));
        for card in survey.cards.iter().map(Card::identity) {
            let in_force = chain.in_force(&of_links, &asked, &card);
            let ignored = in_force.ignored.iter();
            let ignored = ignored.map(|(key, value)| warnings::on_ignored(*key, value));
            for warning in ignored.chain(warnings::on_card(&all, &in_force.own, &card)) {
                if !said.contains(&warning) {
                    said.push(warning);
                }
            }
        }
        Ok(Self {
            chain,
            of_links,
            asked,
            shows_spill: settings.show_spill,
            warnings: said,
        })
    }

    /// What is enforced and what is shown; none where vramcap would only watch.
    pub fn on(&self, card: &Card) -> Option<(u64, u64)> {
        let in_force = self
            .chain
            .in_force(&self.of_links, &self.asked, &card.identity());
        let limits = Some(in_force.own).filter(|it| it.is_capped())?;
        let in_group = self.chain.own_group().cards().with_uuid(&card.uuid);
        let others = card
            .others
            .unwrap_or(0)
            .saturating_sub(in_group.map_or(0, |it| it.used()));
        let spill = if self.shows_spill { limits.spill } else { 0 };
        Some((limits.ceiling(), limits.total(others).saturating_add(spill)))
    }

    /// Whether a cap is given for some card by its index or UUID.
    pub fn names_a_card(&self) -> bool {
        let mut selectors = self
            .of_links
            .iter()
            .chain(&self.asked)
            .flat_map(Budget::selectors);
        selectors.any(|(key, _)| [Key::Limit, Key::Headroom, Key::Advertise].contains(&key))
    }
}

/// With the visible cards too, since NVML does not list MIG instances.
fn installed(survey: &Survey) -> Option<Vec<Identity>> {
    let listed = survey
        .installed
        .clone()?
        .into_iter()
        .map(|(index, uuid)| Identity {
            index,
            uuid,
            ..Identity::default()
        });
    Some(
        listed
            .chain(survey.cards.iter().map(Card::identity))
            .collect(),
    )
}
