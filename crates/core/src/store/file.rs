//! A shared ledger's file: checked before it is trusted, and entered and closed without waiting.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::layout::{FILE_SIZE, FORMAT_VERSION, LEDGER_BLOCK, MAGIC};
use super::{Flaw, Result, Store, StoreError, StoredBudget, Word, key_of, record};
use crate::os::{self, HeldByte, KeptFile, Mapping};
use crate::settings::Budget;
use crate::units::Human;

/// Set in the count of tickets once nobody may enter any more.
const CLOSED: u64 = 1 << 62;
/// Keeps two changes of the budget apart. Tickets lock the bytes after it.
const EDITING_BYTE: u64 = 0;
const FIRST_TICKET: u64 = 1;
/// The mode of a ledger that is [kept](keep_past_logouts). Only its folder, which is private, keeps
/// other users out. The sticky bit means nothing on a file, and marks this as intended.
const KEPT: u32 = 0o1666;

record! {
    /// How a file of any format begins. With the tickets' locks, that is enough for one version to
    /// tell whether another's ledger is in use, and to remove it if it is not.
    pub(super) struct Preamble {
        magic: Word,
        version: Word,
        /// Counts out tickets until the ledger is closed.
        tickets: Word,
    }
}

/// Holds the shards. It lies beside the group's own folder, which can be removed and replaced in
/// one step only if it holds nothing but the ledger.
pub(super) fn shard_folder(ledger: &Path) -> PathBuf {
    let mut name = OsString::from(".locks-");
    name.push(ledger.file_stem().unwrap_or_default());
    ledger.parent().unwrap_or(ledger).with_file_name(name)
}

pub(super) fn open(path: &Path, create: bool) -> Result<File> {
    // The links in /proc lead to files that are open already.
    let follows = path.starts_with("/proc");
    let flags = libc::O_NONBLOCK | if follows { 0 } else { libc::O_NOFOLLOW };
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(create);
    match options.mode(0o600).custom_flags(flags).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
            Err(StoreError::Untrusted(path.into(), Flaw::Symlink))
        }
        Ok(file) if create => Ok(os::give_to_state_owner(&file).and(os::above_stdio(file))?),
        opened => Ok(os::above_stdio(opened?)?),
    }
}

pub(super) fn check_owner(found: &Metadata, path: &Path, user: u32) -> Result<()> {
    let flaw = match () {
        () if found.uid() != user => Flaw::AnotherUsers,
        () if found.mode() & 0o022 != 0 => Flaw::OpenToOthers,
        () => return Ok(()),
    };
    Err(StoreError::Untrusted(path.into(), flaw))
}

fn check(file: &File, path: &Path, user: u32) -> Result<()> {
    let (found, mut words) = (file.metadata()?, [[0; 8]; 3]);
    let has_preamble = file.read_exact_at(words.as_flattened_mut(), 0).is_ok();
    let flaw = match words.map(u64::from_le_bytes) {
        _ if !found.is_file() => Flaw::NotAFile,
        _ if !has_preamble => Flaw::Truncated,
        [magic, ..] if magic != MAGIC => Flaw::Damaged,
        [_, 1..FORMAT_VERSION, _] => {
            check_owner(&found, path, user)?;
            return Err(StoreError::OlderFormat(Vec::new()));
        }
        [_, version, _] if version != FORMAT_VERSION => Flaw::Version(version),
        _ if found.len() != FILE_SIZE as u64 => Flaw::Truncated,
        _ if found.mode() & KEPT == KEPT => return Ok(()),
        _ => return check_owner(&found, path, user),
    };
    Err(StoreError::Untrusted(path.into(), flaw))
}

/// At a logout systemd deletes the user's files, and their next job could not find this one again in
/// the descriptors of a container's root. So that root takes the file for its own.
fn keep_past_logouts(file: &File, path: &Path) -> io::Result<()> {
    if os::state_owner() == os::user_id() || !path.starts_with(os::HOSTS_SHARED_MEMORY) {
        return Ok(());
    }
    file.set_permissions(Permissions::from_mode(KEPT))?;
    fchown(file, Some(os::user_id()), None)
}

/// Removes the ledger that `file` is an opening of, if nobody is in it, and says whether it is gone.
pub(super) fn close_if_abandoned(file: &File, path: &Path) -> io::Result<bool> {
    let preamble = Mapping::<Preamble>::shared(file, None)?;
    loop {
        let count = preamble.tickets.get();
        if count < CLOSED && os::is_locked(file, FIRST_TICKET, 0) {
            return Ok(false);
        }
        if count >= CLOSED || preamble.tickets.compare_and_swap(count, CLOSED) {
            break;
        }
    }
    // The file's name is unique, and only an empty folder can be removed, so neither step
    // can hit a successor however late it comes.
    let _ = fs::remove_dir_all(shard_folder(path));
    fs::remove_file(path)?;
    let _ = path.parent().map(fs::remove_dir);
    Ok(true)
}

