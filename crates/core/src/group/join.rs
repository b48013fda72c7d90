//! From a process's settings to the ledgers that it is charged to.

use std::io;
use std::os::unix::net::UnixStream;

use super::roots::{self, RootError};
use super::unnamed::{is_unnamed, make_up_a_name};
use crate::account::Membership;
use crate::history::History;
use crate::ledger::{Attendance, Chain, Link, MAX_LINKS, Origin, Outlook, Reach, Role, UNKNOWN};
use crate::os::{self, Host};
use crate::settings::{Budget, FollowedPolicy, Settings, UserBudget, default_state_dir};
use crate::store::{Handover, NEST_PREFIX, ROOT, StateDir, Store, StoreError};
use crate::units::{Label, lineage};

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Root(#[from] RootError),
    #[error("{0}: run `vramcap run` as this user, or as root")]
    NoHandover(ChangedUser),
    #[error(
        "{0}: its `vramcap run` cannot be reached ({1}); give that --wait, or start it after the \
         change of user"
    )]
    Handover(ChangedUser, StoreError),
    #[error("too many runs are nested: a process can be in at most {MAX_LINKS} ledgers")]
    TooDeep,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("group {0:?} belongs to user {1}, and this process has become user {2}")]
pub struct ChangedUser(String, u32, u32);

/// Who enters the ledgers.
#[derive(Clone, Copy, PartialEq)]
pub enum Entrant {
    /// The `run` whose id is in the settings.
    Run,
    Other,
}

pub fn program_name() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    let name = program.file_name().unwrap_or(UNKNOWN.as_ref());
    name.to_string_lossy().into()
}

/// Makes this process a member.
pub fn become_member(
    settings: &Settings,
    policy: &UserBudget,
    program: &str,
    warn: impl Fn(String),
) -> Result<Membership, JoinError> {
    let by_default = || Label::of_this_process(program);
    let label = settings.label.clone().unwrap_or_else(by_default);
    let chain = enter(settings, policy, (Entrant::Other, &label), warn)?;
    let in_its_group = |error: StoreError| match &settings.group {
        Some(name) => StoreError::InGroup(name.clone(), settings.state_dir.clone(), error.into()),
        None => error,
    };
    let member = Membership::new(chain, program, &label).map_err(in_its_group)?;
    if settings.show_spill {
        member
            .ledgers()
            .for_each(|it| History(it).note_spill_is_shown());
    }
    if settings.report.is_some() {
        History(member.ledger()).start_reporting();
    }
    Ok(member)
}

/// Enters every ledger, making those that nobody is in, and becomes a member of the roots alone.
pub fn enter(
    settings: &Settings,
    policy: &UserBudget,
    who: (Entrant, &Label),
    warn: impl Fn(String),
) -> Result<Chain, JoinError> {
    if !Host::is_out_of_reach() {
        return enter_as_told(settings, policy, who, warn);
    }
    if settings.from_run.handover.is_some() {
        match enter_as_told(settings, policy, who, &warn) {
            Err(JoinError::Handover(..)) => {}
            entered => return entered,
        }
    }
    // The same groups are made in the container's own /dev/shm.
    warn(why_it_is_apart());
    let mut apart = settings.clone();
    apart.from_run.user = None;
    enter_as_told(&apart, policy, who, warn)
}

fn why_it_is_apart() -> String {
    if Host::is_relayed() {
        return "the `vramcap run` that started this container has ended or does not answer, so the \
                container has its limit to itself, as a program outside vramcap; to keep it in \
                `status` and out of others' reserves, give `run` --wait or --group"
            .into();
    }
    format!(
        "user {} of this container cannot open the groups of {} on the host, so the container has \
         their limits to itself; to share them, start it with `vramcap run --wait --`, or as root",
        os::user_id(),
        os::user_name(os::outer_user_id()),
    )
}

fn enter_as_told(
    settings: &Settings,
    policy: &UserBudget,
    (entrant, label): (Entrant, &Label),
    warn: impl Fn(String),
) -> Result<Chain, JoinError> {
    let (user, former_user) = (os::outer_user_id(), settings.former_user());
    let default = default_state_dir(user);
    let state_dir = StateDir::new(former_user.map_or(&settings.state_dir, |_| &default));
    let mut links = match (&settings.group, former_user) {
        (Some(name), Some(former)) => ask_for(settings, ChangedUser(name.clone(), former, user))?,
        (Some(name), None) => {
            let join = |name: &str, budget: &Budget| state_dir.join(name, budget);
            groups(settings, policy, (name, join), &warn)?
        }
        (None, _) => {
            let private = Store::private(settings.founding_budget())?;
            vec![Link::new(private, Role::Group)]
        }
    };
    for name in &settings.from_run.nests {
        if settings.group.is_some() && !links.iter().any(|it| it.ledger.name() == Some(name)) {
            let budget = inherited(settings, name)?.unwrap_or_default();
            links.push(Link::new(state_dir.join(name, &budget)?.0, Role::Nest));
        }
    }
    links.sort_by_key(Link::is_root);
    let mut chain = Chain::of(links);
    let path = chain.path();
    let take_seat = |root: &mut Link| root.take_seat("", label, path);
    for handed_over in chain.links.iter_mut().filter(|it| it.is_root()) {
        take_seat(handed_over).map_err(RootError::Promises)?;
    }
    let roots = roots::enter(settings, policy, &state_dir, take_seat, warn)?;
    chain.links.extend(roots);
    if chain.links.len() > MAX_LINKS {
        return Err(JoinError::TooDeep);
    }
    let former_user = former_user.filter(|_| settings.group.is_some());
    let reach = match (&settings.from_run.private_root, former_user) {
        (Some(_), _) => Reach::Private,
        (None, Some(_)) => Reach::Reads,
        (None, None) => Reach::Posts,
    };
    chain.outlook = Outlook::new(former_user.unwrap_or(user), reach);
    chain.policy = FollowedPolicy::new(policy.clone());
    let origin = Origin {
        job: settings.from_run.job,
        run: settings.from_run.run,
        is_run: (entrant == Entrant::Run).into(),
    };
    let seats = chain.links.iter().filter_map(Link::own).map(Attendance);
    for (index, seat) in seats.enumerate() {
        seat.introduce(origin, index == 0);
        seat.arrive(|| chain.machine().post_own());
    }
    Ok(chain)
}

