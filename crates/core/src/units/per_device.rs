//! A size that may differ from card to card, as in `6GiB,1=4GiB`.

use std::fmt;

use super::{Size, SizeError, ValueError};

/// What a setting needs to know of a card.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    /// The index that `nvidia-smi` shows.
    pub index: u32,
    pub name: String,
    /// CUDA's total, in bytes.
    pub real_total: u64,
    /// Its memory is the machine's.
    pub is_integrated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    Index(u32),
    /// A UUID or the start of one, in lower case, without `GPU-` or `MIG-`.
    Uuid(String),
}

/// The digits of a UUID, which CUDA and NVML agree on whatever the prefix.
pub fn uuid_digits(uuid: &str) -> Option<&str> {
    let (prefix, digits) = uuid.split_at_checked(4)?;
    ["GPU-", "MIG-"]
        .iter()
        .any(|known| prefix.eq_ignore_ascii_case(known))
        .then_some(digits)
}

impl Selector {
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        let text = text.trim();
        let is_uuid = |digits: &&str| {
            digits.starts_with(|c: char| c.is_ascii_hexdigit())
                && digits.len() <= 36
                && digits.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
        };
        match (text.parse(), uuid_digits(text).filter(is_uuid)) {
            (Ok(index), _) => Ok(Self::Index(index)),
            (_, Some(digits)) => Ok(Self::Uuid(digits.to_ascii_lowercase())),
            _ => Err(ValueError::NoDevice(text.into())),
        }
    }

    pub fn matches(&self, card: &Identity) -> bool {
        match self {
            Self::Index(index) => *index == card.index,
            Self::Uuid(start) => uuid_digits(&card.uuid).is_some_and(|id| id.starts_with(start)),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(out, "{index}"),
            Self::Uuid(digits) => write!(out, "GPU-{digits}"),
        }
    }
}

/// What one setting accepts beside a size.
#[derive(Clone, Copy, Debug)]
pub struct Grammar {
    /// The word for having no size: `none`, `off` or `auto`.
    pub no_size: &'static str,
    pub zero_is_fine: bool,
}

/// A size, or the setting's word for none.
type Value = Option<Size>;

/// Sizes by card. The first named card that matches wins, then the size for all others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerDevice {
    named: Vec<(Selector, Value)>,
    others: Option<Value>,
}

impl PerDevice {
    /// The same number of bytes on every card.
    pub fn everywhere(bytes: u64) -> Self {
        let (named, others) = (Vec::new(), Some(Some(Size::Bytes(bytes))));
        Self { named, others }
    }

    pub fn parse(text: &str, grammar: Grammar) -> Result<Self, ValueError> {
        let items: Vec<&str> = text.split(',').map(str::trim).collect();
        if items
            .windows(2)
            .any(|pair| comma_splits_a_number(pair[0], pair[1]))
        {
            return Err(SizeError::Comma.into());
        }
        let mut sizes = Self::default();
        for item in items {
            if let Some((device, value)) = item.split_once('=') {
                let device = Selector::parse(device)?;
                if sizes.names(&device) {
                    return Err(ValueError::DeviceTwice(device));
                }
                sizes.named.push((device, parse_value(value, grammar)?));
            } else if sizes.others.replace(parse_value(item, grammar)?).is_some() {
                return Err(ValueError::TwoSizes);
            }
        }
        Ok(sizes)
    }

    fn value(&self, card: &Identity) -> Option<Value> {
        let named = self.named.iter().find(|(device, _)| device.matches(card));
        named.map(|(_, value)| *value).or(self.others)
    }

    /// Whether anything is said of `card`, be it `none`.
    pub fn covers(&self, card: &Identity) -> bool {
        self.value(card).is_some()
    }

    /// The bytes that apply to `card`, if any do.
    pub fn bytes(&self, card: &Identity) -> Option<u64> {
        self.value(card)?.map(|size| size.of(card.real_total))
    }

