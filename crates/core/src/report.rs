//! The JSON report: a copy of a ledger. Sizes are bytes; times are milliseconds since its start.

mod read;

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::budget::Budget;
use crate::ledger::{CardId, Ledger, OverheadMethod};
use crate::{host_memory, os};

pub use read::{MAX_BYTES, ReadError};

pub const FORMAT_VERSION: u64 = 1;
/// Stands for a name that could not be found out.
pub const UNKNOWN: &str = "unknown";

pub type BytesByKind = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format_version: u64,
    pub vramcap_version: String,
    pub group: Option<String>,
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
    /// The host memory that could have been spilled to, when the report was made.
    #[serde(default)]
    pub host_available: Option<u64>,
    pub phases: Vec<Phase>,
    pub devices: Vec<Device>,
    /// What a reader should know before trusting the figures or the job's output.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    /// None where a phase ends and no other begins.
    pub name: Option<String>,
    pub at_ms: u64,
    pub pid: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub uuid: String,
    pub index: u32,
    pub name: String,
    pub real_total: u64,
    /// False when vramcap only watched; `limit` is then the whole card.
    pub capped: bool,
    /// The ceiling that was enforced.
    pub limit: u64,
    /// The total that programs were shown.
    pub total: u64,
    pub headroom: u64,
    /// What programs outside the group held at its first look, if that could be read.
    pub others: Option<u64>,
    pub overhead_methods: Vec<OverheadMethod>,
    pub peak: u64,
    pub peak_makeup: PeakMakeup,
    /// The bound on spilling; 0 is off.
    pub spill: u64,
    pub spilled_peak: u64,
    pub refusals: u64,
    pub largest_refused: u64,
    /// The latest last.
    pub refusal_groups: Vec<RefusalGroup>,
    pub timeline: Vec<Sample>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeakMakeup {
    pub at_ms: u64,
    pub by_kind: BytesByKind,
    pub by_process: Vec<Holder>,
    pub by_library: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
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

impl Report {
    /// An error means that the ledger is damaged.
    pub fn of(ledger: &Ledger) -> io::Result<Self> {
        let budget = ledger.budget().map_err(io::Error::other)?;
        let devices: Vec<Device> = ledger
            .cards()
            .into_iter()
            .map(|card| Device::of(ledger, card, &budget))
            .collect();
        Ok(Self {
            format_version: FORMAT_VERSION,
            vramcap_version: env!("CARGO_PKG_VERSION").into(),
            group: ledger.group().map(str::to_owned),
            command: Vec::new(),
            exit: None,
            started_unix_ms: ledger.started_unix_ms(),
            duration_ms: ledger.elapsed_ms(),
            settings: budget
                .given()
                .map(|(key, _)| (key.name().into(), budget.spell(key)))
                .collect(),
            processes: ledger.joined(),
            host_available: Some(host_memory::available()),
            phases: ledger.phases(),
            notes: notes(&devices),
            devices,
        })
    }

    /// Replaces `path` in one step, so that a reader never sees half a report.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let mut json = serde_json::to_vec_pretty(self)?;
        json.push(b'\n');
        let path = destination(path)?;
        let (mut file, draft) = draft_beside(&path)?;
        let written = file
            .write_all(&json)
            .and_then(|()| fs::rename(&draft, &path));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Whether [`Self::write`] can be expected to work. Leaves an existing report as it is.
    pub fn check_writable(path: &Path) -> Result<(), String> {
        let tried = destination(path).and_then(|path| fs::remove_file(draft_beside(&path)?.1));
        tried.map_err(|error| format!("cannot write the report to {path:?}: {error}"))
    }
}

/// The file behind `path`. Renaming over a link or a device would destroy it.
fn destination(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => fs::canonicalize(path),
        Err(_) if !path.as_os_str().as_encoded_bytes().ends_with(b"/") => Ok(path.to_owned()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

fn draft_beside(path: &Path) -> io::Result<(fs::File, PathBuf)> {
    let draft = path.with_file_name(format!(
        ".vramcap-{}-{}.tmp",
        std::process::id(),
        os::now_us()
    ));
    Ok((
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .open(&draft)?,
        draft,
    ))
}

impl Device {
    fn of(ledger: &Ledger, card: CardId, budget: &Budget) -> Self {
        let identity = ledger.identity(card);
        let limits = budget.limits(&identity);
        let (peak, peak_makeup) = ledger.peak_makeup(card);
        Self {
            uuid: identity.uuid,
            index: identity.index,
            name: identity.name,
            real_total: identity.real_total,
            capped: limits.is_capped(),
            limit: limits.ceiling(),
            total: limits.total(ledger.others(card).unwrap_or(0)),
            headroom: limits.headroom,
            others: ledger.others(card),
            overhead_methods: ledger.overhead_methods(card),
            peak,
            peak_makeup,
            spill: limits.spill,
            spilled_peak: ledger.spilled_peak(card),
            refusals: ledger.refusals(card),
            largest_refused: ledger.largest_refused(card),
            refusal_groups: ledger.refusal_groups(card),
            timeline: ledger.timeline(card),
        }
    }
}

fn notes(devices: &[Device]) -> Vec<String> {
    let mut notes = Vec::new();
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
        notes.push(
            "NVML gave no per-process figure that could be trusted. Contexts and modules were \
             measured as they loaded; what the driver took later went uncharged."
                .into(),
        );
    }
    notes
}
