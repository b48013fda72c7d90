//! The embedded libraries, written out where the loader can find them.
//!
//! The folder is named for its contents, so a path once printed keeps working after an upgrade.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::NamedTempFile;
use vramcap_core::os;

use super::embedded::embedded;

pub const PRELOAD_NAME: &str = "libvramcap.so";
const NVIDIAS: [&str; 3] = ["libcuda.so", "libcudart", "libnvidia-ml.so"];

/// How the files of the simulated runtime's fronts begin. A name like NVIDIA's would make PyTorch
/// load the real libraries by path, and the shims prefer a copy that a wheel has renamed.
const FRONT_PREFIX: &str = "vramcap-sim-";
/// It begins like those, so that a nested run keeps or replaces it with them.
const MACHINE_NAME: &str = "vramcap-sim-machine.so";

pub const HOOK_FOLDER: &str = "vramcap-python-hook";

/// What matters most in the folder that the libraries go to.
#[derive(Clone, Copy, PartialEq)]
pub enum Wish {
    Lasting,
    /// Root's command may change user, and the loader skips a preload that it cannot read.
    Reachable,
    /// Both: a service outlives every cleaning of /var/tmp, and may be another user's.
    Service,
    /// Root's own, as every program on the machine will load it.
    Listed,
}

/// Every user can read these, and a service that is kept out of the homes too.
const MACHINES_FOLDERS: [&str; 2] = ["/usr/local/lib/vramcap", "/var/lib/vramcap"];

/// The path of `libvramcap.so`, which has been seen to load: the loader would only warn.
pub fn preload(wish: Wish) -> Result<PathBuf> {
    in_first_usable_folder(wish, |folder| {
        let path = folder.join(PRELOAD_NAME);
        write_unless_there(&path, embedded().preload)?;
        // SAFETY: when it is loaded, the library only reads the environment.
        unsafe { libloading::Library::new(&path) }?;
        Ok(path)
    })
}

/// A folder for `LD_LIBRARY_PATH` that holds the simulated driver and NVML.
pub fn simulated_card(wsl: bool) -> Result<PathBuf> {
    in_first_usable_folder(Wish::Reachable, |folder| {
        let folder = folder.join(if wsl { "sim-wsl" } else { "sim" });
        make_folder(&folder)?;
        write_unless_there(&folder.join("libnvidia-ml.so.1"), embedded().nvml)?;
        write_unless_there(
            &folder.join("libcuda.so.1"),
            if wsl {
                embedded().wsl_loader
            } else {
                embedded().driver
            },
        )?;
        link(&folder, "libnvidia-ml.so")?;
        if wsl {
            write_unless_there(&folder.join("libcuda.so.1.1"), embedded().driver)?;
            // On WSL this is a second copy, which loads under a handle of its own.
            write_unless_there(&folder.join("libcuda.so"), embedded().wsl_loader)?;
        } else {
            link(&folder, "libcuda.so")?;
        }
        Ok(folder)
    })
}

/// The simulated runtime and cuBLAS, for `LD_PRELOAD`: nothing else overrides a wheel's `RPATH`.
pub fn simulated_runtime() -> Result<Vec<PathBuf>> {
    in_first_usable_folder(Wish::Reachable, |folder| {
        write_unless_there(&folder.join("libcudart-sim.so"), embedded().runtime)?;
        let install = |(name, contents): &(&str, &[u8])| {
            let path = folder.join(format!("{FRONT_PREFIX}{name}"));
            write_unless_there(&path, contents).map(|()| path)
        };
        embedded().fronts.iter().map(install).collect()
    })
}

/// The preload that makes `/proc/meminfo` agree with a simulated integrated card.
pub fn simulated_machine() -> Result<PathBuf> {
    in_first_usable_folder(Wish::Reachable, |folder| {
        let path = folder.join(MACHINE_NAME);
        write_unless_there(&path, embedded().machine).map(|()| path)
    })
}

/// The same, if this process runs under it.
pub fn inherited_machine() -> Option<PathBuf> {
    env::split_paths(&env::var_os("LD_PRELOAD")?).find(|it| it.ends_with(MACHINE_NAME))
}

/// A folder for `PYTHONPATH` that holds the Python hook.
pub fn python_hook() -> Result<PathBuf> {
    in_first_usable_folder(Wish::Reachable, |folder| {
        let folder = folder.join(HOOK_FOLDER);
        make_folder(&folder)?;
        for (name, contents) in embedded().hook {
            write_unless_there(&folder.join(name), contents)?;
        }
        Ok(folder)
    })
}

/// `LD_PRELOAD` with our library added, and any other copy of it taken out.
///
/// Ours follows the user's: sanitizers insist on being first, and earlier preloads reach us by
/// `RTLD_NEXT`. NVIDIA's libraries pass nothing on, so they follow ours.
pub fn ld_preload(library: &Path) -> OsString {
    ld_preload_with(library, &[])
}

