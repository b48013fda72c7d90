//! Puts the Python hook (python/hook) into a process tree.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use vramcap_core::settings::{LogLevel, Settings};

use crate::preload::libraries;
use crate::reporting::inbox::Inbox;

const MODES: &str = "VRAMCAP_HOOK";
const INBOXES: &str = "VRAMCAP_HOOK_INBOXES";
const FOLDER: &str = "VRAMCAP_HOOK_FOLDER";
const PATH: &str = "PYTHONPATH";

/// The parts of the hook that a run asks for.
#[derive(Clone, Copy)]
pub struct Hook {
    pub simulated: bool,
    pub trace: bool,
    /// Ask PyTorch how much of its peak was cache. That alone is no reason to load the hook.
    pub cache: bool,
}

impl Hook {
    /// Adds to a tree's `variables`, and gives its inbox; nothing if it needs no hook. A nested run
    /// keeps the outer one's parts, and its processes write to both inboxes.
    pub fn prepare(
        self,
        settings: &Settings,
        variables: &mut Vec<(String, OsString)>,
    ) -> Result<Option<Inbox>> {
        let outer = env::var(MODES).unwrap_or_default();
        let inherits = |mode| outer.split(',').any(|it| it == mode);
        let parts = [("simulated", self.simulated), ("trace", self.trace)].into_iter();
        let parts = parts.filter(|(mode, is_wanted)| *is_wanted || inherits(*mode));
        let mut modes: Vec<&str> = parts.map(|(mode, _)| mode).collect();
        if modes.is_empty() {
            return Ok(None);
        }
        modes.extend(self.cache.then_some("cache"));
        modes.extend((settings.log < LogLevel::Warn).then_some("quiet"));
        let group = settings.group.as_deref().unwrap_or_default();
        let inbox = Inbox::new(&settings.state_dir, group);
        ensure!(
            !inbox.path().as_os_str().as_encoded_bytes().contains(&b'\n'),
            "--trace and --simulate need a state_dir with no line break in its name"
        );
        let mut inboxes = Vec::from_iter(given(INBOXES));
        inboxes.push(inbox.path().into());
        let folder = libraries::python_hook()?;
        variables.extend([
            (FOLDER.into(), folder.clone().into()),
            (MODES.into(), modes.join(",").into()),
            (INBOXES.into(), inboxes.join(OsStr::new("\n"))),
            (PATH.into(), python_path(folder)?),
        ]);
        Ok(Some(inbox))
    }
}

fn given(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// `PYTHONPATH` with `hook` in front, and any other copy of the hook taken out.
fn python_path(hook: PathBuf) -> Result<OsString> {
    let existing = given(PATH);
    let users = existing.iter().flat_map(env::split_paths);
    let users = users.filter(|entry| !entry.ends_with(libraries::HOOK_FOLDER));
    Ok(env::join_paths([hook].into_iter().chain(users))?)
}
