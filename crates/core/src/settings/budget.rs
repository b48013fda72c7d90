//! The settings that a group shares, as they were given.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::Key;
use crate::units::{Identity, PerDevice, Selector, ValueError};

/// Sizes as they were given, before any card is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget(BTreeMap<Key, PerDevice>);

impl Budget {
    /// Lays `text` over what `key` holds.
    pub fn set(&mut self, key: Key, text: &str) -> Result<(), ValueError> {
        let grammar = key.grammar();
        let grammar = grammar.ok_or_else(|| ValueError::NotOfGroup(key.name().into()))?;
        let sizes = PerDevice::parse(text, grammar)?;
        if !key.is_per_device() && sizes.depends_on_the_card() {
            return Err(ValueError::HostMemory(key.name()));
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

    pub(super) fn retain(&mut self, is_kept: impl Fn(Key) -> bool) {
        self.0.retain(|key, _| is_kept(*key));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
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
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let mut budget = Self::default();
        for entry in text.split(';').filter(|entry| *entry != "-") {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            let key = Key::named(name).ok_or_else(|| ValueError::NotOfGroup(name.into()))?;
            budget.set(key, value)?;
        }
        Ok(budget)
    }
}

/// Sizes in bytes, for every card.
impl FromIterator<(Key, u64)> for Budget {
    fn from_iter<I: IntoIterator<Item = (Key, u64)>>(sizes: I) -> Self {
        let spread = |(key, bytes)| (key, PerDevice::everywhere(bytes));
        Self(sizes.into_iter().map(spread).collect())
    }
}
