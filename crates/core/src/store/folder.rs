//! The `state_dir`: finding, making and removing ledgers by name, with no daemon.
//!
//! A group is the folder `<state_dir>/<name>`, holding one file with a name of its own. It is
//! built under another name and renamed into place, which succeeds only where there is no folder
//! or an empty one. So making, finding and removing a group never depends on a lock.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

use super::default_folder::{self, is_default_of};
use super::file::{self, check_owner, close_if_abandoned};
use super::open_files::{OpenLedger, is_ledger, open_ledgers};
use super::{Flaw, Result, Store, StoreError, key_of};
use crate::os;
use crate::settings::{Budget, default_state_dir};
use crate::units::check_group_name;

/// The name of the root, which each format has its own of. No group's name starts with a dot.
pub const ROOT: &str = ".root-2";
/// An empty ledger that a root's members keep alive. It has this name in every format, so that two
/// formats cannot each give a user the whole of one budget.
pub const FENCE: &str = ".root";
/// Begins the name of a nest.
pub const NEST_PREFIX: &str = ".tree-";
/// Marks a group that is still being made.
const DRAFT_PREFIX: &str = ".vramcap-draft-";
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);
/// Whoever makes a group looks at this many others, and removes those that have ended. That keeps
/// the ended ones to a small share of all, without a look at every group for each new one.
const TIDIED_BY_A_MAKER: usize = 16;
/// About two seconds in all, after which whoever has the folder's lock is taken to be stopped.
const WAITS_FOR_THE_FIRST: u32 = 36;

pub struct StateDir {
    /// As the settings have it.
    given: PathBuf,
    is_default: bool,
    /// The folder that the default stands for, once there is one.
    default: OnceLock<PathBuf>,
    /// The ledgers that were deleted under living members, each by its path within the folder, with
    /// a path in /proc that still opens it.
    deleted: OnceLock<BTreeMap<PathBuf, PathBuf>>,
    /// See [`Self::wait_for_the_first`].
    lock: OnceLock<Option<Flock<File>>>,
}

impl StateDir {
    /// Made anew for each look from outside, since files may be deleted at any time.
    pub fn new(path: &Path) -> Self {
        let user = os::outer_user_id();
        let is_default = is_default_of(user, path);
        let mut folder = Self {
            given: path.into(),
            is_default,
            default: OnceLock::new(),
            deleted: OnceLock::new(),
            lock: OnceLock::new(),
        };
        if is_default {
            folder.given = default_state_dir(user);
            folder.default =
                default_folder::find(&folder.given).map_or_else(<_>::default, <_>::from);
        }
        folder.look_for_root();
        folder
    }

    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Where the files really lie. That is settled once the folder has been [made](Self::make).
    pub fn path(&self) -> &Path {
        self.default.get().unwrap_or(&self.given)
    }

    /// False for a default folder that is yet to be made: whatever has its name is somebody else's.
    fn may_hold_files(&self) -> bool {
        !self.is_default || self.default.get().is_some()
    }

    /// Every member of any format keeps one of these two alive. So if both are here, nothing was
    /// deleted under one.
    fn look_for_root(&self) {
        let is_here = |name: &str| matches!(self.present_file(name), Ok(Some(_)));
        if is_here(ROOT) && is_here(FENCE) {
            self.deleted.get_or_init(BTreeMap::new);
        }
    }

    /// The search for deleted files looks at every process. Of many that start together, one makes
    /// it, and holds the folder's lock until it has made the root. That spares the others theirs.
    fn wait_for_the_first(&self) -> Option<Flock<File>> {
        for round in 0..WAITS_FOR_THE_FIRST {
            if self.deleted.get().is_some() {
                break;
            }
            let folder = File::open(self.path()).ok()?;
            match Flock::lock(folder, FlockArg::LockExclusiveNonblock) {
                Err((_, Errno::EWOULDBLOCK)) => sleep(Duration::from_millis(1 << round.min(6))),
                locked => return locked.ok().inspect(|_| self.look_for_root()),
            }
            self.look_for_root();
        }
        None
    }

