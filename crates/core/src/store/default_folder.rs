//! The folder that the default `state_dir` stands for.
//!
//! It lies where anybody can make a folder, so somebody else may have taken its name. The user then
//! gets a spare one, whose name nobody can guess. All of a user's processes must come to the same
//! folder, or each would have a budget of its own.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Flaw, Result, StoreError};
use crate::os;
use crate::settings::default_state_dir;

/// These follow the usual name, and are followed by hex digits.
const SPARE: &str = ".spare-";
const DRAFT: &str = ".draft-";
const ROUNDS: u64 = 200;

fn is_marked(path: &Path, usual: &Path, mark: &str) -> bool {
    let rest = path.to_str().zip(usual.to_str());
    rest.and_then(|(path, usual)| path.strip_prefix(usual)?.strip_prefix(mark))
        .is_some_and(|digits| digits.bytes().all(|it| it.is_ascii_hexdigit()))
}

/// Whether `path` is one of the names that the default folder of `user` can have.
pub fn is_default_of(user: u32, path: &Path) -> bool {
    let usual = default_state_dir(user);
    path == usual || is_marked(path, &usual, SPARE)
}

fn is_own(folder: &Path) -> bool {
    let found = folder.symlink_metadata();
    found.is_ok_and(|it| it.is_dir() && it.uid() == os::state_owner())
}

fn own_with_mark(usual: &Path, mark: &str) -> impl Iterator<Item = PathBuf> {
    let entries = usual.parent().and_then(|it| fs::read_dir(it).ok());
    let paths = entries.into_iter().flatten().flatten().map(|it| it.path());
    paths.filter(move |it| is_marked(it, usual, mark) && is_own(it))
}

/// None if it has not been made. A spare one stays in use when the usual name is given back.
pub fn find(usual: &Path) -> Option<PathBuf> {
    let spare = own_with_mark(usual, SPARE).min();
    spare.or_else(|| is_own(usual).then(|| usual.into()))
}

/// Finds the folder, or makes it.
///
/// A maker shows a draft first, then removes all other drafts, and looks for the folder once more
/// before it renames its own. So of two makers, one loses its draft or finds the other's folder.
pub fn make(usual: &Path) -> Result<PathBuf> {
    let unique = |mark| PathBuf::from(format!("{}{mark}{}", usual.display(), os::unique_suffix()));
    for round in 1..=ROUNDS {
        if let Some(found) = find(usual) {
            return Ok(found);
        }
        let (draft, destination) = match usual.symlink_metadata() {
            Err(_) => (unique(DRAFT), usual.into()),
            Ok(taken) => {
                check_is_not_mounted(usual, &taken)?;
                (unique(DRAFT), unique(SPARE))
            }
        };
        os::make_private_folder(&draft)?;
        for rival in own_with_mark(usual, DRAFT).filter(|it| *it != draft) {
            let _ = fs::remove_dir(rival);
        }
        let renamed = match find(usual) {
            Some(_) => Err(io::Error::from(ErrorKind::AlreadyExists)),
            None => fs::rename(&draft, destination),
        };
        if renamed.is_err() {
            let _ = fs::remove_dir(&draft);
            // Rivals that keep in step would remove each other's drafts for ever.
            std::thread::sleep(Duration::from_micros(os::unique_number() % (round * 200)));
        }
    }
    Err(StoreError::Contested)
}

/// A folder that is mounted into a container is all that it shares with the processes outside. They
/// would never see a spare one beside it.
fn check_is_not_mounted(usual: &Path, found: &fs::Metadata) -> Result<()> {
    let around = usual.parent().unwrap_or(usual).metadata()?;
    match found.dev() != around.dev() && found.uid() != os::state_owner() {
        true => Err(StoreError::Untrusted(usual.into(), Flaw::AnotherUsers)),
        false => Ok(()),
    }
}
