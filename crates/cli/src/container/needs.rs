//! What a container needs to be capped: some mounts, one of which holds the settings.
//!
//! Nothing else about the container changes, so the image keeps its user and its `LD_PRELOAD`. Every
//! source outlasts a reboot, so that a container which is restarted comes back capped.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use vramcap_core::group::is_unnamed;
use vramcap_core::os::{self, HOST_FILE, HOSTS_SHARED_MEMORY, Host, JOB_FOLDER, SHARED_MEMORY};
use vramcap_core::settings::{Key, Origin, SYSTEM_FILE, Settings, UserBudget};
use vramcap_core::store::StateDir;

use crate::preload::libraries::{self, PRELOAD_NAME};
use crate::preload::machine::LIST;

const LIBRARY_FOLDER: &str = "/vramcap/lib";

pub(super) struct Mount {
    pub source: String,
    pub target: String,
    pub is_read_only: bool,
}

impl Mount {
    fn new(source: impl AsRef<Path>, target: impl AsRef<Path>, is_read_only: bool) -> Result<Self> {
        let text = |path: &Path| {
            ensure!(
                path.parent().is_some(),
                "cannot mount / in a container: choose a folder in it"
            );
            let text = path.to_str().map(str::to_owned);
            text.with_context(|| format!("cannot mount {path:?} in a container: it is not UTF-8"))
        };
        Ok(Self {
            source: text(source.as_ref())?,
            target: text(target.as_ref())?,
            is_read_only,
        })
    }

    /// Docker, Podman and Apptainer all read this, as a line of CSV. With `-v`, Docker would make a
    /// missing source, and start the container with no cap.
    fn flag(&self) -> [String; 2] {
        let field = |text: String| match text.contains([',', '"', '\n']) {
            true => format!("\"{}\"", text.replace('"', "\"\"")),
            false => text,
        };
        let source = field(format!("src={}", self.source));
        let target = field(format!("dst={}", self.target));
        let mode = if self.is_read_only { ",ro" } else { "" };
        [
            "--mount".into(),
            format!("type=bind,{source},{target}{mode}"),
        ]
    }
}

pub struct Needs {
    pub(super) mounts: Vec<Mount>,
    pub(super) host: Host,
}

impl Needs {
    /// For containers that no `run` waits for. Their file is named for its contents.
    pub fn of(settings: &Settings, library: &Path) -> Result<Self> {
        let mut settings = settings.clone();
        // So that a variable of the container's own can only tighten them.
        let given = settings.given_budget();
        if settings.enclosing.is_empty() && !given.is_empty() {
            settings.enclosing.push(given);
        }
        let mut needs = Self::without_file(settings, library, false)?;
        let (contents, mut hash) = (serde_json::to_vec(&needs.host)?, DefaultHasher::new());
        contents.hash(&mut hash);
        let folder = libraries::beside_versions(library, "containers")?;
        let file = folder.join(format!("{:016x}.json", hash.finish()));
        libraries::write_unless_there(&file, &contents)?;
        needs.mount_file(&file)?;
        Ok(needs)
    }

    /// With `may_relay`, a `run` can stand in for the host's `/dev/shm`. It does, unless the container
    /// has something to share that must hold after that `run` has ended.
    pub(super) fn without_file(
        mut settings: Settings,
        library: &Path,
        may_relay: bool,
    ) -> Result<Self> {
        let (policy, user) = (UserBudget::load()?, os::outer_user_id());
        let mut mounts = library_mounts(library)?;
        // The folder, since an editor replaces the file, and a mounted file would stay as it was.
        let policy_folder = Path::new(SYSTEM_FILE).parent().filter(|it| it.is_dir());
        if let Some(folder) = policy_folder {
            mounts.push(Mount::new(folder, folder, true)?);
        }
        let is_to_last = |group: &String| !(may_relay && is_unnamed(group));
        let is_shared = settings.group.as_ref().is_some_and(is_to_last)
            || settings.reserve != <_>::default()
            || policy.is_set()
            || policy.has_reserves();
        if is_shared {
            // All of it: the notices lie there, and the user's own folder goes at a logout.
            mounts.push(Mount::new(SHARED_MEMORY, HOSTS_SHARED_MEMORY, false)?);
        }
        mounts.extend(place_state(&mut settings, is_shared)?);
        for (key, file) in [
            (Key::Report, &mut settings.report),
            (Key::LogFile, &mut settings.log_file),
        ] {
            mounts.extend(
                file.as_mut()
                    .map(|it| place_output(key, it))
                    .transpose()?
                    .flatten(),
            );
        }
        let named = policy.named.into_iter();
        let named = named.filter_map(|(name, number)| Some((name, number?)));
        let as_text = |(name, value): (String, std::ffi::OsString)| match value.into_string() {
            Ok(value) => Ok((name, value)),
            Err(value) => Err(anyhow!("{name} would be {value:?}, which is not UTF-8")),
        };
        let variables = settings.variables_for_elsewhere().into_iter();
        let host = Host {
            user,
            users: named.chain([(os::user_name(user), user)]).collect(),
            is_shared,
            is_relayed: may_relay && !is_shared,
            has_policy: policy_folder.is_some(),
            variables: variables.map(as_text).collect::<Result<_>>()?,
        };
        Ok(Self { mounts, host })
    }