    /// Lays `stronger` over these sizes. Cards that it is silent on keep theirs.
    pub fn overlay(&mut self, mut stronger: Self) {
        if stronger.others.is_none() {
            self.named.retain(|(device, _)| !stronger.names(device));
            stronger.named.append(&mut self.named);
            stronger.others = self.others;
        }
        *self = stronger;
    }

    pub fn depends_on_the_card(&self) -> bool {
        !self.named.is_empty() || matches!(self.others, Some(Some(Size::Millionths(_))))
    }

    pub fn selectors(&self) -> impl Iterator<Item = &Selector> {
        self.named.iter().map(|(device, _)| device)
    }

    fn names(&self, device: &Selector) -> bool {
        self.selectors().any(|named| named == device)
    }

    /// Text that parses back to these sizes; empty when none was given.
    pub fn spell(&self, grammar: Grammar) -> String {
        let spell = |value: Value| value.map_or(grammar.no_size.into(), |size| size.to_string());
        let named = self
            .named
            .iter()
            .map(|(device, value)| format!("{device}={}", spell(*value)));
        self.others
            .map(spell)
            .into_iter()
            .chain(named)
            .collect::<Vec<_>>()
            .join(",")
    }
}

/// Whether these neighbours in a list are really one number, such as `1,5G` or `0=0,5G`.
fn comma_splits_a_number(left: &str, right: &str) -> bool {
    let digits = left.rsplit('=').next().unwrap_or(left).trim();
    (1..=3).contains(&digits.len())
        && digits.bytes().all(|byte| byte.is_ascii_digit())
        && right.starts_with(|c: char| c.is_ascii_digit())
        && !right.contains('=')
}

fn parse_value(text: &str, grammar: Grammar) -> Result<Value, ValueError> {
    if text.trim().eq_ignore_ascii_case(grammar.no_size) {
        return Ok(None);
    }
    match text.parse::<Size>() {
        Ok(size) if size.is_zero() && !grammar.zero_is_fine => {
            Err(ValueError::Zero(grammar.no_size))
        }
        Ok(size) => Ok(Some(size)),
        Err(SizeError::Malformed) => Err(ValueError::NeitherSizeNor(grammar.no_size)),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::GIB;

    const LIMIT: Grammar = Grammar {
        no_size: "none",
        zero_is_fine: false,
    };

    fn on_two_cards(sizes: &PerDevice) -> [Option<u64>; 2] {
        [(0, "GPU-aa11"), (1, "GPU-bb22")].map(|(index, uuid)| {
            let card = Identity {
                uuid: uuid.into(),
                index,
                real_total: 12 * GIB,
                ..<_>::default()
            };
            sizes.bytes(&card).map(|bytes| bytes / GIB)
        })
    }

    #[test]
    fn each_card_gets_its_own_size() {
        for (text, expected) in [
            ("0=8GiB,1=4GiB", [Some(8), Some(4)]),
            ("6GiB, 1 = 4GiB", [Some(6), Some(4)]),
            ("gpu-BB=50%", [None, Some(6)]),
            ("2G,0=none", [None, Some(2)]),
        ] {
            assert_eq!(
                on_two_cards(&PerDevice::parse(text, LIMIT).unwrap()),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn naming_one_card_does_not_uncap_the_others() {
        let mut sizes = PerDevice::parse("6GiB", LIMIT).unwrap();
        sizes.overlay(PerDevice::parse("1=4GiB", LIMIT).unwrap());
        assert_eq!(on_two_cards(&sizes), [Some(6), Some(4)]);
    }

    #[test]
    fn unclear_lists_are_refused() {
        for (text, cause) in [
            ("1,5G", "comma"),
            ("0=0,5G", "comma"),
            ("0=1G,0=2G", "twice"),
            ("1G,2G", "no device"),
            ("x=1G", "no device"),
            ("0", "write none"),
        ] {
            assert!(
                PerDevice::parse(text, LIMIT)
                    .unwrap_err()
                    .to_string()
                    .contains(cause),
                "{text}"
            );
        }
    }
}