/// The same, and then the simulated runtime, behind our shims. With no `runtime` of its own, a
/// nested run keeps the outer one's.
pub fn ld_preload_with(library: &Path, runtime: &[PathBuf]) -> OsString {
    let existing = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = existing.as_bytes().split(|byte| b" :".contains(byte));
    let is_named = |entry: &Path, test: fn(&[u8]) -> bool| {
        entry.file_name().is_some_and(|name| test(name.as_bytes()))
    };
    let (mut fronts, users): (Vec<_>, Vec<_>) = entries
        .map(|entry| Path::new(OsStr::from_bytes(entry)))
        .filter(|entry| is_named(entry, |name| name != PRELOAD_NAME.as_bytes()))
        .partition(|entry| is_named(entry, |name| name.starts_with(FRONT_PREFIX.as_bytes())));
    if !runtime.is_empty() {
        fronts = runtime.iter().map(PathBuf::as_path).collect();
    }
    let is_nvidias = |name: &[u8]| NVIDIAS.iter().any(|it| name.starts_with(it.as_bytes()));
    let (nvidias, users): (Vec<_>, Vec<_>) =
        users.into_iter().partition(|it| is_named(it, is_nvidias));
    let all = users
        .into_iter()
        .chain([library])
        .chain(nvidias)
        .chain(fronts);
    all.map(Path::as_os_str)
        .collect::<Vec<_>>()
        .join(OsStr::new(":"))
}

/// The first folder on the way to `path` that other users cannot enter.
pub fn closed_to_others(path: &Path) -> Option<&Path> {
    let is_closed = |folder: &&Path| fs::metadata(folder).is_ok_and(|it| it.mode() & 0o001 == 0);
    path.ancestors().find(is_closed)
}

/// A folder for files that belong to no version, beside that of `library`.
pub fn beside_versions(library: &Path, name: &str) -> Result<PathBuf> {
    let folder = library.parent().unwrap_or(library).with_file_name(name);
    make_folder(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    Ok(folder)
}

fn temporary_folders() -> [PathBuf; 3] {
    ["/var/tmp".into(), env::temp_dir(), "/dev/shm".into()]
}

pub fn is_temporary(library: &Path) -> bool {
    let around = library.ancestors().nth(3);
    temporary_folders().iter().any(|it| Some(&**it) == around)
}

/// Where the libraries may go, the best place first.
fn places(wish: Wish) -> Vec<PathBuf> {
    let absolute = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let chosen = absolute("XDG_DATA_HOME").map(|it| it.join("vramcap"));
    let own = chosen
        .clone()
        .or_else(|| Some(absolute("HOME")?.join(".local/share/vramcap")));
    // systemd's `StateDirectory=`, for a service whose user has no home. A list of several is no path.
    let lasting = own
        .into_iter()
        .chain(absolute("STATE_DIRECTORY").map(|it| it.join("vramcap")));
    let temporary = temporary_folders().map(|it| it.join(format!("vramcap-lib-{}", os::user_id())));
    let (machines, is_root) = (
        MACHINES_FOLDERS.map(PathBuf::from),
        os::outer_user_id() == 0,
    );
    let mut places: Vec<PathBuf> = match wish {
        Wish::Listed => machines.into(),
        Wish::Service if is_root => chosen.into_iter().chain(machines).collect(),
        Wish::Service => lasting.collect(),
        Wish::Lasting | Wish::Reachable => lasting.chain(temporary).collect(),
    };
    if wish != Wish::Lasting && is_root {
        places.sort_by_key(|it| closed_to_others(it).is_some());
    }
    places
}

fn in_first_usable_folder<T>(wish: Wish, install: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let mut failures = Vec::new();
    for root in places(wish) {
        match prepare_folder(&root).and_then(|folder| install(&folder)) {
            Ok(installed) => return Ok(installed),
            Err(error) => failures.push(format!("{root:?}: {error:#}")),
        }
    }
    Err(anyhow!("{}", failures.join("; ")))
        .context("no folder can hold the library; set XDG_DATA_HOME")
}

/// `systemd-tmpfiles --clean` deletes old files, but passes over a folder that is locked.
fn keep_from_cleaning(folder: &Path) {
    static LOCKED: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());
    if let (Ok(mut locked), Ok(opened)) = (LOCKED.lock(), File::open(folder)) {
        // SAFETY: flock takes no pointers, and the descriptor is open.
        unsafe { libc::flock(opened.as_raw_fd(), libc::LOCK_SH | libc::LOCK_NB) };
        locked.insert(folder.into(), opened);
    }
}

fn prepare_folder(root: &Path) -> Result<PathBuf> {
    let is_special = |byte: &u8| b" :;$".contains(byte);
    ensure!(
        root.is_absolute() && !root.as_os_str().as_encoded_bytes().iter().any(is_special),
        "the loader needs an absolute path with no space, colon, semicolon or $"
    );
    make_folder(root)?;
    let found = fs::symlink_metadata(root)?;
    ensure!(
        found.uid() == os::user_id() && found.mode() & 0o022 == 0,
        "other users could change it"
    );
    keep_from_cleaning(root);
    let folder = root.join(embedded().version_folder);
    make_folder(&folder)?;
    Ok(folder)
}

/// Readable by all, so that a child which changes user is still capped.
pub fn make_folder(path: &Path) -> std::io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|it| !it.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    // Whatever the umask.
    let open_up = |folder| fs::set_permissions(folder, fs::Permissions::from_mode(0o755));
    missing.into_iter().try_for_each(open_up)
}

/// Renamed into place: writing over a library would crash the processes that have it mapped.
pub fn write_unless_there(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|found| found == contents) {
        return Ok(());
    }
    let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(contents)?;
    let mode = if contents.starts_with(b"\x7fELF") {
        0o755
    } else {
        0o644
    };
    fs::set_permissions(&draft, fs::Permissions::from_mode(mode))?;
    // A service or a container may need it first after a power cut.
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
}

/// Links `name` to `name.1`.
fn link(folder: &Path, name: &str) -> Result<()> {
    match std::os::unix::fs::symlink(format!("{name}.1"), folder.join(name)) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}
