//! Groups: one ledger in a file that its members map, with no daemon.
//!
//! A group is the folder `<state_dir>/<name>`, holding one file with a name of its own. It is
//! built under another name and renamed into place, which succeeds only where there is no folder
//! or an empty one. So making, finding and removing a group never waits for a lock.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::budget::Budget;
use crate::ledger::Ledger;
use crate::ledger::state_file::{ANOTHER_USERS, StateFile, untrusted};
use crate::ledger::tree::MAX_DEPTH;
use crate::os;

const MAX_NAME_BYTES: usize = 128;
/// Marks a group that is still being made. No group's name starts with a dot.
const DRAFT_PREFIX: &str = ".vramcap-draft-";
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);

/// The ledger of all of a user's processes. It has no name that a group could have.
pub const ROOT: &str = ".root";
/// Begins the name of a ledger that only watches a nested run's process tree.
pub const TREE_PREFIX: &str = ".tree-";

pub fn default_state_dir() -> PathBuf {
    default_state_dir_of(os::outer_user_id())
}

pub fn default_state_dir_of(user: u32) -> PathBuf {
    format!("/dev/shm/vramcap-{user}").into()
}

pub fn check_name(name: &str) -> Result<&str, String> {
    let allowed = |c: char| c.is_alphanumeric() || "._-@:+".contains(c);
    let is_fine =
        |part: &str| !part.is_empty() && part.chars().all(allowed) && !part.starts_with(['.', '-']);
    if name.len() > MAX_NAME_BYTES || !name.split('/').all(is_fine) {
        return Err(format!(
            "a group's name is up to {MAX_NAME_BYTES} bytes of letters, digits and . _ - @ : +, \
             with one / between a group and the one inside it, and no part starts with . or -"
        ));
    }
    if name.split('/').count() > MAX_DEPTH {
        return Err(format!("groups nest at most {MAX_DEPTH} deep"));
    }
    Ok(name)
}

/// `a/b/c`, `a/b` and `a`.
pub fn lineage(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.rsplit_once('/')?.0))
}

/// A group's folder holds its file and nothing else, so a nested one lies beside its parent's.
pub fn folder(state_dir: &Path, name: &str) -> PathBuf {
    state_dir.join(name.replace('/', "%"))
}

fn is_hidden(name: &str) -> bool {
    name == ROOT
        || name
            .strip_prefix(TREE_PREFIX)
            .is_some_and(|rest| check_name(rest).is_ok())
}

fn check_any_name(name: &str) -> io::Result<()> {
    let checked = if is_hidden(name) {
        Ok(name)
    } else {
        check_name(name)
    };
    checked.map(drop).map_err(io::Error::other)
}

/// Hex digits that no other process will come up with, even in another PID namespace.
pub fn unique_suffix() -> String {
    format!(
        "{:016x}",
        RandomState::new().hash_one((os::now_us(), std::process::id()))
    )
}

/// Names the group in an error.
pub fn in_group(name: &str, state_dir: &Path, error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("group {name:?} in state_dir {state_dir:?}: {error}"),
    )
}

/// Makes the folder, for this user alone, unless it is there.
pub fn make_state_dir(state_dir: &Path) -> io::Result<()> {
    match DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(state_dir)
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(io::Error::other("that is not a folder"))
        }
        made => made,
    }
}

/// Enters the group, making it with `budget` if nobody is in it, and says whether it did that. The
/// group lives at least as long as the ledger. The caller keeps other threads from forking meanwhile.
pub fn join(state_dir: &Path, name: &str, budget: &Budget) -> io::Result<(Ledger, bool)> {
    let attempt = || {
        check_any_name(name)?;
        make_state_dir(state_dir)?;
        // Each retry means that someone else made or removed the group just then.
        for _ in 0..1000 {
            let (entered, is_new) = match find(state_dir, name)? {
                Some(ledger) => (enter(ledger)?, false),
                None => (create(state_dir, name, budget)?, true),
            };
            if let Some(mut ledger) = entered {
                return ledger.make_annex().map(|()| (ledger, is_new));
            }
        }
        Err(io::Error::other("it keeps being replaced"))
    };
    attempt().map_err(|error| in_group(name, state_dir, &error))
}

/// Enters the group only if it is living.
pub fn join_living(state_dir: &Path, name: &str) -> io::Result<Option<Ledger>> {
    let entered = open(state_dir, name)?.map(enter).transpose()?.flatten();
    entered
        .map(|mut it| it.make_annex().map(|()| it))
        .transpose()
}

