//! How cards are named, and which of them CUDA sees.

/// The product name of every simulated card.
pub const CARD_NAME: &str = "vramcap simulated GPU";
/// Major and minor.
pub const COMPUTE_CAPABILITY: (i32, i32) = (8, 9);

/// A card's UUID. The first byte tells cards apart, so that short prefixes do too.
pub fn uuid(card: usize) -> [u8; 16] {
    let mut uuid = *b"\0vramcap-sim-gpu";
    uuid[0] = 0xa0 + card as u8;
    uuid
}

/// A card's UUID as NVML spells it.
pub fn uuid_text(card: usize) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid(card)));
    format!(
        "GPU-{}-{}-{}-{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..]
    )
}

/// A card's PCI address.
pub fn bus_id(card: usize) -> String {
    format!("0000:{:02X}:00.0", card + 1)
}

/// The cards that a value of `CUDA_VISIBLE_DEVICES` names, up to its first invalid entry.
pub fn visible_cards(list: Option<&str>, count: usize) -> Vec<usize> {
    let Some(list) = list else {
        return (0..count).collect();
    };
    let mut visible = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let named = |&card: &usize| {
            entry.parse() == Ok(card)
                || (entry.starts_with("GPU-") && uuid_text(card).starts_with(entry))
        };
        match (0..count).filter(named).collect::<Vec<_>>()[..] {
            [card] if !visible.contains(&card) => visible.push(card),
            _ => break,
        }
    }
    visible
}
