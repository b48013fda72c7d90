//! The settings that a group shares, and what they come to on one card.

use std::fmt;
use std::str::FromStr;

use crate::per_device::{Identity, PerDevice, Selector};
use crate::settings::Key;

/// Stands for a size that was not set.
pub const UNLIMITED: u64 = u64::MAX;

/// Sizes as they were given, before any card is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget([PerDevice; Budget::KEYS.len()]);

impl Budget {
    pub const KEYS: [Key; 6] = [
        Key::Limit,
        Key::Headroom,
        Key::Advertise,
        Key::Spill,
        Key::SpillMin,
        Key::SpillAbove,
    ];

    /// Lays `text` over what `key` holds.
    pub fn set(&mut self, key: Key, text: &str) -> Result<(), String> {
        let position = Self::KEYS.iter().position(|known| *known == key);
        let position = position.ok_or("this setting belongs to a process, not to its group")?;
        let sizes = PerDevice::parse(text, key.grammar())?;
        if key == Key::Spill && sizes.depends_on_the_card() {
            return Err("spill is host memory: give one size, with no device and no %".into());
        }
        self.0[position].overlay(sizes);
        Ok(())
    }

    /// Each setting that was given.
    pub fn given(&self) -> impl Iterator<Item = (Key, &PerDevice)> {
        Self::KEYS
            .into_iter()
            .zip(&self.0)
            .filter(|(_, sizes)| sizes.is_given())
    }

    fn get(&self, key: Key) -> Option<&PerDevice> {
        self.given()
            .find(|(given, _)| *given == key)
            .map(|(_, sizes)| sizes)
    }

    /// The text of one setting; empty if it was not given.
    pub fn spell(&self, key: Key) -> String {
        self.get(key)
            .map(|sizes| sizes.spell(key.grammar()))
            .unwrap_or_default()
    }

    /// Every card that a setting singles out.
    pub fn selectors(&self) -> impl Iterator<Item = (Key, &Selector)> {
        self.given()
            .flat_map(|(key, sizes)| sizes.selectors().map(move |device| (key, device)))
    }

    /// What this asks for beyond `inherited`: an inherited value asks for nothing.
    pub fn beyond(&self, inherited: &Budget) -> Budget {
        let mut asked = self.clone();
        for (sizes, inherited) in asked.0.iter_mut().zip(&inherited.0) {
            if sizes == inherited {
                *sizes = PerDevice::default();
            }
        }
        asked
    }

    pub fn bytes(&self, key: Key, card: &Identity) -> Option<u64> {
        self.get(key)?.bytes(card)
    }

    pub fn limits(&self, card: &Identity) -> Limits {
        let bytes = |key, unset| self.bytes(key, card).unwrap_or(unset);
        Limits {
            real_total: card.real_total,
            limit: bytes(Key::Limit, UNLIMITED),
            headroom: bytes(Key::Headroom, 0),
            advertise: bytes(Key::Advertise, UNLIMITED),
            spill: bytes(Key::Spill, 0),
            spill_min: bytes(Key::SpillMin, 0),
            spill_above: bytes(Key::SpillAbove, UNLIMITED),
        }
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

/// A budget in bytes, on one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub real_total: u64,
    pub limit: u64,
    pub headroom: u64,
    pub advertise: u64,
    /// 0 is off.
    pub spill: u64,
    pub spill_min: u64,
    pub spill_above: u64,
}

impl Limits {
    /// False when vramcap only watches.
    pub fn is_capped(&self) -> bool {
        self.limit != UNLIMITED || self.headroom != 0 || self.advertise != UNLIMITED
    }

    /// What is enforced.
    pub fn ceiling(&self) -> u64 {
        self.limit
            .min(self.real_total.saturating_sub(self.headroom))
    }

    /// What is shown, given what programs outside the group held at its first look.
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

    /// These limits, with whatever `asked` makes stricter.
    pub fn tightened(self, asked: &Budget, card: &Identity) -> Self {
        let other = asked.limits(card);
        Self {
            real_total: self.real_total,
            limit: self.limit.min(other.limit),
            headroom: self.headroom.max(other.headroom),
            advertise: self.advertise.min(other.advertise),
            spill: if asked.get(Key::Spill).is_some() {
                self.spill.min(other.spill)
            } else {
                self.spill
            },
            spill_min: self.spill_min.max(other.spill_min),
            spill_above: self.spill_above.min(other.spill_above),
        }
    }

    /// The settings in `asked` that would loosen these limits, and so have no effect.
    pub fn loosened_by(&self, asked: &Budget, card: &Identity) -> Vec<Key> {
        let other = asked.limits(card);
        let loosens = |key: &Key| match key {
            Key::Limit => other.limit > self.limit,
            Key::Headroom => other.headroom < self.headroom,
            Key::Advertise => other.advertise > self.advertise,
            Key::Spill => other.spill > self.spill,
            Key::SpillMin => other.spill_min < self.spill_min,
            _ => other.spill_above > self.spill_above,
        };
        asked
            .given()
            .filter(|(_, sizes)| sizes.covers(card))
            .map(|(key, _)| key)
            .filter(loosens)
            .collect()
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