fn enter(mut ledger: Ledger) -> io::Result<Option<Ledger>> {
    Ok(unless_gone(ledger.enter())?
        .unwrap_or(false)
        .then_some(ledger))
}

/// A living group, to read or to change, with its dead members swept away.
///
/// This does not keep the group alive, and removes what is left of one that has ended.
pub fn open(state_dir: &Path, name: &str) -> io::Result<Option<Ledger>> {
    let found = check_any_name(name).and_then(|()| find(state_dir, name));
    Ok(found
        .map_err(|error| in_group(name, state_dir, &error))?
        .inspect(Ledger::sweep))
}

/// The names in `state_dir` that [`open`] may find a group under, each before those inside it.
pub fn names(state_dir: &Path) -> io::Result<Vec<String>> {
    let mut names = all_names(state_dir)?;
    names.retain(|name| !is_hidden(name));
    Ok(names)
}

fn all_names(state_dir: &Path) -> io::Result<Vec<String>> {
    let entries = unless_gone(fs::read_dir(state_dir)).map_err(|error| {
        io::Error::new(error.kind(), format!("state_dir {state_dir:?}: {error}"))
    })?;
    let names = entries
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .map(|name| name.replace('%', "/"));
    // The folder may be a volume that holds other things too.
    let holds_state = |name: &str| matches!(state_file_in(&folder(state_dir, name)), Ok(Some(_)));
    let mut names: Vec<String> = names
        .filter(|name| check_any_name(name).is_ok() && holds_state(name))
        .collect();
    names.sort_by(|a, b| a.split('/').cmp(b.split('/')));
    Ok(names)
}

/// Removes the state of every group that has ended, or whose maker was killed halfway.
pub fn tidy(state_dir: &Path) {
    for name in all_names(state_dir).unwrap_or_default() {
        // A flawed group is reported to whoever names it.
        let _ = find(state_dir, &name);
    }
    for entry in fs::read_dir(state_dir).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(DRAFT_PREFIX.as_bytes())
            && age().is_some_and(|age| age > DRAFT_LIFETIME)
            && check_private(&entry.path()).is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn check_private(folder: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(folder)?;
    let flaw = match () {
        () if found.is_symlink() => "is a symlink",
        () if !found.is_dir() => "is not a group's folder",
        () if found.uid() != os::user_id() => ANOTHER_USERS,
        () if found.mode() & 0o022 != 0 => "can be written by other users",
        () => return Ok(()),
    };
    Err(untrusted(folder, flaw))
}

fn state_file_in(folder: &Path) -> io::Result<Option<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    Ok(paths.find(|path| {
        path.extension()
            .is_some_and(|extension| extension == "ledger")
    }))
}

fn find(state_dir: &Path, name: &str) -> io::Result<Option<Ledger>> {
    let look = || {
        // Anyone can plant the default folder; one that the user chose may be a shared volume.
        if state_dir.starts_with("/dev/shm") && state_dir == default_state_dir() {
            check_private(state_dir)?;
        }
        let folder = folder(state_dir, name);
        check_private(&folder)?;
        let Some(path) = state_file_in(&folder)? else {
            return Ok(None);
        };
        let ledger = StateFile::load(name, path)?;
        Ok((!ledger.close_if_abandoned()?).then_some(ledger))
    };
    unless_gone(look()).map(Option::flatten)
}

/// None if a rival was quicker, or if we were stopped for so long that the draft was tidied away.
fn create(state_dir: &Path, name: &str, budget: &Budget) -> io::Result<Option<Ledger>> {
    let unique = unique_suffix();
    let (draft, folder) = (
        state_dir.join(format!("{DRAFT_PREFIX}{unique}")),
        folder(state_dir, name),
    );
    DirBuilder::new().mode(0o700).create(&draft)?;
    let made = StateFile::create(name, draft.join(format!("{unique}.ledger")), budget).and_then(
        |mut ledger| {
            fs::rename(&draft, &folder)?;
            ledger.moved_to(&folder);
            Ok(ledger)
        },
    );
    let error = match made {
        Ok(ledger) => return Ok(Some(ledger)),
        Err(error) => error,
    };
    let _ = fs::remove_dir_all(&draft);
    if !matches!(
        error.kind(),
        ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::NotFound
    ) {
        return Err(error);
    }
    let is_foreign =
        |entry: fs::DirEntry| entry.path().extension().is_none_or(|end| end != "ledger");
    if fs::read_dir(&folder)
        .into_iter()
        .flatten()
        .flatten()
        .any(is_foreign)
    {
        return Err(untrusted(&folder, "holds files that are not vramcap's"));
    }
    Ok(None)
}