    /// The ledgers of this folder that the user's processes have open, each with its path within it.
    fn open_ledgers(&self) -> Option<impl Iterator<Item = (PathBuf, OpenLedger)>> {
        // The kernel names files without symlinks, and the folder itself may be gone.
        let existing = self
            .path()
            .ancestors()
            .skip(self.is_default.into())
            .find(|it| it.exists())?;
        let (real, missing) = (
            existing.canonicalize().ok()?,
            self.path().strip_prefix(existing).ok()?,
        );
        let (device, user) = (existing.metadata().ok()?.dev(), os::outer_user_id());
        let within = move |open: OpenLedger| {
            let folder = open.path.parent()?.parent()?;
            let below = folder.strip_prefix(&real).ok()?;
            let is_ours =
                below == missing || is_default_of(user, &existing.join(below)) && self.is_default;
            // Another container's folder may have the same path.
            let is_ours = is_ours && open.link.metadata().ok()?.dev() == device;
            let within = open.path.strip_prefix(folder).ok()?.to_owned();
            is_ours.then_some((within, open))
        };
        let users = [os::user_id(), os::state_owner()];
        Some(open_ledgers(move |user| users.contains(&user)).filter_map(within))
    }

    fn deleted(&self) -> &BTreeMap<PathBuf, PathBuf> {
        self.deleted.get_or_init(|| {
            let all = self.open_ledgers().into_iter().flatten();
            let deleted = all.filter(|(_, open)| open.is_deleted);
            deleted.map(|(within, open)| (within, open.link)).collect()
        })
    }

    /// Makes the folder, for this user alone, unless it is there.
    pub fn make(&self) -> Result<&Path> {
        if !self.may_hold_files() {
            let made = default_folder::make(&self.given)?;
            self.default.get_or_init(|| made);
        }
        let mut builder = DirBuilder::new();
        match builder.recursive(true).mode(0o700).create(self.path()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(StoreError::NotAFolder),
            made => Ok(made.map(|()| self.path())?),
        }
    }

    /// A group's folder holds its file and nothing else, so a nested one lies beside its parent's.
    pub fn folder_of(&self, name: &str) -> PathBuf {
        self.path().join(folder_name(name))
    }

    /// Names the group in an error, and the processes that keep it in an older format.
    pub fn blame(&self, name: &str, mut error: StoreError) -> StoreError {
        if let StoreError::OlderFormat(processes) = &mut error {
            let all = self.open_ledgers().into_iter().flatten();
            let inside = all.filter(|(within, _)| within.starts_with(folder_name(name)));
            let pids: BTreeSet<u32> = inside.map(|(_, open)| open.pid).collect();
            let named = |pid| {
                let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
                Some((name.trim_end().into(), pid))
            };
            processes.extend(pids.into_iter().filter_map(named));
        }
        match name {
            ROOT | FENCE => StoreError::InStateDir(self.path().into(), error.into()),
            _ => StoreError::InGroup(name.into(), self.path().into(), error.into()),
        }
    }

    /// Enters the group, making it with `budget` if nobody is in it, and says whether it did that.
    /// The group lives at least as long as the store. No other thread may fork meanwhile.
    pub fn join(&self, name: &str, budget: &Budget) -> Result<(Store, bool)> {
        let joined = self.try_to_join(name, budget);
        joined.map_err(|error| self.blame(name, error))
    }

    /// The same with an error that is yet to be [blamed](Self::blame), which can be slow.
    pub(crate) fn try_to_join(&self, name: &str, budget: &Budget) -> Result<(Store, bool)> {
        check_name(name)?;
        self.make()?;
        self.lock.get_or_init(|| self.wait_for_the_first());
        // Each retry means that someone else made or removed the group just then.
        for _ in 0..1000 {
            let enter = |mut store: Store| Ok(store.enter(None)?.then_some(store));
            let (entered, is_new) = match self.find(name)? {
                Some(store) => (unless_gone(enter(store))?, false),
                None => (self.create(name, budget)?, true),
            };
            if let Some(store) = entered {
                return Ok((store, is_new));
            }
        }
        Err(StoreError::Contested)
    }

