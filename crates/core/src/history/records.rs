//! What the ledger remembers, as readers get it. These are parts of the report's format.

use serde::{Deserialize, Serialize};

use crate::units::BytesByKind;

/// How a member comes by what the driver takes for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverheadMethod {
    /// NVML's figure for the process, which misses nothing.
    PerProcess,
    /// Free memory around context and module loads, and an allowance for what launches take.
    Measured,
    /// The `overhead` setting.
    Fixed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    /// None where a phase ends and no other begins.
    pub name: Option<String>,
    pub at_ms: u64,
    pub pid: u32,
    /// The highest use of any card while it lasted; none unless a report was asked for.
    #[serde(default)]
    pub peak: Option<u64>,
}

/// What is enforced and shown from a moment on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitChange {
    pub at_ms: u64,
    pub limit: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BudgetLevel {
    Process,
    /// The process's own group.
    Group,
    Parent,
    User,
    /// What other groups have been promised.
    Reserves,
}

/// The name of a [`BudgetHit`] that is the reserves in the machine's policy.
pub const OTHER_USERS: &str = "other users";

/// The budget that had no room for a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BudgetHit {
    pub level: BudgetLevel,
    /// The group's or the user's.
    pub name: String,
    pub limit: u64,
    pub used: u64,
}

/// Whose limit a level has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LevelOwner {
    Process,
    /// A `run` inside another.
    Nest,
    Group,
    User,
    /// The whole card, against what the user's groups hold and have been promised.
    Card,
    /// What was really free, less the headroom and other users' reserves.
    Free,
}

/// One level as the rule saw it at a refusal, without the refused request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeighedLevel {
    pub owner: LevelOwner,
    /// The group's; otherwise empty.
    pub name: String,
    /// Whether it is the ledger that the report was made of.
    pub is_own: bool,
    /// None is no limit.
    pub limit: Option<u64>,
    pub used: u64,
    /// Its own members' use, and its children's weights.
    pub inside: u64,
    pub reserve: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeakMakeup {
    pub at_ms: u64,
    pub by_kind: BytesByKind,
    pub by_process: Vec<Holder>,
    pub by_library: Vec<Holder>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refuser {
    #[default]
    Vramcap,
    Driver,
    /// The driver, asked for pinned host memory.
    PinnedHost,
}

/// Refusals of one size and caller, with the state at the latest of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RefusalGroup {
    pub size: u64,
    /// Whether `size` is only a lower bound: the request came as a run of handles.
    #[serde(default)]
    pub at_least: bool,
    pub caller: String,
    pub by: Refuser,
    /// The `CUresult` that the program got.
    pub code: u32,
    pub count: u64,
    /// How many were followed within a second by a grant of at least this size.
    pub recovered: u64,
    pub first_ms: u64,
    pub last_ms: u64,
    pub pid: u32,
    pub process: String,
    pub phase: Option<String>,
    /// The ceiling and the total of that process, which may be below its group's.
    pub limit: u64,
    pub total: u64,
    pub used: u64,
    pub used_by_kind: BytesByKind,
    pub real_free: Option<u64>,
    #[serde(default)]
    pub label: Option<String>,
    /// What kind of memory was asked for.
    #[serde(default)]
    pub kind: Option<String>,
    /// Whether the driver offers host memory that could stand in for it.
    #[serde(default)]
    pub can_spill: Option<bool>,
    #[serde(default)]
    pub budget: Option<BudgetHit>,
    /// What the rule knew, in the order in which it takes them.
    #[serde(default)]
    pub levels: Vec<WeighedLevel>,
    /// The member that had raised the group's peak the most lately, and by how much.
    #[serde(default)]
    pub grower: Option<Holder>,
    #[serde(default)]
    pub sharing: Option<Sharing>,
    /// What the process that was refused last went on to do.
    #[serde(default)]
    pub afterwards: Option<Afterwards>,
}

/// How the group's use of a card was divided at a refusal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sharing {
    /// Those of the group that held anything on it.
    pub processes: u64,
    /// What the one that asked held.
    pub own: u64,
    /// How many cards that one could see.
    pub cards: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Afterwards {
    /// How many of its later requests were granted. Only the first few are counted.
    pub grants: u64,
    /// How often it waited for the GPU, which shows work inside a cache. The same holds here.
    pub synchronisations: u64,
    /// When the last of either came.
    pub until_ms: u64,
}

/// The highest use within a stretch of time. Stretches with no change are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub at_ms: u64,
    pub until_ms: u64,
    pub used: u64,
    pub by_kind: BytesByKind,
    /// The use from the end of this stretch until the next; none unless a report was asked for.
    pub after: Option<u64>,
}
