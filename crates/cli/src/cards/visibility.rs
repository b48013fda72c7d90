//! The variables that show a command only some of the cards.

use std::time::Duration;

use super::{Pending, Reader};

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
pub const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";
/// The order in which `nvidia-smi` numbers the cards. CUDA's default puts the fastest first.
const BY_BUS: (&str, &str) = (DEVICE_ORDER, "PCI_BUS_ID");

/// The UUID that each number in `CUDA_VISIBLE_DEVICES` stands for, in the order of the bus.
pub struct Numbering(Vec<String>);

pub struct PendingNumbering {
    uuids: Pending<Vec<String>>,
    _reader: Reader,
}

impl PendingNumbering {
    /// None if the answer has not come in this time.
    pub fn within(&self, time: Duration) -> Option<Numbering> {
        Some(Numbering(self.uuids.within(time)?.unwrap_or_default()))
    }
}

impl Numbering {
    /// CUDA itself is asked, with no list in its way. NVML's index would be wrong where the two see
    /// different cards, as they can in a container.
    pub fn ask(reader: &Reader) -> PendingNumbering {
        let (order, by_bus) = BY_BUS;
        let unfiltered = reader.with([
            (VISIBLE_DEVICES.into(), None),
            (order.into(), Some(by_bus.into())),
        ]);
        PendingNumbering {
            uuids: unfiltered.visible(),
            _reader: unfiltered,
        }
    }

    /// Launchers such as DeepSpeed's take only numbers. A MIG instance has none, and nor has a card
    /// that CUDA showed only through an inherited list; those go by name.
    pub fn showing(&self, uuids: &[String]) -> [(&'static str, String); 2] {
        let entry = |uuid: &String| match self.0.iter().position(|it| it == uuid) {
            Some(number) if !uuid.starts_with("MIG-") => number.to_string(),
            _ => uuid.clone(),
        };
        let entries: Vec<String> = uuids.iter().map(entry).collect();
        [
            (VISIBLE_DEVICES, entries.join(",")),
            (BY_BUS.0, BY_BUS.1.into()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_goes_by_its_number_and_all_else_by_name() {
        let numbering = Numbering(["GPU-a", "MIG-b", "GPU-c"].map(String::from).into());
        let picked = ["GPU-c", "MIG-b", "GPU-a", "GPU-d"].map(String::from);
        assert_eq!(numbering.showing(&picked)[0].1, "2,MIG-b,0,GPU-d");
    }
}
