//! How a user who has a reserve tells the others how much of it is in use.
//!
//! No user can open another's ledgers. So each of their processes also keeps its use in a small file
//! that all can read, and locks that for as long as it lives. A reader maps none of it, and takes a
//! missing or damaged notice for no use, so that at worst it leaves too much free.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::layout::{MAX_CARDS, MAX_MEMBERS};
use super::{Word, card_key};
use crate::os::{self, HeldByte, Mapping};
use crate::units::Identity;

/// Each card's key, and the bytes held there. A change to this needs a folder of a new name.
type Uses = [[Word; 2]; MAX_CARDS];

pub struct Notice {
    uses: Mapping<Uses>,
    _alive: HeldByte,
}

fn folder_of(user: u32) -> PathBuf {
    format!("/dev/shm/vramcap-use-{user}").into()
}

fn notices_of(user: u32) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder_of(user)).into_iter().flatten();
    let paths = entries.flatten().take(MAX_MEMBERS).map(|it| it.path());
    paths.filter(|it| it.extension().is_none())
}

fn open_if_alive(path: &Path, user: u32) -> Option<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut options = OpenOptions::new();
    let file = options.read(true).custom_flags(flags).open(path).ok()?;
    let found = file.metadata().ok()?;
    let is_theirs = found.is_file() && found.uid() == user;
    (is_theirs && os::is_write_locked(&file, 0)).then_some(file)
}

impl Notice {
    pub(crate) fn post() -> io::Result<Self> {
        let (user, folder) = (os::outer_user_id(), folder_of(os::outer_user_id()));
        let _ = fs::create_dir(&folder);
        let found = folder.symlink_metadata()?;
        if !found.is_dir() || found.uid() != os::user_id() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        for ended in notices_of(user).filter(|it| open_if_alive(it, os::user_id()).is_none()) {
            let _ = fs::remove_file(ended);
        }
        // Under another name until it is locked, or it would be taken for one that has ended.
        let path = folder.join(os::unique_suffix());
        let draft = path.with_extension("draft");
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(0o600);
        let file = options.clone().create_new(true).open(&draft)?;
        os::allocate(&file, 0..size_of::<Uses>())?;
        let alive = HeldByte::lock(options.open(&draft)?, 0)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        fs::rename(draft, path)?;
        Ok(Self {
            uses: Mapping::shared(&file, None)?,
            _alive: alive,
        })
    }

    /// `index` tells the process's cards apart.
    pub(crate) fn shift(&self, index: usize, card_key: u64, by: i64) {
        let [key, bytes] = &self.uses[index];
        key.set(card_key);
        bytes.shift(by);
    }

    /// What that user's living processes say that they hold on the card.
    pub(crate) fn use_by(user: u32, card: &Identity) -> u64 {
        let (key, mut uses) = (card_key(card).to_le_bytes(), [[[0; 8]; 2]; MAX_CARDS]);
        let read = |path: PathBuf| {
            let buffer = uses.as_flattened_mut().as_flattened_mut();
            open_if_alive(&path, user)?.read_exact_at(buffer, 0).ok()?;
            uses.iter()
                .find(|it| it[0] == key)
                .map(|it| u64::from_le_bytes(it[1]))
        };
        notices_of(user)
            .filter_map(read)
            .fold(0, u64::saturating_add)
    }
}
