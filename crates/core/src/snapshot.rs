//! A device's figures at one moment: what `status`, the metrics, the report and the C API all show.

use std::io;

use serde::{Deserialize, Serialize};

use crate::ledger::{BytesByKind, CardId, Ledger, OverheadMethod};

/// Sizes are bytes. A field with a default is missing from older reports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub uuid: String,
    pub index: u32,
    pub name: String,
    pub real_total: u64,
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
    /// An error means that the ledger is damaged.
    pub fn of(ledger: &Ledger, card: CardId) -> io::Result<Self> {
        let identity = ledger.identity(card);
        let limits = ledger.limits(card).map_err(io::Error::other)?;
        let (kinds, others) = (ledger.by_kind(card), ledger.others(card));
        Ok(Self {
            uuid: identity.uuid,
            index: identity.index,
            name: identity.name,
            real_total: identity.real_total,
            capped: limits.is_capped(),
            limit: limits.ceiling(),
            total: ledger.total(card, &limits),
            headroom: limits.headroom,
            reserve: ledger.reserve(card),
            others,
            overhead_methods: ledger.overhead_methods(card),
            used: kinds.sum(),
            used_by_kind: kinds.named(),
            peak: ledger.peak(card),
            spill: limits.spill,
            spilled: ledger.spilled(card),
            spilled_peak: ledger.spilled_peak(card),
            refusals: ledger.refusals(card),
            largest_refused: ledger.largest_refused(card),
        })
    }

    /// `used` as a percentage of `limit`. It passes 100 once a limit is lowered under the use.
    pub fn percent_used(&self) -> f64 {
        if self.limit == 0 {
            return 100.0;
        }
        100.0 * self.used as f64 / self.limit as f64
    }
}