/// The budget that an enclosing run made a parent or a nest with.
fn inherited(settings: &Settings, name: &str) -> Result<Option<Budget>, StoreError> {
    let text = settings.from_run.budgets.get(name);
    text.map(|it| it.parse().map_err(StoreError::Damaged))
        .transpose()
}

/// The groups that a job with these settings would be in if it began now, under the user's budget.
/// Nothing is joined or made: a group that is not living is a private stand-in.
pub fn foresee(
    settings: &Settings,
    policy: &UserBudget,
    warn: impl Fn(String),
) -> Result<Chain, StoreError> {
    let state_dir = StateDir::new(&settings.state_dir);
    let look = |name: &str, budget: &Budget| match state_dir.open(name)? {
        Some(living) => Ok((living, false)),
        None => Ok((Store::private(budget)?, true)),
    };
    let name = settings.group.clone().unwrap_or_else(make_up_a_name);
    let mut chain = Chain::of(groups(settings, policy, (&name, look), warn)?);
    let role = Role::Root {
        user: policy.user.clone(),
        is_local: true,
        is_users: true,
    };
    chain
        .links
        .push(Link::new(Store::private(&policy.budget)?, role));
    Ok(chain)
}

/// `join` gives a group's store, made with the budget if need be, and whether it was made.
fn groups(
    settings: &Settings,
    policy: &UserBudget,
    (name, join): (
        &str,
        impl Fn(&str, &Budget) -> Result<(Store, bool), StoreError>,
    ),
    warn: impl Fn(String),
) -> Result<Vec<Link>, StoreError> {
    let declared = |name: &str| settings.declared.get(name).map(|it| it.budget.clone());
    // As if the table were the first member, and this process a later one.
    let mut founding = settings.founding_budget().clone();
    founding.overlay(declared(name).unwrap_or_default());
    let (own, is_new) = join(name, &founding)?;
    let mut links = vec![Link::new(own, Role::Group)];
    for parent in lineage(name).skip(1) {
        let known = inherited(settings, parent)?.or_else(|| declared(parent));
        let (store, is_new) = join(parent, &known.clone().unwrap_or_default())?;
        if is_new && known.is_none() {
            warn(format!(
                "there was no group {parent:?}, so it is made with no limit; `vramcap set {parent} --limit SIZE` gives it one"
            ));
        }
        links.push(Link::new(store, Role::Group));
    }
    let is_bare = founding.is_empty() && declared(name).is_none() && links.len() == 1;
    let is_chosen = settings.from_run.user.is_none() && !is_unnamed(name);
    if is_new && is_bare && is_chosen && !policy.is_set() && settings.reserve == <_>::default() {
        warn(format!(
            "there was no group {name:?}, and no limit is set, so nothing in it is capped"
        ));
    }
    Ok(links)
}

/// Gives the chain's ledgers to a process that has changed user.
pub fn hand_over(handover: &Handover, caller: UnixStream, chain: &Chain) -> io::Result<()> {
    let stores: Vec<&Store> = chain.links.iter().map(|it| &it.ledger.store).collect();
    handover.answer(caller, &stores)
}

fn ask_for(settings: &Settings, changed: ChangedUser) -> Result<Vec<Link>, JoinError> {
    let (user, address) = (changed.1, settings.from_run.handover.as_ref());
    let address = address.ok_or(JoinError::NoHandover(changed.clone()))?;
    let stores = Handover::ask(address, user).map_err(|it| JoinError::Handover(changed, it))?;
    let mut is_first_root = true;
    let link = |store: Store| {
        let role = match store.name().unwrap_or_default() {
            ROOT => Role::Root {
                // Outside a container, only root's `run` hands its ledgers over.
                user: Host::get().map_or("root".into(), |it| os::user_name(it.user)),
                is_local: std::mem::take(&mut is_first_root),
                is_users: false,
            },
            name if name.starts_with(NEST_PREFIX) => Role::Nest,
            _ => Role::Group,
        };
        Link::new(store, role)
    };
    Ok(stores.into_iter().map(link).collect())
}
