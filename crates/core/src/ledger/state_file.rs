//! A group's file: checked before it is trusted, and entered and closed without waiting.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::annex::{self, Annex};
use super::layout::{FORMAT_VERSION, MAGIC, State};
use super::{Ledger, key_of};
use crate::budget::Budget;
use crate::os::{self, HeldByte, KeptFile, Mapping};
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
    /// For when the file cannot be opened again: descriptors have run out, or the user has changed.
    kept: Option<KeptFile>,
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

pub(crate) const ANOTHER_USERS: &str = "belongs to another user";

pub(crate) fn untrusted(path: &Path, flaw: &str) -> io::Error {
    let remedy = match flaw {
        ANOTHER_USERS => "root can look at it with --all-users or --user",
        _ => "once nothing runs in it, it may be removed",
    };
    io::Error::other(format!(
        "{path:?} {flaw}; choose another group or state_dir ({remedy})"
    ))
}

fn check(file: &File, path: &Path, user: u32) -> io::Result<()> {
    let found = file.metadata()?;
    let word = |index: u64| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, 8 * index)
            .ok()
            .map(|()| u64::from_le_bytes(bytes))
    };
    let flaw = match (word(0), word(1)) {
        _ if !found.is_file() => "is not a regular file".into(),
        _ if found.uid() != user => ANOTHER_USERS.into(),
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
        let mut ledger = Self::checked(group, path, &file, os::user_id())?;
        // Its maker may not have got that far, or be of a release that has no annex.
        if let Ok(annex) = ledger.state_file()?.open_annex(false) {
            ledger.annex = Mapping::shared(&annex)?;
        }
        Ok(ledger)
    }

    fn checked(group: &str, path: PathBuf, file: &File, user: u32) -> io::Result<Ledger> {
        check(file, &path, user)?;
        let ledger = Self::map(group, path.clone(), file)?;
        if ledger.budget().and(ledger.founding_budget()).is_err() {
            return Err(untrusted(&path, "is damaged"));
        }
        Ok(ledger)
    }

    /// Enters a group of `user`'s, through what [`Ledger::open_for_guest`] gave.
    pub(crate) fn enter_as_guest(
        group: &str,
        user: u32,
        [holder, kept, annex]: [File; 3],
    ) -> io::Result<Ledger> {
        let mut ledger = Self::checked(group, PathBuf::new(), &kept, user)?;
        if annex.metadata()?.len() != size_of::<Annex>() as u64 {
            return Err(io::Error::other("its annex is truncated"));
        }
        ledger.annex = Mapping::shared(&annex)?;
        ledger.enter_through(holder, kept)?;
        Ok(ledger)
    }

    fn open_annex(&self, create: bool) -> io::Result<File> {
        let (folder, size) = (self.shard_folder(), size_of::<Annex>() as u64);
        if create {
            let _ = DirBuilder::new().mode(0o700).create(&folder);
        }
        let path = folder.join(annex::FILE_NAME);
        let file = open(&path, OpenOptions::new().write(true).create(create))?;
        let found = file.metadata()?;
        if !found.is_file() || found.uid() != os::user_id() || found.mode() & 0o022 != 0 {
            return Err(untrusted(&path, "is not this user's own file"));
        }
        if create && found.len() == 0 {
            // In this order, so that whoever finds it of full size may touch the header.
            os::allocate(&file, Annex::HEADER)?;
        }
        match found.len() {
            length if length == size => Ok(file),
            _ if create => file.set_len(size).map(|()| file),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    pub(super) fn allocate_in_annex(&self, bytes: Range<usize>) -> io::Result<()> {
        // Where it is out of reach, its pages are taken as they are touched.
        self.open_annex(false)
            .map_or(Ok(()), |file| os::allocate(&file, bytes))
    }

    pub(super) fn id(&self) -> u64 {
        key_of(
            self.path
                .file_name()
                .unwrap_or_default()
                .as_encoded_bytes()
                .iter()
                .copied(),
        )
    }

    /// Runs `work` on some opening of the file that holds no lock.
    pub(super) fn with_file<T>(&self, work: impl Fn(&File) -> T) -> io::Result<T> {
        let by_kept = self.kept.as_ref().and_then(|kept| kept.with(&work));
        by_kept.map_or_else(|| Ok(work(&self.reopen(true)?)), Ok)
    }

    fn map(group: &str, path: PathBuf, file: &File) -> io::Result<Ledger> {
        let found = file.metadata()?;
        let inode = (found.dev(), found.ino());
        let state_file = Self {
            group: group.into(),
            path,
            inode,
            presence: None,
            kept: None,
        };
        Ledger::over(Mapping::shared(file)?, Some(state_file))
    }

    pub(crate) fn group(&self) -> &str {
        &self.group
    }

    pub(crate) fn ticket(&self) -> Option<u64> {
        self.presence.as_ref().map(|(ticket, _)| *ticket)
    }

    /// Where a group keeps its annex, and a large one its shards (see `liveness`): beside its own folder, which must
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
        match self.with_file(|file| os::allocate(file, bytes.clone())) {
            // Someone removed the file. Those who have it mapped still share it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            allocated => allocated?,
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
        let file = self.state_file()?;
        self.enter_through(file.reopen(true)?, file.reopen(true)?)
    }

    /// Only someone who has entered may make it, or it could outlast the group.
    pub(crate) fn make_annex(&mut self) -> io::Result<()> {
        if size_of::<Annex>() as u64 > os::file_size_limit() {
            return Err(io::Error::other("`ulimit -f` is too low for its state"));
        }
        self.annex = Mapping::shared(&self.state_file()?.open_annex(true)?)?;
        Ok(())
    }

    /// The openings through which a process of another user can enter.
    pub fn open_for_guest(&self) -> io::Result<[File; 3]> {
        let file = self.state_file()?;
        Ok([
            file.reopen(true)?,
            file.reopen(true)?,
            file.open_annex(false)?,
        ])
    }

    fn enter_through(&mut self, holder: File, kept: File) -> io::Result<bool> {
        let ticket = FIRST_TICKET + self.state.door.add(1) % CLOSED;
        let lock = HeldByte::lock(holder, ticket)?;
        // Someone may have seen no lock a moment ago, and be about to close the group. They do so
        // only if the door word has not changed since they looked, so change it again.
        let entered = self.state.door.add(1) < CLOSED;
        if let Some(file) = &mut self.file {
            file.presence = Some((ticket, lock));
            file.kept = Some(KeptFile::new(kept)?);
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
