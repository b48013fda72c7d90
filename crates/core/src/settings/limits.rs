//! What budgets come to on one card. This is the only place where they are merged.

use super::key::with_settings;
use super::{Budget, Key};
use crate::units::Identity;

/// Stands for a size that was not set.
pub const UNLIMITED: u64 = u64::MAX;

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
                let mut limits = Limits {
                    real_total: card.real_total,
                    $($size: self.bytes(Key::$key, card).unwrap_or($unset),)*
                };
                if card.is_integrated {
                    limits.spill = 0;
                }
                limits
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
    pub fn within<'a>(budgets: impl IntoIterator<Item = &'a Budget>, card: &Identity) -> Self {
        let budgets: Vec<&Budget> = budgets.into_iter().collect();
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
    use crate::units::MIB;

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