pub(super) struct LedgerFile {
    pub name: String,
    pub path: PathBuf,
    /// It stays open, since a path is of no use once descriptors have run out, the user has
    /// changed, or somebody has deleted it.
    kept: KeptFile,
    /// Our ticket, and the lock on its byte that shows us to be alive.
    presence: Option<(u64, HeldByte)>,
}

impl LedgerFile {
    pub fn ticket(&self) -> Option<u64> {
        self.presence.as_ref().map(|(ticket, _)| *ticket)
    }

    /// A new opening of the very same file.
    pub fn reopen(&self) -> io::Result<File> {
        let kept = &self.kept;
        let by = |path: &Path| open(path, false).ok().filter(|it| kept.is_same_file_as(it));
        let file = by(&self.path).or_else(|| kept.get().and_then(|_| by(&kept.path())));
        file.ok_or(ErrorKind::NotFound.into())
    }

    /// Runs `work` on some opening of the file that holds no lock, if there can be one.
    pub fn with<T>(&self, work: impl FnOnce(&File) -> T) -> Option<T> {
        match self.kept.get() {
            Some(file) => Some(work(file)),
            None => Some(work(&self.reopen().ok()?)),
        }
    }
}

impl Store {
    /// Makes a new file at `path`, and enters it.
    pub(super) fn create(name: &str, path: PathBuf, budget: &Budget) -> Result<Self> {
        // The kernel would answer with SIGXFSZ, and so kill the program.
        if FILE_SIZE as u64 > os::file_size_limit() {
            return Err(StoreError::FileSizeLimit(Human(FILE_SIZE as u64)));
        }
        let file = open(&path, true)?;
        check_owner(&file.metadata()?, &path, os::state_owner())?;
        os::allocate(&file, LEDGER_BLOCK.bytes(0))?;
        file.set_len(FILE_SIZE as u64)?;
        let mut store = Self::map(name, &path, file)?;
        store.initialise(budget)?;
        store.preamble().version.set(FORMAT_VERSION);
        store.preamble().magic.set(MAGIC);
        store.enter(None)?;
        Ok(store)
    }

    /// `file` is `user`'s ledger at `path`.
    pub(super) fn load((name, path): (&str, &Path), user: u32, file: File) -> Result<Self> {
        check(&file, path, user)?;
        let store = Self::map(name, path, file)?;
        let budget = StoredBudget::of(&store);
        match budget.in_force().and(budget.founding()) {
            Ok(_) => Ok(store),
            Err(_) => Err(StoreError::Untrusted(path.into(), Flaw::Damaged)),
        }
    }

    fn map(name: &str, path: &Path, file: File) -> io::Result<Self> {
        let file_name = path.file_name().unwrap_or_default().as_encoded_bytes();
        Ok(Self {
            memory: Mapping::shared(&file, None)?,
            id: key_of(file_name.iter().copied()),
            file: Some(Box::new(LedgerFile {
                name: name.into(),
                path: path.into(),
                kept: KeptFile::new(file)?,
                presence: None,
            })),
        })
    }

    pub(super) fn shared(&self) -> io::Result<&LedgerFile> {
        self.file.as_deref().ok_or(ErrorKind::NotFound.into())
    }

    pub(super) fn shared_mut(&mut self) -> io::Result<&mut LedgerFile> {
        self.file.as_deref_mut().ok_or(ErrorKind::NotFound.into())
    }

    /// Keeps the group alive for as long as this store is. False if it was closed first.
    ///
    /// `holder` is an opening of the file for the lock, from a caller that cannot make one.
    pub(super) fn enter(&mut self, holder: Option<File>) -> io::Result<bool> {
        let holder = holder.map_or_else(|| self.shared()?.reopen(), Ok)?;
        let _ = keep_past_logouts(&holder, &self.shared()?.path);
        let ticket = FIRST_TICKET + self.preamble().tickets.add(1) % CLOSED;
        self.shared_mut()?.presence = Some((ticket, HeldByte::lock(holder, ticket)?));
        // Someone may have seen no lock a moment ago, and be about to close the group. They do so
        // only if the count has not changed since they looked, so change it again.
        Ok(self.preamble().tickets.add(1) < CLOSED)
    }

    /// Keeps others from changing the budget, for as long as the result lives.
    pub(super) fn lock_for_editing(&self) -> Result<File> {
        let editor = self.shared()?.reopen()?;
        for _ in 0..500 {
            if os::try_lock_byte(&editor, EDITING_BYTE).is_ok() {
                return Ok(editor);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(StoreError::Busy)
    }
}
