//! The settings that a group shares, and what they come to on one card.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::key::{Key, with_settings};
use crate::per_device::{Identity, PerDevice, Selector};

/// Stands for a size that was not set.
pub const UNLIMITED: u64 = u64::MAX;

/// Sizes as they were given, before any card is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget(BTreeMap<Key, PerDevice>);

impl Budget {
    /// Lays `text` over what `key` holds.
    pub fn set(&mut self, key: Key, text: &str) -> Result<(), String> {
        let grammar = key.grammar();
        let grammar = grammar.ok_or("this setting belongs to a process, not to its group")?;
        let sizes = PerDevice::parse(text, grammar)?;
        if !key.is_per_device() && sizes.depends_on_the_card() {
            return Err(format!(
                "{} is host memory: give one size, with no device and no %",
                key.name()
            ));
        }
        self.0.entry(key).or_default().overlay(sizes);
        Ok(())
    }

    /// Lays `stronger` over these sizes.
    pub fn overlay(&mut self, stronger: Budget) {
        for (key, sizes) in stronger.0 {
            self.0.entry(key).or_default().overlay(sizes);
        }
    }

    /// Each setting that was given.
    pub fn given(&self) -> impl Iterator<Item = (Key, &PerDevice)> {
        self.0.iter().map(|(key, sizes)| (*key, sizes))
    }

    /// The text of one setting; empty if it was not given.
    pub fn spell(&self, key: Key) -> String {
        let given = self.0.get(&key).zip(key.grammar());
        given.map_or_else(String::new, |(sizes, grammar)| sizes.spell(grammar))
    }

    /// Each setting that was given, by name, as it would be written.
    pub fn spelled(&self) -> BTreeMap<String, String> {
        let spell = |key: &Key| (key.name().into(), self.spell(*key));
        self.0.keys().map(spell).collect()
    }

    /// Every card that a setting singles out.
    pub fn selectors(&self) -> impl Iterator<Item = (Key, &Selector)> {
        self.given()
            .flat_map(|(key, sizes)| sizes.selectors().map(move |device| (key, device)))
    }

    /// What this asks for beyond `inherited`: an inherited value asks for nothing.
    pub fn beyond(&self, inherited: &Budget) -> Budget {
        let mut asked = self.clone();
        asked
            .0
            .retain(|key, sizes| inherited.0.get(key) != Some(sizes));
        asked
    }

    pub fn bytes(&self, key: Key, card: &Identity) -> Option<u64> {
        self.0.get(&key)?.bytes(card)
    }

    pub fn covers(&self, key: Key, card: &Identity) -> bool {
        self.0.get(&key).is_some_and(|sizes| sizes.covers(card))
    }
}

/// `limit=4GiB;headroom=256MiB`, or `-` when nothing was given.
impl fmt::Display for Budget {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<String> = self
            .given()
            .map(|(key, _)| format!("{}={}", key.name(), self.spell(key)))
            .collect();
        out.write_str(&if entries.is_empty() {
            "-".into()
        } else {
            entries.join(";")
        })
    }
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut budget = Self::default();
        for entry in text.split(';').filter(|entry| *entry != "-") {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            budget.set(
                Key::named(name).ok_or_else(|| format!("unknown key {name:?}"))?,
                value,
            )?;
        }
        Ok(budget)
    }
}

macro_rules! limits {
    (
        group { $($key:ident $size:ident ($none:literal, $zero:literal, $unset:expr, $stricter:ident) $help:literal)* }
        process $_:tt
    ) => {
        /// A budget in bytes, on one card.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Limits {
            pub real_total: u64,
            $(#[doc = $help] pub $size: u64,)*
        }

        impl Budget {
            pub fn limits(&self, card: &Identity) -> Limits {
                Limits {
                    real_total: card.real_total,
                    $($size: self.bytes(Key::$key, card).unwrap_or($unset),)*
                }
            }
        }

        impl Limits {
            /// These limits, with whatever `asked` makes stricter.
            pub fn tightened(mut self, asked: &Budget, card: &Identity) -> Self {
                let other = asked.limits(card);
                $(if asked.covers(Key::$key, card) {
                    self.$size = self.$size.$stricter(other.$size);
                })*
                self
            }

            /// The settings in `asked` that would loosen these limits, and so have no effect.
            pub fn loosened_by(&self, asked: &Budget, card: &Identity) -> Vec<Key> {
                let (other, kept) = (asked.limits(card), self.tightened(asked, card));
                [$((Key::$key, other.$size != kept.$size)),*]
                    .into_iter()
                    .filter_map(|(key, differs)| (differs && asked.covers(key, card)).then_some(key))
                    .collect()
            }
        }
    };
}
with_settings!(limits);

impl Limits {
    /// What nested budgets come to together. One that is silent on spill takes the others' word.
    pub fn within(budgets: &[Budget], card: &Identity) -> Self {
        let mut loosest = Budget::default().limits(card);
        if budgets.iter().any(|budget| budget.covers(Key::Spill, card)) {
            loosest.spill = UNLIMITED;
        }
        budgets
            .iter()
            .fold(loosest, |limits, budget| limits.tightened(budget, card))
    }

    /// False when vramcap only watches.
    pub fn is_capped(&self) -> bool {
        self.limit != UNLIMITED || self.headroom != 0 || self.advertise != UNLIMITED
    }

    /// What is enforced.
    pub fn ceiling(&self) -> u64 {
        self.limit
            .min(self.real_total.saturating_sub(self.headroom))
    }

    /// What is shown, given what programs outside the group held at the first look.
    pub fn total(&self, others: u64) -> u64 {
        let withheld = if self.headroom == 0 {
            0
        } else {
            others.saturating_add(self.headroom)
        };
        self.advertise
            .min(self.ceiling())
            .min(self.real_total.saturating_sub(withheld))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::MIB;

    fn card() -> Identity {
        Identity {
            real_total: 12_227 * MIB,
            ..Identity::default()
        }
    }

    #[test]
    fn others_count_only_with_headroom() {
        for (budget, ceiling, total) in [
            ("-", 12_227, 12_227),
            ("limit=11GiB", 11_264, 11_264),
            ("headroom=256MiB", 11_971, 10_471),
            ("limit=8GiB;advertise=6GiB", 8192, 6144),
            ("headroom=20GiB", 0, 0),
        ] {
            let limits = budget.parse::<Budget>().unwrap().limits(&card());
            assert_eq!(
                (limits.ceiling(), limits.total(1500 * MIB)),
                (ceiling * MIB, total * MIB)
            );
        }
    }

    #[test]
    fn a_later_budget_can_only_tighten() {
        let group = "limit=4GiB;spill=1GiB"
            .parse::<Budget>()
            .unwrap()
            .limits(&card());
        let asked: Budget = "limit=8GiB;spill=off".parse().unwrap();
        assert_eq!(
            group.tightened(&asked, &card()),
            Limits { spill: 0, ..group }
        );
        assert_eq!(group.loosened_by(&asked, &card()), [Key::Limit]);
    }
}
