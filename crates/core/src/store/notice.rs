//! A notice's file: the part of a root that the whole machine can read.
//!
//! It has a page for each of the root's cards, and in each page a row for each of the root's slots.
//! Its writers map it, and each holds a lock on its ticket's byte. A reader maps none of it, since
//! the owner could cut the file short, and takes whatever it cannot read for nothing.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering, fence};

use bytemuck::Zeroable;

use super::layout::{MAX_CARDS, MAX_MEMBERS};
use super::{ORDERING, Word, key_of, record};
use crate::os::{self, HeldByte, Mapping};

/// The root's id follows, in hex. A change to the layout below needs another prefix.
const PREFIX: &str = "vramcap-notice-2-";
const MAGIC: u64 = u64::from_le_bytes(*b"notice\0\0");
/// No more are read, so that a flood of files cannot stall every program on the machine.
const MOST_NOTICES: usize = 256;
const ROW_WORDS: usize = 32;
/// A row that changes between each two of this many reads is taken as it last was.
const MOST_READS: usize = 8;

/// What is in a row is known to its owner alone. All zeroes is an empty one.
pub type Row = [u64; ROW_WORDS];
type StoredRow = [Word; ROW_WORDS];

record! {
    struct Layout {
        magic: Word,
        /// When a `run` last brought every row up to date.
        tended_us: Word,
        /// The owner, for a reader in a user namespace that has no number for them.
        user: Word,
        /// That of each page's card; 0 for a page that is not in use.
        keys: [Word; MAX_CARDS],
        pages: [Page; MAX_CARDS],
    }
}

record! {
    pub struct Page {
        /// No row from this index on has ever been used.
        pub rows_used: Word,
        pub card: StoredRow,
        pub members: [StoredRow; MAX_MEMBERS],
        pub entries: [StoredRow; MAX_MEMBERS],
    }
}

fn page_offset(index: usize) -> usize {
    offset_of!(Layout, pages) + index * size_of::<Page>()
}

fn identity(found: &Metadata) -> u64 {
    key_of([found.dev(), found.ino()].map(u64::to_le_bytes).concat())
}

fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    os::above_stdio(options.read(true).custom_flags(flags).open(path)?)
}

fn open_to_write(path: &Path) -> io::Result<File> {
    open(path, OpenOptions::new().write(true))
}

/// The notice of this process's own root.
pub struct Notice {
    path: PathBuf,
    layout: Mapping<Layout>,
    /// Tells the file from an earlier or a later one of its name, and from another container's.
    pub identity: u64,
    _alive: HeldByte,
}

impl Notice {
    /// Makes the file unless it is there, and shows that the member with this ticket is alive.
    pub fn join(root: u64, ticket: u64) -> io::Result<Self> {
        // The kernel would answer with SIGXFSZ, and so kill the program.
        if size_of::<Layout>() as u64 > os::file_size_limit() {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let path = os::shared_memory().join(format!("{PREFIX}{root:016x}"));
        // With `fs.protected_regular`, a container's root cannot open the user's file with O_CREAT.
        let file = match open(
            &path,
            OpenOptions::new().write(true).create_new(true).mode(0o600),
        ) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => open_to_write(&path)?,
            made => made.and_then(|it| os::give_to_state_owner(&it).map(|()| it))?,
        };
        let found = file.metadata()?;
        if !found.is_file() || found.uid() != os::state_owner() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let alive = HeldByte::lock(open_to_write(&path)?, ticket)?;
        os::allocate(&file, 0..page_offset(0))?;
        file.set_len(size_of::<Layout>() as u64)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        let notice = Self {
            path,
            layout: Mapping::shared(&file, None)?,
            identity: identity(&found),
            _alive: alive,
        };
        notice.layout.user.set(os::outer_user_id().into());
        notice.layout.magic.set(MAGIC);
        // Until we had the lock, it could be taken for one that had ended.
        let is_there = notice.is_there();
        is_there.then_some(notice).ok_or(ErrorKind::NotFound.into())
    }

    /// False once it has been deleted, as at a logout, or cut short.
    pub fn is_there(&self) -> bool {
        let is_whole = |it: &Metadata| it.len() == size_of::<Layout>() as u64;
        let found = self.path.symlink_metadata();
        found.is_ok_and(|it| identity(&it) == self.identity && is_whole(&it))
    }

    pub fn tended_us(&self) -> &Word {
        &self.layout.tended_us
    }

    /// The page of the card that has this index in the root, and this key.
    pub fn page(&self, index: usize, key: u64) -> io::Result<&Page> {
        if self.layout.keys[index].get() != key {
            let file = open_to_write(&self.path)?;
            if identity(&file.metadata()?) != self.identity {
                return Err(ErrorKind::NotFound.into());
            }
            os::allocate(&file, page_offset(index)..page_offset(index + 1))?;
            self.layout.keys[index].set(key);
        }
        Ok(&self.layout.pages[index])
    }
}

/// A notice that some process was keeping alive when the list was made.
pub struct ListedNotice {
    path: PathBuf,
    /// The id of its root.
    pub root: u64,
    /// The file's owner, which is all about it that can be trusted. None for this process's user.
    pub owner: Option<u32>,
    keys: [u64; MAX_CARDS],
}

