//! Writing a report, so that a reader never sees half of one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Report;
use vramcap_core::ledger::Ledger;
use vramcap_core::os;

#[derive(Debug, thiserror::Error)]
#[error("cannot write the report to {0:?}: {1}")]
pub struct WriteError(PathBuf, io::Error);

impl Report {
    /// Writes the ledger's report as it stands.
    pub fn save(ledger: &Ledger, path: &Path) -> Result<(), WriteError> {
        let report = Self::of(ledger).map_err(|it| WriteError(path.into(), io::Error::other(it)));
        report?.write(path)
    }

    /// Replaces `path` in one step.
    pub fn write(&self, path: &Path) -> Result<(), WriteError> {
        through_a_draft(path, |mut file, draft, destination| {
            let json = serde_json::to_string_pretty(self)? + "\n";
            file.write_all(json.as_bytes())?;
            fs::rename(draft, destination)
        })
    }

    /// Whether [`Self::write`] can be expected to work. Leaves an existing report as it is.
    pub fn check_writable(path: &Path) -> Result<(), WriteError> {
        through_a_draft(path, |_, draft, _| fs::remove_file(draft))
    }
}

fn through_a_draft(
    path: &Path,
    work: impl FnOnce(File, &Path, &Path) -> io::Result<()>,
) -> Result<(), WriteError> {
    let done = destination(path).and_then(|destination| {
        let draft = destination.with_file_name(format!(".vramcap-{}.tmp", os::unique_suffix()));
        let done = work(File::create_new(&draft)?, &draft, &destination);
        done.inspect_err(|_| drop(fs::remove_file(&draft)))
    });
    done.map_err(|cause| WriteError(path.into(), cause))
}

/// The file behind `path`. Renaming over a link or a device would destroy it.
fn destination(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => fs::canonicalize(path),
        Err(_) if !path.as_os_str().as_encoded_bytes().ends_with(b"/") => Ok(path.to_owned()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}