    /// A living group, to read or to change, with its dead members swept away.
    ///
    /// This does not keep the group alive, and removes what is left of one that has ended.
    pub fn open(&self, name: &str) -> Result<Option<Store>> {
        let found = check_name(name).and_then(|()| self.find(name));
        let found = found.map_err(|error| self.blame(name, error))?;
        if name == ROOT && found.is_none() {
            let _ = self.find(FENCE);
        }
        Ok(found.inspect(Store::sweep))
    }

    /// The names that [`Self::open`] may find a group under, each before those inside it.
    pub fn group_names(&self) -> Result<Vec<String>> {
        let mut names = self.names()?;
        // The folder may be a volume that holds other things too.
        let holds_state = |name: &str| self.files_of(name).is_ok_and(|it| !it.is_empty());
        names.retain(|name| check_group_name(name).is_ok() && holds_state(name));
        names.sort_by(|a, b| a.split('/').cmp(b.split('/')));
        names.dedup();
        Ok(names)
    }

    fn names(&self) -> Result<Vec<String>> {
        let listed = self.may_hold_files().then(|| fs::read_dir(self.path()));
        let listed = unless_gone(listed.transpose().map_err(Into::into))?;
        let listed = listed.into_iter().flatten().flatten().map(|it| it.path());
        let deleted = self.deleted().keys();
        let deleted = deleted.filter_map(|it| Some(it.parent()?.into()));
        let name = |folder: PathBuf| Some(folder.file_name()?.to_str()?.replace('%', "/"));
        Ok(listed.chain(deleted).filter_map(name).collect())
    }

    /// Removes the state of every group that has ended, or whose maker was killed halfway.
    pub fn tidy(&self) {
        self.tidy_some(usize::MAX);
    }

    fn tidy_some(&self, most: usize) {
        let (mut names, salt) = (self.names().unwrap_or_default(), os::unique_suffix());
        names.retain(|name| check_name(name).is_ok() || name.starts_with(DRAFT_PREFIX));
        names.sort_by_cached_key(|name| key_of(name.bytes().chain(salt.bytes())));
        for name in names.iter().take(most) {
            let folder = self.folder_of(name);
            let age = || folder.metadata().ok()?.modified().ok()?.elapsed().ok();
            if !name.starts_with(DRAFT_PREFIX) {
                // A flawed group is reported to whoever names it.
                let _ = self.find(name);
            } else if age() > Some(DRAFT_LIFETIME) && check_private(&folder).is_ok() {
                let _ = fs::remove_dir_all(&folder);
            }
        }
    }

    fn present_file(&self, name: &str) -> Result<Option<PathBuf>> {
        let listed = self
            .may_hold_files()
            .then(|| fs::read_dir(self.folder_of(name)));
        let listed = unless_gone(listed.transpose().map_err(Into::into))?;
        let mut paths = listed.into_iter().flatten().flatten().map(|it| it.path());
        Ok(paths.find(|path| is_ledger(path)))
    }

    /// The file that is there, or else any that were deleted, each with a path that opens it.
    fn files_of(&self, name: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        if let Some(path) = self.present_file(name)? {
            return Ok(vec![(path.clone(), path)]);
        }
        let deleted = self.deleted().iter();
        let own = deleted.filter(|(within, _)| within.starts_with(folder_name(name)));
        Ok(own
            .map(|(within, link)| (self.path().join(within), link.clone()))
            .collect())
    }

    fn find(&self, name: &str) -> Result<Option<Store>> {
        if self.may_hold_files() {
            // A folder that the user chose may be a shared volume.
            if self.is_default {
                check_private(self.path())?;
            }
            check_private(&self.folder_of(name))?;
        }
        let load = |(path, link): (PathBuf, PathBuf)| {
            let file = file::open(&link, false)?;
            match Store::load((name, &path), os::state_owner(), file.try_clone()?) {
                Ok(_) | Err(StoreError::OlderFormat(_)) if close_if_abandoned(&file, &path)? => {
                    Ok(None)
                }
                loaded => loaded.map(Some),
            }
        };
        let mut files = self.files_of(name)?.into_iter();
        files
            .find_map(|it| unless_gone(load(it)).transpose())
            .transpose()
    }

