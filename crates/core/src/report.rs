//! The JSON report: a copy of a ledger. Sizes are bytes; times are milliseconds since its start.

mod read;

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use crate::ledger::BytesByKind;
pub use crate::ledger::history::*;
use crate::ledger::{CardId, Ledger, OverheadMethod};
use crate::snapshot::Snapshot;
use crate::{host_memory, os};

pub use read::{MAX_BYTES, ReadError};

pub const FORMAT_VERSION: u64 = 1;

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
    /// The host memory that could have been spilled to, when the report was made.
    #[serde(default)]
    pub host_available: Option<u64>,
    /// Whether the total that programs were shown included the spill.
    #[serde(default)]
    pub show_spill: bool,
    /// The checks that `vramcap run` was asked to make.
    #[serde(default)]
    pub gates: Vec<Gate>,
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
}

impl Report {
    /// An error means that the ledger is damaged.
    pub fn of(ledger: &Ledger) -> io::Result<Self> {
        let budget = ledger.budget().map_err(io::Error::other)?;
        let devices = ledger
            .cards()
            .into_iter()
            .map(|card| Device::of(ledger, card));
        let devices = devices.collect::<io::Result<Vec<_>>>()?;
        Ok(Self {
            format_version: FORMAT_VERSION,
            vramcap_version: env!("CARGO_PKG_VERSION").into(),
            group: ledger.group().map(str::to_owned),
            group_lives_on: ledger.group().is_some(),
            command: Vec::new(),
            exit: None,
            started_unix_ms: ledger.started_unix_ms(),
            duration_ms: ledger.elapsed_ms(),
            settings: budget.spelled(),
            processes: ledger.joined(),
            host_available: Some(host_memory::available()),
            show_spill: ledger.shows_spill(),
            gates: Vec::new(),
            phases: ledger.phases(),
            notes: notes(&devices),
            devices,
        })
    }

    /// Writes the ledger's report as it stands. An error is one line for the user.
    pub fn save(ledger: &Ledger, path: &Path) -> Result<(), String> {
        let written = Self::of(ledger).and_then(|report| report.write(path));
        written.map_err(|cause| cannot_write(path, cause))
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
        tried.map_err(|cause| cannot_write(path, cause))
    }
}

fn cannot_write(path: &Path, cause: io::Error) -> String {
    format!("cannot write the report to {path:?}: {cause}")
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
    fn of(ledger: &Ledger, card: CardId) -> io::Result<Self> {
        // The peak is taken with its makeup, so that the two agree while members go on.
        let (peak, peak_makeup) = ledger.peak_makeup(card);
        let (first_look_ms, last_free) = ledger.looks(card);
        Ok(Self {
            snapshot: Snapshot {
                peak,
                ..Snapshot::of(ledger, card)?
            },
            peak_makeup,
            refusal_groups: ledger.refusal_groups(card),
            timeline: ledger.timeline(card),
            limits: ledger.limit_changes(card),
            holders: ledger.holders(card),
            first_look_ms,
            last_free,
        })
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
