//! A group's file: checked before it is trusted, and entered and closed without waiting.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Ledger;
use super::layout::{FORMAT_VERSION, MAGIC, State};
use crate::budget::Budget;
use crate::os::{self, HeldByte, Mapping};
use crate::size::Human;

/// In the door word: nobody may enter any more.
const CLOSED: u64 = 1 << 62;
/// Keeps two changes of the budget apart. Tickets lock the bytes after it.
const EDITING_BYTE: u64 = 0;
const FIRST_TICKET: u64 = 1;

pub struct StateFile {
    group: String,
    path: PathBuf,
    inode: (u64, u64),
    /// Our ticket, and the lock on its byte that shows us to be alive.
    presence: Option<(u64, HeldByte)>,
}

pub(super) fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let opened = options
        .read(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path);
    opened
        .and_then(os::above_stdio)
        .map_err(|error| match error.raw_os_error() {
            Some(libc::ELOOP) => untrusted(path, "is a symlink"),
            _ => error,
        })
}

pub(crate) fn untrusted(path: &Path, flaw: &str) -> io::Error {
    io::Error::other(format!(
        "{path:?} {flaw}; remove it, or choose another group or state_dir"
    ))
}

fn check(file: &File, path: &Path) -> io::Result<()> {
    let found = file.metadata()?;
    let word = |index: u64| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, 8 * index)
            .ok()
            .map(|()| u64::from_le_bytes(bytes))
    };
    let flaw = match (word(0), word(1)) {
        _ if !found.is_file() => "is not a regular file".into(),
        _ if found.uid() != os::user_id() => "belongs to another user".into(),
        _ if found.mode() & 0o022 != 0 => "can be written by other users".into(),
        (Some(magic), _) if magic != MAGIC => "is damaged, or not vramcap's".into(),
        (_, Some(version)) if version != FORMAT_VERSION => {
            format!("has format version {version}, and this vramcap reads version {FORMAT_VERSION}")
        }
        _ if found.len() != size_of::<State>() as u64 => "is truncated or damaged".into(),
        _ => return Ok(()),
    };
    Err(untrusted(path, &flaw))
}

impl StateFile {
    /// Makes a new group's file at `path`, and enters it.
    pub(crate) fn create(group: &str, path: PathBuf, budget: &Budget) -> io::Result<Ledger> {
        let size = size_of::<State>() as u64;
        // The kernel would answer with SIGXFSZ, and so kill the program.
        if size > os::file_size_limit() {
            let message = format!("`ulimit -f` is below the {} that it needs", Human(size));
            return Err(io::Error::other(message));
        }
        let file = open(&path, OpenOptions::new().write(true).create_new(true))?;
        file.set_len(size)?;
        os::allocate(&file, State::HEADER)?;
        let mut ledger = Self::map(group, path, &file)?;
        ledger.initialise(budget)?;
        ledger.enter()?;
        Ok(ledger)
    }

    pub(crate) fn load(group: &str, path: PathBuf) -> io::Result<Ledger> {
        let file = open(&path, OpenOptions::new().write(true))?;
        check(&file, &path)?;
        let ledger = Self::map(group, path.clone(), &file)?;
        if ledger.budget().and(ledger.founding_budget()).is_err() {
            return Err(untrusted(&path, "is damaged"));
        }
        Ok(ledger)
    }

    fn map(group: &str, path: PathBuf, file: &File) -> io::Result<Ledger> {
        let found = file.metadata()?;
        let inode = (found.dev(), found.ino());
        let state_file = Self {
            group: group.into(),
            path,
            inode,
            presence: None,
        };
        Ok(Ledger::over(Mapping::shared(file)?, Some(state_file)))
    }

    pub(crate) fn group(&self) -> &str {
        &self.group
    }

    pub(crate) fn ticket(&self) -> Option<u64> {
        self.presence.as_ref().map(|(ticket, _)| *ticket)
    }

    /// Where a large group keeps its shards (see `liveness`): beside its own folder, which must
    /// hold nothing but this file.
    pub(super) fn shard_folder(&self) -> PathBuf {
        let mut name = OsString::from(".locks-");
        name.push(self.path.file_stem().unwrap_or_default());
        self.path
            .parent()
            .unwrap_or(&self.path)
            .with_file_name(name)
    }

    /// A new opening of the very same file.
    pub(crate) fn reopen(&self, write: bool) -> io::Result<File> {
        let file = open(&self.path, OpenOptions::new().write(write))?;
        let found = file.metadata()?;
        if (found.dev(), found.ino()) == self.inode {
            Ok(file)
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    pub(crate) fn allocate(&self, bytes: Range<usize>) -> io::Result<()> {
        match self.reopen(true) {
            // Someone removed the file. Those who have it mapped still share it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => os::allocate(&file?, bytes),
        }
    }
}

impl Ledger {
    fn state_file(&self) -> io::Result<&StateFile> {
        self.file
            .as_ref()
            .ok_or_else(|| io::Error::other("this ledger is no group's"))
    }

    /// Follows the file to the folder that its own was renamed to.
    pub(crate) fn moved_to(&mut self, folder: &Path) {
        if let Some(file) = &mut self.file {
            file.path = folder.join(file.path.file_name().unwrap_or_default());
        }
    }

    /// Keeps the group alive for as long as this ledger is. False if it was closed first.
    pub(crate) fn enter(&mut self) -> io::Result<bool> {
        let holder = self.state_file()?.reopen(true)?;
        let ticket = FIRST_TICKET + self.state.door.add(1) % CLOSED;
        let lock = HeldByte::lock(holder, ticket)?;
        // Someone may have seen no lock a moment ago, and be about to close the group. They do so
        // only if the door word has not changed since they looked, so change it again.
        let entered = self.state.door.add(1) < CLOSED;
        if let Some(file) = &mut self.file {
            file.presence = Some((ticket, lock));
        }
        Ok(entered)
    }

    /// Removes the group if nobody is in it, and says whether it is gone.
    pub(crate) fn close_if_abandoned(&self) -> io::Result<bool> {
        let file = self.state_file()?;
        loop {
            let door = self.state.door.get();
            if door < CLOSED && os::is_locked(&file.reopen(false)?, FIRST_TICKET, 0) {
                return Ok(false);
            }
            if door >= CLOSED || self.state.door.swap(door, CLOSED) {
                break;
            }
        }
        // The file's name is unique, and only an empty folder can be removed, so neither step
        // can hit a successor however late it comes.
        let _ = fs::remove_dir_all(file.shard_folder());
        fs::remove_file(&file.path)?;
        let _ = file.path.parent().map(fs::remove_dir);
        Ok(true)
    }

    /// Changes a group's budget. Members see it at their next call.
    pub fn change_budget(
        &self,
        change: impl FnOnce(&mut Budget) -> Result<(), String>,
    ) -> io::Result<Budget> {
        let editor = self.state_file()?.reopen(true)?;
        let mut waits = 0..500;
        while os::try_lock_byte(&editor, EDITING_BYTE).is_err() {
            waits
                .next()
                .ok_or_else(|| io::Error::other("another change is still in progress"))?;
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let mut budget = self.budget().map_err(io::Error::other)?;
        change(&mut budget).map_err(io::Error::other)?;
        self.replace_budget(&budget)?;
        Ok(budget)
    }
}
