//! The folder in which a run's Python processes leave files for its report.
//!
//! The first process that has something to leave makes it. It lies beside the groups, and is named
//! for the run's group, so that it can be found while the group lives and removed afterwards.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use vramcap_core::os;
use vramcap_core::store::StateDir;
use vramcap_core::units::lineage;

const PREFIX: &str = ".python-";
const MOST_NOTES: usize = 64;
const LONGEST_FILE: u64 = 1 << 20;

pub struct Inbox(PathBuf);

impl Inbox {
    pub fn new(state_dir: &Path, group: &str) -> Self {
        let (unique, group) = (os::unique_suffix(), group.replace('/', "%"));
        Self(state_dir.join(format!("{PREFIX}{unique}-{group}")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Oldest first.
    pub fn notes(&self) -> Vec<String> {
        let notes = self.read_all("note").take(MOST_NOTES);
        notes
            .map(|it| String::from_utf8_lossy(&it).into())
            .collect()
    }

    /// The most that any process's PyTorch had reserved beyond its tensors' peak.
    pub fn cache(&self) -> Option<u64> {
        let parse = |text: Vec<u8>| String::from_utf8(text).ok()?.parse().ok();
        self.read_all("cache").filter_map(parse).max()
    }

    /// The processes that an out-of-memory error has ended.
    pub fn deaths(&self) -> impl Iterator<Item = u32> + use<> {
        let parse = |text: Vec<u8>| String::from_utf8(text).ok()?.parse().ok();
        self.read_all("death").filter_map(parse)
    }

    /// The contents of the files with this extension, oldest first.
    pub fn read_all(&self, extension: &str) -> impl Iterator<Item = Vec<u8>> + use<> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries
            .filter(|entry| entry.path().extension().is_some_and(|it| it == extension))
            .filter_map(|entry| {
                let found = entry.metadata().ok().filter(|it| it.is_file())?;
                Some((found.modified().ok()?, entry.path()))
            })
            .collect();
        files.sort();
        files.into_iter().filter_map(|(_, path)| {
            let mut contents = Vec::new();
            let mut file = File::open(path).ok()?.take(LONGEST_FILE);
            file.read_to_end(&mut contents).ok().map(|_| contents)
        })
    }

    /// Each inbox in `state_dir`, with its group.
    fn all(state_dir: &Path) -> impl Iterator<Item = (Self, String)> + use<> {
        let entries = fs::read_dir(StateDir::new(state_dir).path())
            .into_iter()
            .flatten()
            .flatten();
        entries.filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let (_, group) = name.strip_prefix(PREFIX)?.split_once('-')?;
            Some((Self(entry.path()), group.replace('%', "/")))
        })
    }

    /// Those of the group `name`, and of the groups inside it.
    pub fn within(state_dir: &Path, name: &str) -> Vec<Self> {
        let inside = Self::all(state_dir).filter(|(_, group)| lineage(group).any(|it| it == name));
        inside.map(|(inbox, _)| inbox).collect()
    }

    /// Once its run has ended. What a process that is still running has left stays.
    pub fn clear(&self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let name = entry.file_name().into_string().unwrap_or_default();
            let pid = name.split_once('-').and_then(|(pid, _)| pid.parse().ok());
            if pid.is_none_or(os::has_ended) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let _ = fs::remove_dir(&self.0);
    }

    /// Removes those whose group has ended.
    pub fn tidy(state_dir: &Path) {
        for (inbox, group) in Self::all(state_dir) {
            if !StateDir::new(state_dir).folder_of(&group).exists() {
                let _ = fs::remove_dir_all(inbox.0);
            }
        }
    }
}