    pub(super) fn mount_file(&mut self, file: &Path) -> Result<()> {
        self.mounts.push(Mount::new(file, HOST_FILE, true)?);
        Ok(())
    }

    pub(super) fn mount_job_folder(&mut self, folder: &Path) -> Result<()> {
        self.mounts.push(Mount::new(folder, JOB_FOLDER, true)?);
        Ok(())
    }

    /// For `docker run`, `podman run` or `apptainer exec`.
    pub fn flags(&self) -> Vec<String> {
        self.mounts.iter().flat_map(Mount::flag).collect()
    }
}

/// The flags that preload the library, with no settings.
pub fn library_flags(library: &Path) -> Result<Vec<String>> {
    Ok(library_mounts(library)?
        .iter()
        .flat_map(Mount::flag)
        .collect())
}

/// musl's loader, which could not load the library, does not read that list.
fn library_mounts(library: &Path) -> Result<Vec<Mount>> {
    let (folder, list) = (
        library.with_file_name(""),
        library.with_file_name("ld.so.preload"),
    );
    libraries::write_unless_there(
        &list,
        format!("{LIBRARY_FOLDER}/{PRELOAD_NAME}\n").as_bytes(),
    )?;
    Ok(vec![
        Mount::new(folder.components().as_path(), LIBRARY_FOLDER, true)?,
        Mount::new(list, LIST, true)?,
    ])
}

/// Gives `state_dir` the name that it has in the container, and a mount if it needs its own.
fn place_state(settings: &mut Settings, is_shared: bool) -> Result<Option<Mount>> {
    let state_dir = StateDir::new(&settings.state_dir);
    if state_dir.is_default() || !is_shared {
        settings.origins.remove(&Key::StateDir);
        return Ok(None);
    }
    let made = state_dir.make();
    let folder = made.with_context(|| format!("state_dir {:?}", state_dir.path()))?;
    match folder.strip_prefix(SHARED_MEMORY) {
        Ok(within) => {
            let inside = Path::new(HOSTS_SHARED_MEMORY).join(within);
            settings.set(Key::StateDir, inside.as_os_str(), Origin::Flag)?;
            Ok(None)
        }
        Err(_) => Mount::new(folder, folder, false).map(Some),
    }
}

/// The same for a file that is written to. `/dev/stderr` and its like are the container's own. A report
/// is replaced at each write, so it needs its whole folder.
fn place_output(key: Key, file: &mut PathBuf) -> Result<Option<Mount>> {
    let Some((folder, name)) = file.parent().zip(file.file_name()) else {
        return Ok(None);
    };
    if folder == Path::new("/dev") {
        return Ok(None);
    }
    let inside = Path::new(HOST_FILE).with_file_name(key.name());
    let named = inside.join(name);
    let mount = if key == Key::Report {
        Mount::new(folder, &inside, false)?
    } else {
        if !file.exists() {
            File::create(&file).with_context(|| format!("cannot write to log_file {file:?}"))?;
        }
        Mount::new(&file, &named, false)?
    };
    *file = named;
    Ok(Some(mount))
}
