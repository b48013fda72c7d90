//! The JSON report: a copy of a ledger. Sizes are bytes; times are milliseconds since its start.

mod around;
mod migrate;
mod read;
mod trace;
mod write;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use around::{Neighbour, Waiting};
pub use read::{MAX_BYTES, ReadError};
pub use trace::{Caller, Line, Moment, Part, Rise, Source, Trace};
pub use vramcap_core::history::Snapshot;
pub use write::WriteError;

pub use vramcap_core::history::records::*;
use vramcap_core::history::{History, LimitHistory, Peaks, Phases, Refusals, Timeline};
use vramcap_core::ledger::{CardEntry, Ledger};
use vramcap_core::os::host_memory;
use vramcap_core::overhead::LAUNCH_ALLOWANCE;
use vramcap_core::store::StoreError;
use vramcap_core::units::Human;

pub const FORMAT_VERSION: u64 = 1;
pub const SIMULATED: &str = "This run was on a simulated card, not a GPU. Kernels computed nothing, \
    and a real card may need more memory.";
/// What the UUID of every simulated card holds: "vramcap-sim".
const SIMULATED_UUID: &str = "767261-6d63-6170-2d73-696d";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format_version: u64,
    pub vramcap_version: String,
    pub group: Option<String>,
    /// Whether the group keeps its limits beyond this run, so that only `vramcap set` changes them.
    #[serde(default)]
    pub group_lives_on: bool,
    /// Known only under `vramcap run`, as is `exit`.
    pub command: Vec<String>,
    pub exit: Option<Exit>,
    pub started_unix_ms: u64,
    pub duration_ms: u64,
    /// The group's settings that were given, as they would be written.
    pub settings: BTreeMap<String, String>,
    /// How many processes reached a hook.
    #[serde(default)]
    pub processes: u64,
    /// The Python processes that were seen to end with an uncaught out-of-memory error.
    #[serde(default)]
    pub died_out_of_memory: Vec<u32>,
    /// The host memory that could have been spilled to, when the report was made.
    #[serde(default)]
    pub host_available: Option<u64>,
    /// Whether the total that programs were shown included the spill.
    #[serde(default)]
    pub show_spill: bool,
    /// The checks that `vramcap run` was asked to make.
    #[serde(default)]
    pub gates: Vec<Gate>,
    /// While the job waits in the queue.
    #[serde(default)]
    pub waiting: Option<Waiting>,
    pub phases: Vec<Phase>,
    pub devices: Vec<Device>,
    /// What a reader should know before trusting the figures or the job's output.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    /// The flag, as in `fail-if-peak`.
    pub name: String,
    pub passed: bool,
    /// Why it did not.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    pub peak_makeup: PeakMakeup,
    /// The latest last.
    pub refusal_groups: Vec<RefusalGroup>,
    pub timeline: Vec<Sample>,
    /// Oldest first.
    #[serde(default)]
    pub limits: Vec<LimitChange>,
    /// The members that were alive when the report was made.
    #[serde(default)]
    pub holders: Vec<Holder>,
    /// When a program first asked how much is free, if that was before any refusal.
    #[serde(default)]
    pub first_look_ms: Option<u64>,
    /// What the latest to ask was told.
    #[serde(default)]
    pub last_free: Option<u64>,
    /// On an integrated card, what the page cache held of the available memory at the latest refusal.
    #[serde(default)]
    pub page_cache: Option<u64>,
    /// Known only where something was refused, or the job waits; so is `user_limit`.
    #[serde(default)]
    pub neighbours: Vec<Neighbour>,
    /// What the machine's policy gives all of the user's processes.
    #[serde(default)]
    pub user_limit: Option<u64>,
    #[serde(default)]
    pub traces: Vec<Trace>,
}

impl Report {
    pub fn of(ledger: &Ledger) -> Result<Self, StoreError> {
        let devices = ledger.cards().all().into_iter().map(Device::of);
        let (devices, history) = (devices.collect::<Result<Vec<_>, _>>()?, History(ledger));
        Ok(Self {
            format_version: FORMAT_VERSION,
            vramcap_version: env!("CARGO_PKG_VERSION").into(),
            group: ledger.name().map(str::to_owned),
            group_lives_on: ledger.name().is_some(),
            command: Vec::new(),
            exit: None,
            started_unix_ms: history.started_unix_ms(),
            duration_ms: history.elapsed_ms(),
            settings: ledger.budget().in_force()?.spelled(),
            processes: ledger.members().ever(),
            died_out_of_memory: Vec::new(),
            host_available: Some(host_memory::available()),
            show_spill: history.shows_spill(),
            gates: Vec::new(),
            waiting: None,
            phases: Phases(ledger).all(),
            notes: notes(&devices),
            devices,
        })
    }
}

impl Device {
    fn of(card: CardEntry) -> Result<Self, StoreError> {
        // The peak is taken with its makeup, so that the two agree while members go on.
        let (peak, peak_makeup) = Peaks(card).makeup();
        let (first_look_ms, last_free) = LimitHistory(card).looks();
        let mut refusal_groups = Refusals(card.ledger).groups(card.id);
        // A nest with no limit only tells one run's processes from another's.
        let is_a_budget =
            |it: &WeighedLevel| it.owner != LevelOwner::Nest || it.limit.is_some() || it.is_own;
        for refusal in &mut refusal_groups {
            refusal.levels.retain(is_a_budget);
        }
        Ok(Self {
            snapshot: Snapshot {
                peak,
                ..Snapshot::of(card)?
            },
            peak_makeup,
            refusal_groups,
            timeline: Timeline(card).samples(),
            limits: LimitHistory(card).changes(),
            holders: Peaks(card).holders(),
            first_look_ms,
            last_free,
            page_cache: LimitHistory(card).page_cache(),
            ..Self::default()
        })
    }

    /// What programs outside the group held at a refusal.
    pub(crate) fn others_at(&self, refusal: &RefusalGroup) -> u64 {
        let not_ours = self.real_total.saturating_sub(refusal.used);
        let then = refusal.real_free.map(|free| not_ours.saturating_sub(free));
        then.or(self.others).unwrap_or(0)
    }

    /// The most that the card has room for, beside `taken` and the headroom.
    pub(crate) fn room_beside(&self, taken: u64) -> u64 {
        self.real_total
            .saturating_sub(taken.saturating_add(self.headroom))
    }

    /// NVML has no figures by process there, and nobody knows how much host memory its driver offers.
    pub(crate) fn may_be_wsl(&self) -> bool {
        !self.integrated && self.overhead_methods.contains(&OverheadMethod::Measured)
    }
}

impl std::ops::Deref for Device {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}

fn notes(devices: &[Device]) -> Vec<String> {
    let mut notes = Vec::new();
    if devices.iter().any(|it| it.uuid.contains(SIMULATED_UUID)) {
        notes.push(SIMULATED.into());
    }
    if devices.iter().any(|device| device.spilled_peak > 0) {
        notes.push(
            "Memory was spilled to the host. A TensorRT engine that was tuned meanwhile may have \
             picked slower tactics, and may still not fit at run time."
                .into(),
        );
    }
    if devices
        .iter()
        .any(|device| device.overhead_methods.contains(&OverheadMethod::Measured))
    {
        notes.push(format!(
            "NVML gave no per-process figure that could be trusted. Contexts and modules were \
             measured as they loaded, and each context that had code was charged up to {} for its \
             launches.",
            Human(LAUNCH_ALLOWANCE)
        ));
    }
    notes
}
