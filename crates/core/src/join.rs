//! From a process's settings to the ledgers that it is charged to.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use crate::budget::Budget;
use crate::label::Label;
use crate::ledger::{Chain, Ledger, Member, Place};
use crate::report::{Report, UNKNOWN};
use crate::settings::{Policy, Settings};
use crate::{door, group, os};

/// Where the user's root lies. A budget that the machine sets must not depend on a setting.
pub fn root_dir(state_dir: &Path, policy: &Policy) -> PathBuf {
    if policy.is_set() {
        group::default_state_dir()
    } else {
        state_dir.into()
    }
}

/// The user whose group it is, if this process is no longer that user.
pub fn host(settings: &Settings) -> Option<u32> {
    settings
        .from_run
        .user
        .filter(|user| *user != os::outer_user_id())
}

pub fn program_name() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    let name = program.file_name().unwrap_or(OsStr::new(UNKNOWN));
    name.to_string_lossy().into()
}

/// Makes this process a member, and starts its report. An error is one line for the user.
pub fn as_member(
    settings: &Settings,
    policy: &Policy,
    name: &str,
    warn: impl Fn(String),
) -> Result<Member, String> {
    if let Some(path) = &settings.report {
        Report::check_writable(path)?;
    }
    let by_default = || Label::of_command(name, std::env::args_os().skip(1));
    let label = settings.label.clone().unwrap_or_else(by_default);
    let (chain, warnings) = enter(settings, policy, &label).map_err(|it| it.to_string())?;
    warnings.into_iter().for_each(warn);
    let member = Member::new(chain, name, &label).map_err(|error| match &settings.group {
        Some(group) => group::in_group(group, &settings.state_dir, &error).to_string(),
        None => error.to_string(),
    })?;
    if settings.show_spill {
        member.ledgers().for_each(Ledger::note_spill_is_shown);
    }
    if let Some(path) = &settings.report {
        member.ledger().start_reporting();
        // If this process is killed, an earlier run's report must not pass for its own.
        Report::save(member.ledger(), path)?;
    }
    Ok(member)
}

/// Enters every ledger, making those that nobody is in. Also gives what the user should be told.
pub fn enter(
    settings: &Settings,
    policy: &Policy,
    label: &Label,
) -> io::Result<(Chain, Vec<String>)> {
    let mut warnings = Vec::new();
    let (groups, trees) = match (host(settings), &settings.group) {
        (Some(user), Some(name)) => as_guest(settings, name, user)?,
        (None, Some(name)) => as_owner(settings, policy, name, &mut warnings)?,
        (_, None) => (
            vec![Ledger::private(settings.founding_budget())?],
            Vec::new(),
        ),
    };
    // A guest's groups are not of its own user's tree.
    let own_groups = if host(settings).is_none() {
        &groups[..]
    } else {
        &[]
    };
    let folder = root_dir(&settings.state_dir, policy);
    let root = group::join(&folder, group::ROOT, &Budget::default());
    let place = root.and_then(|(root, _)| Place::take(root, own_groups, label, policy.is_set()));
    let place = match place {
        Err(error) if policy.is_set() => {
            let user = &policy.user;
            return Err(io::Error::other(format!(
                "the budget of user {user} cannot be kept: {error}"
            )));
        }
        Err(error) if settings.group.is_some() && host(settings).is_none() => {
            warnings.push(format!("other groups' reserves will not be kept: {error}"));
            None
        }
        // A process with no group needs no shared memory for its own limit.
        place => place.ok(),
    };
    Ok((
        Chain {
            groups,
            trees,
            place,
        },
        warnings,
    ))
}

type Ledgers = (Vec<Ledger>, Vec<Ledger>);

fn as_guest(settings: &Settings, name: &str, user: u32) -> io::Result<Ledgers> {
    let failure = |cause: String| {
        let own = os::outer_user_id();
        io::Error::other(format!(
            "group {name:?} belongs to user {user}, and this process has become user {own}: {cause}"
        ))
    };
    let door = settings.from_run.door.as_ref();
    let door = door.ok_or_else(|| failure("run `vramcap run` as this user, or as root".into()))?;
    door::knock(door, user).map_err(|error| {
        failure(format!(
            "its `vramcap run` cannot be reached ({error}); give that --wait, or start it after the change of user"
        ))
    })
}

fn as_owner(
    settings: &Settings,
    policy: &Policy,
    name: &str,
    warnings: &mut Vec<String>,
) -> io::Result<Ledgers> {
    let (state_dir, mut groups) = (&settings.state_dir, Vec::new());
    let (own, is_new) = group::join(state_dir, name, settings.founding_budget())?;
    groups.push(own);
    for parent in group::lineage(name).skip(1) {
        let known = settings.from_run.parents.get(parent);
        let budget = known.map_or(Ok(Budget::default()), |text| text.parse());
        let (ledger, is_new) = group::join(state_dir, parent, &budget.map_err(io::Error::other)?)?;
        if is_new && known.is_none() {
            warnings.push(format!(
                "there was no group {parent:?}, so it is made with no limit; `vramcap set {parent} --limit SIZE` gives it one"
            ));
        }
        groups.push(ledger);
    }
    let is_bare = *settings.founding_budget() == Budget::default() && groups.len() == 1;
    let is_chosen = settings.from_run.user.is_none() && !name.starts_with(UNNAMED_PREFIX);
    if is_new && is_bare && is_chosen && !policy.is_set() && settings.reserve == <_>::default() {
        warnings.push(format!(
            "there was no group {name:?}, and no limit is set, so nothing in it is capped"
        ));
    }
    let trees = settings.from_run.trees.iter();
    let trees = trees.filter_map(|tree| group::join_living(state_dir, tree).transpose());
    Ok((groups, trees.collect::<io::Result<_>>()?))
}

/// Begins the name of the group of a `run` that was given none.
pub const UNNAMED_PREFIX: &str = "run-";
