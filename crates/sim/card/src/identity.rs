//! How cards are told apart, and which of them CUDA sees.

use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::Settings;

const TEMPLATE: [u8; 16] = *b"\0vramcap-sim-gpu";

/// A card's PCI address.
pub fn bus_id(card: usize) -> String {
    format!("0000:{:02X}:00.0", card + 1)
}

/// The end of the UUIDs of the cards that are shared through `dir`. It is the same by any path to it.
pub(crate) fn serial_of(dir: &Path) -> Option<u32> {
    let found = dir.metadata().ok()?;
    Some((found.ino() ^ found.ino() >> 32 ^ found.dev().wrapping_mul(0x9e37_79b9)) as u32)
}

/// Whether the UUID is that of a simulated card, and not of one in this process's `VRAMCAP_SIM_DIR`.
pub fn is_of_another_machine(uuid: &str) -> bool {
    let digits = uuid.trim_start_matches("GPU-").replace('-', "");
    let Ok(bytes) = u128::from_str_radix(&digits, 16).map(u128::to_be_bytes) else {
        return false;
    };
    let own = Settings::from_env()
        .ok()
        .and_then(|it| it.serial.or(serial_of(&it.dir?)));
    bytes[1..12] == TEMPLATE[1..12] && own.is_none_or(|it| bytes[12..] != it.to_be_bytes())
}

impl Settings {
    /// A card's UUID. The first byte tells one machine's cards apart, so that short prefixes do too.
    pub fn uuid(&self, card: usize) -> [u8; 16] {
        let mut uuid = TEMPLATE;
        uuid[0] = 0xa0 + card as u8;
        if let Some(serial) = self.serial {
            uuid[12..].copy_from_slice(&serial.to_be_bytes());
        }
        uuid
    }

    /// A card's UUID as NVML spells it.
    pub fn uuid_text(&self, card: usize) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid(card)));
        format!(
            "GPU-{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        )
    }

    /// The cards that a value of `CUDA_VISIBLE_DEVICES` names, up to its first invalid entry.
    /// Unless they go `by_bus`, CUDA numbers the fastest first, which is taken to be the newest.
    pub fn visible_cards(&self, list: Option<&str>, by_bus: bool) -> Vec<usize> {
        let mut all: Vec<usize> = (0..self.cards.len()).collect();
        if !by_bus {
            all.sort_by_key(|&card| Reverse(self.cards[card].compute_capability));
        }
        let Some(list) = list else {
            return all;
        };
        let mut visible = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let named = |&(number, &card): &(usize, &usize)| {
                entry.parse() == Ok(number)
                    || (entry.starts_with("GPU-") && self.uuid_text(card).starts_with(entry))
            };
            match all.iter().enumerate().filter(named).collect::<Vec<_>>()[..] {
                [(_, card)] if !visible.contains(card) => visible.push(*card),
                _ => break,
            }
        }
        visible
    }
}
