//! The roots that a process is a member of: the one beside its groups, and the user's own.

use std::path::PathBuf;

use crate::ledger::{Link, Role};
use crate::os::{self, Host};
use crate::settings::{Budget, Settings, UserBudget, default_state_dir};
use crate::store::{FENCE, ROOT, StateDir, StoreError};

/// Why a process may not go on without a root that it cannot enter.
#[derive(Debug, thiserror::Error)]
pub enum RootError {
    #[error("the budget of user {0} cannot be kept: {1}")]
    UserBudget(String, StoreError),
    #[error("the reserves or the budget that other processes have cannot be kept: {0}")]
    Promises(StoreError),
}

/// Where the root lies that reserves are promised in. Under a budget that the machine sets, that
/// must not depend on a setting.
pub fn root_dir(settings: &Settings, policy: &UserBudget) -> PathBuf {
    match &settings.from_run.private_root {
        Some(folder) => folder.clone(),
        None if policy.is_set() => default_state_dir(os::outer_user_id()),
        None => settings.state_dir.clone(),
    }
}

/// The folder of each root, the one that reserves are promised in first. None is `local`.
fn folders(settings: &Settings, policy: &UserBudget, local: &StateDir) -> Vec<Option<StateDir>> {
    let default = || Some(StateDir::new(&default_state_dir(os::outer_user_id())));
    match (&settings.from_run.private_root, settings.former_user()) {
        (Some(_), Some(_)) => vec![],
        // It has been handed its user's roots. With `--ipc=host`, it would enter them twice.
        (_, Some(_)) if Host::is_relayed() => vec![],
        (Some(folder), None) => vec![Some(StateDir::new(folder))],
        _ if local.is_default() => vec![None],
        _ if policy.is_set() => vec![default(), None],
        // It is counted in the default folder too, in case a policy is written later.
        _ => vec![None, default()],
    }
}

/// Enters each root. One that cannot be entered is left out, if it has nothing to keep.
pub(super) fn enter(
    settings: &Settings,
    policy: &UserBudget,
    local: &StateDir,
    take_seat: impl Fn(&mut Link) -> Result<(), StoreError>,
    warn: impl Fn(String),
) -> Result<Vec<Link>, RootError> {
    let (folders, mut roots) = (folders(settings, policy, local), Vec::new());
    let is_alone = folders.len() == 1;
    for other in folders {
        let folder = other.as_ref().unwrap_or(local);
        let (is_users, is_local) = (folder.is_default() || is_alone, other.is_none() || is_alone);
        let role = Role::Root {
            user: policy.user.clone(),
            is_local,
            is_users,
        };
        match enter_one(folder, role.clone(), policy, &take_seat) {
            Ok(root) => roots.push(root),
            Err(error) if is_users && policy.is_set() => {
                return Err(RootError::UserBudget(policy.user.clone(), error));
            }
            Err(error) => {
                let living = folder.open(ROOT).ok().flatten();
                let living = living.map(|it| Link::new(it, role));
                if living.as_ref().is_some_and(Link::has_anything_to_keep) {
                    return Err(RootError::Promises(error));
                } else if is_local && (living.is_some() || settings.group.is_some()) {
                    warn(format!("other groups' reserves will not be kept: {error}"));
                }
            }
        }
    }
    Ok(roots)
}

/// Also puts the policy there, for the members that began before it was written.
fn enter_one(
    folder: &StateDir,
    role: Role,
    policy: &UserBudget,
    take_seat: impl Fn(&mut Link) -> Result<(), StoreError>,
) -> Result<Link, StoreError> {
    let has_budget = matches!(role, Role::Root { is_users: true, .. }) && policy.is_set();
    // With no budget to share, processes of another format are only outside programs.
    let fence = match folder.try_to_join(FENCE, &Budget::default()) {
        Err(error) if has_budget => return Err(folder.blame(FENCE, error)),
        joined => joined.ok(),
    };
    let mut link = Link::new(folder.join(ROOT, &Budget::default())?.0, role);
    if let Some((fence, _)) = fence {
        link.keep_alive(fence);
    }
    take_seat(&mut link).map_err(|error| folder.blame(ROOT, error))?;
    link.put_policy(&policy.budget)?;
    Ok(link)
}
