//! A device's figures at one moment: what `status`, the metrics, the report and the C API all show.

use serde::{Deserialize, Serialize};

use crate::history::records::OverheadMethod;
use crate::history::{LimitHistory, Peaks, Refusals};
use crate::ledger::CardEntry;
use crate::settings::Limits;
use crate::store::StoreError;
use crate::units::{BytesByKind, Identity};

/// Sizes are bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub uuid: String,
    pub index: u32,
    pub name: String,
    pub real_total: u64,
    /// Whether that is the machine's own memory.
    #[serde(default)]
    pub integrated: bool,
    /// False when vramcap only watches; `limit` is then the whole card.
    pub capped: bool,
    /// The ceiling that is enforced.
    pub limit: u64,
    /// The total that programs are shown.
    pub total: u64,
    pub headroom: u64,
    #[serde(default)]
    pub reserve: u64,
    /// What programs outside the group held when its newest member first looked, if that could be read.
    pub others: Option<u64>,
    pub overhead_methods: Vec<OverheadMethod>,
    #[serde(default)]
    pub used: u64,
    #[serde(default)]
    pub used_by_kind: BytesByKind,
    pub peak: u64,
    /// The bound on spilling; 0 is off.
    pub spill: u64,
    #[serde(default)]
    pub spilled: u64,
    pub spilled_peak: u64,
    pub refusals: u64,
    pub largest_refused: u64,
}

impl Snapshot {
    /// With the limits above the group as a member last noted them.
    pub fn of(card: CardEntry) -> Result<Self, StoreError> {
        Ok(Self::under(card, &LimitHistory(card).limits()?))
    }

    pub fn under(card: CardEntry, limits: &Limits) -> Self {
        let (identity, kinds, shown) = (card.identity(), card.by_kind(), LimitHistory(card));
        Self {
            uuid: identity.uuid,
            index: identity.index,
            name: identity.name,
            real_total: identity.real_total,
            integrated: identity.is_integrated,
            capped: limits.is_capped(),
            limit: limits.ceiling(),
            total: shown.total(limits),
            headroom: limits.headroom,
            reserve: shown.reserve(),
            others: shown.others(),
            overhead_methods: OverheadMethod::noted_on(card),
            used: kinds.sum(),
            used_by_kind: kinds.named(),
            peak: Peaks(card).highest(),
            spill: limits.spill,
            spilled: card.spilled(),
            spilled_peak: Peaks(card).spilled(),
            refusals: Refusals::count_on(card),
            largest_refused: Refusals::largest_on(card),
        }
    }

    pub fn identity(&self) -> Identity {
        Identity {
            uuid: self.uuid.clone(),
            index: self.index,
            name: self.name.clone(),
            real_total: self.real_total,
            is_integrated: self.integrated,
        }
    }

    /// `used` as a percentage of `limit`. It passes 100 once a limit is lowered under the use.
    pub fn percent_used(&self) -> f64 {
        if self.limit == 0 {
            return 100.0;
        }
        100.0 * self.used as f64 / self.limit as f64
    }
}