    /// None if a rival was quicker, or if we were stopped for so long that the draft was tidied away.
    fn create(&self, name: &str, budget: &Budget) -> Result<Option<Store>> {
        self.tidy_some(TIDIED_BY_A_MAKER);
        let (unique, folder) = (os::unique_suffix(), self.folder_of(name));
        let draft = self.path().join(format!("{DRAFT_PREFIX}{unique}"));
        let file_name = format!("{unique}.ledger");
        let make = || {
            os::make_private_folder(&draft)?;
            let mut store = Store::create(name, draft.join(&file_name), budget)?;
            fs::rename(&draft, &folder)?;
            store.shared_mut()?.path = folder.join(&file_name);
            Ok(Some(store))
        };
        match make().inspect_err(|_| drop(fs::remove_dir_all(&draft))) {
            Err(StoreError::Io(error)) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
                match entries.all(|entry| is_ledger(&entry.path())) {
                    true => Ok(None),
                    false => Err(StoreError::Untrusted(folder, Flaw::ForeignFiles)),
                }
            }
            made => unless_gone(made),
        }
    }
}

fn check_name(name: &str) -> Result<()> {
    let plain = name.strip_prefix(NEST_PREFIX).unwrap_or(name);
    match check_group_name(plain) {
        Err(error) if ![ROOT, FENCE].contains(&name) => Err(StoreError::Name(error)),
        _ => Ok(()),
    }
}

fn unless_gone<T>(result: Result<Option<T>>) -> Result<Option<T>> {
    match result {
        Err(StoreError::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result,
    }
}

/// A folder that is not there has no flaw.
fn check_private(folder: &Path) -> Result<()> {
    let flaw = match unless_gone(folder.symlink_metadata().map(Some).map_err(Into::into))? {
        None => return Ok(()),
        Some(found) if found.is_symlink() => Flaw::Symlink,
        Some(found) if !found.is_dir() => Flaw::NotAFolder,
        Some(found) => return check_owner(&found, folder, os::state_owner()),
    };
    Err(StoreError::Untrusted(folder.into(), flaw))
}

fn folder_name(group: &str) -> String {
    group.replace('/', "%")
}

/// Each user with each of their state folders, which is none for the default one. Any other is found
/// only while a process has a group in it. Only root sees all.
pub fn state_dirs_of_all_users() -> BTreeSet<(u32, Option<PathBuf>)> {
    let listed = |entry: fs::DirEntry| {
        let user = entry.metadata().ok().filter(fs::Metadata::is_dir)?.uid();
        is_default_of(user, &entry.path()).then_some((user, None))
    };
    // A container's own /dev/shm has the same path.
    let shared = os::shared_memory().metadata().ok().map(|it| it.dev());
    let in_use = |open: OpenLedger| {
        let (group, found) = (open.path.parent()?, open.link.metadata().ok()?);
        // A container's root may have taken the file, but not its folder.
        let (folder, user) = (
            group.parent()?,
            group.metadata().map_or(found.uid(), |it| it.uid()),
        );
        if is_default_of(
            user,
            &default_state_dir(user).with_file_name(folder.file_name()?),
        ) {
            return (Some(found.dev()) == shared).then_some((user, None));
        }
        check_group_name(&group.file_name()?.to_str()?.replace('%', "/")).ok()?;
        // Under another mount namespace, the path may stand for another folder.
        let here = open.path.metadata().ok()?;
        ((here.dev(), here.ino()) == (found.dev(), found.ino()))
            .then(|| (user, Some(folder.into())))
    };
    let entries = fs::read_dir(os::shared_memory())
        .into_iter()
        .flatten()
        .flatten();
    let in_use = open_ledgers(|_| true).filter_map(in_use);
    entries.filter_map(listed).chain(in_use).collect()
}