impl ListedNotice {
    /// All but that of the root `except`. This user's own that have ended are removed.
    pub fn all(except: Option<u64>) -> io::Result<Vec<Self>> {
        let named = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let root = u64::from_str_radix(name.to_str()?.strip_prefix(PREFIX)?, 16).ok()?;
            let is_a_file = entry.file_type().is_ok_and(|it| it.is_file());
            (is_a_file && Some(root) != except).then(|| (entry.path(), root))
        };
        let found = fs::read_dir(os::shared_memory())?
            .flatten()
            .filter_map(named);
        let found: Vec<_> = found.take(MOST_NOTICES).collect();
        Ok(found.into_iter().filter_map(Self::examine).collect())
    }

    fn examine((path, root): (PathBuf, u64)) -> Option<Self> {
        let file = open(&path, &mut OpenOptions::new()).ok()?;
        let found = file.metadata().ok()?;
        if !os::is_write_locked(&file, 0, 0) {
            if found.uid() == os::state_owner() {
                let _ = remove_if_ended(&path);
            }
            return None;
        }
        let [magic, _, user, keys @ ..]: [u64; 3 + MAX_CARDS] = read(&file, 0)?;
        let is_sound = magic == MAGIC && found.len() == size_of::<Layout>() as u64;
        let is_owners_alone = found.is_file() && found.mode() & 0o022 == 0;
        (is_sound && is_owners_alone).then_some(Self {
            path,
            root,
            owner: match found.uid() {
                owner if os::is_outer_user(owner) => None,
                os::UNMAPPED_USER if os::is_in_a_user_namespace() => Some(user as u32),
                owner => Some(owner),
            },
            keys,
        })
    }

    /// The keys of its cards.
    pub fn cards(&self) -> impl Iterator<Item = u64> {
        self.keys.into_iter().filter(|key| *key != 0)
    }

    /// None if it has no page for the card with this key.
    pub fn open(&self, key: u64) -> Option<OpenPage> {
        let start = page_offset(self.keys.iter().position(|it| *it == key)?);
        let file = open(&self.path, &mut OpenOptions::new()).ok()?;
        let [rows_used, card @ ..]: [u64; 1 + ROW_WORDS] = read(&file, start)?;
        let rows_used = usize::try_from(rows_used).ok();
        Some(OpenPage {
            file,
            start,
            rows_used: rows_used.filter(|it| *it <= MAX_MEMBERS)?,
            card,
        })
    }
}

/// Removes this user's notices that nobody keeps alive.
pub fn tidy_notices() {
    let _ = ListedNotice::all(None);
}

/// The lock keeps a newcomer from joining between our look and the removal.
fn remove_if_ended(path: &Path) -> io::Result<()> {
    let file = open_to_write(path)?;
    os::try_lock_all(&file)?;
    match identity(&file.metadata()?) == identity(&path.symlink_metadata()?) {
        true => fs::remove_file(path),
        false => Ok(()),
    }
}

/// Rows as each stood at some moment after all that this thread has written. The model checker brings
/// its own `fence`.
///
/// The kernel copies a file with plain loads, in any order. On aarch64 those may even come before our
/// own claim is out, and then two rivals miss each other: the fence prevents that. And bytes that move
/// from one word of a row to another could be missed in both, so a row counts once two reads agree.
pub fn read_steadily<T: PartialEq>(
    fence: impl Fn(Ordering),
    read: impl Fn() -> Option<Vec<T>>,
) -> Option<Vec<T>> {
    let read = || {
        fence(ORDERING);
        read()
    };
    let mut rows = read()?;
    let mut is_steady = vec![false; rows.len()];
    for _ in 1..MOST_READS {
        if is_steady.iter().all(|it| *it) {
            break;
        }
        for ((row, is_steady), again) in rows.iter_mut().zip(&mut is_steady).zip(read()?) {
            if !*is_steady {
                *is_steady = *row == again;
                *row = again;
            }
        }
    }
    Some(rows)
}

/// For words that each mean something alone.
fn read<const WORDS: usize>(file: &File, offset: usize) -> Option<[u64; WORDS]> {
    let mut words = [0; WORDS];
    fence(ORDERING);
    let read = file.read_exact_at(bytemuck::bytes_of_mut(&mut words), offset as u64);
    read.ok().map(|()| words)
}

/// One page of another root's notice.
pub struct OpenPage {
    file: File,
    start: usize,
    rows_used: usize,
    pub card: Row,
}

impl OpenPage {
    fn table(&self, offset: usize) -> Vec<Row> {
        let read = || {
            let mut rows = vec![Row::zeroed(); self.rows_used];
            let (bytes, offset) = (bytemuck::cast_slice_mut(&mut rows), self.start + offset);
            self.file.read_exact_at(bytes, offset as u64).ok()?;
            Some(rows)
        };
        read_steadily(fence, read).unwrap_or_default()
    }

    pub fn members(&self) -> Vec<Row> {
        self.table(offset_of!(Page, members))
    }

    pub fn entries(&self) -> Vec<Row> {
        self.table(offset_of!(Page, entries))
    }

    pub fn is_alive(&self, ticket: u64) -> bool {
        os::is_write_locked(&self.file, ticket, 1)
    }
}
