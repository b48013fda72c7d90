//! Everything that can be seen of one user's groups, or as root of every user's.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use vramcap_core::group::{Queue, Scene, StepAside};
use vramcap_core::ledger::Ledger;
use vramcap_core::settings::{Key, Settings, UserBudget};
use vramcap_core::store::{ROOT, StateDir, state_dirs_of_all_users};
use vramcap_core::units::{abridged, check_group_name, printable};
use vramcap_core::{group, os};

use super::above::Above;
use super::health::{Checkup, Rule};
use super::machine::{self, InLine, Share};
use super::reach::{Around, Gauge};
use super::snapshot::Waiting;
use super::users;

const FORMAT_VERSION: u64 = 1;

/// The format of `status --json`.
#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    format_version: u64,
    pub groups: Vec<Checkup>,
    pub unreadable: Vec<Unreadable>,
    /// Whoever looks comes first, unless that is root looking at everybody.
    pub users: Vec<User>,
    /// Every user's waiting jobs, in order.
    pub line: Vec<InLine>,
    /// Why the machine's policy cannot be read. No user's budget or reserve is known then.
    #[serde(default)]
    pub policy_error: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Unreadable {
    /// Empty where none of the user's groups can be read.
    pub name: String,
    pub user: String,
    pub error: String,
    /// As in a [`Checkup`].
    #[serde(skip)]
    pub state_dir: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    /// What the machine's policy gives them.
    pub settings: BTreeMap<String, String>,
    /// What all of their processes hold, in a group or not, by the device's UUID.
    pub used: BTreeMap<String, u64>,
    pub devices: Vec<Share>,
    /// In order.
    pub queue: Vec<Waiting>,
    /// The latest jobs that did, oldest first.
    pub stepped_aside: Vec<StepAside>,
    /// How many did since their first living job began, by cause.
    pub steps_aside: BTreeMap<String, u64>,
}

impl Listing {
    /// A user may have several state folders. Under a budget, they all have the same queue's past.
    fn add_user(&mut self, mut user: User) {
        let Some(known) = self.users.iter_mut().find(|it| it.name == user.name) else {
            return self.users.push(user);
        };
        known.queue.append(&mut user.queue);
        if known.stepped_aside.is_empty() {
            (known.stepped_aside, known.steps_aside) = (user.stepped_aside, user.steps_aside);
        }
    }

    /// A line for each group, and whether all are healthy.
    pub fn health(&self) -> (Vec<String>, bool) {
        let unhealthy = |name: &str, reason: &str| format!("{name}: unhealthy: {reason}");
        let examined = self.groups.iter().map(|found| match &found.complaint {
            None => format!("{}: healthy", found.group.name),
            Some(reason) => unhealthy(&found.group.name, reason),
        });
        let unreadable = self
            .unreadable
            .iter()
            .map(|it| unhealthy(&it.name, &it.error));
        let lines = examined
            .chain(unreadable)
            .map(|line| printable(&line))
            .collect();
        (
            lines,
            self.unreadable.is_empty() && self.groups.iter().all(|it| it.complaint.is_none()),
        )
    }
}

#[derive(Clone, clap::Args)]
pub struct Whose {
    /// Show every user's groups; this needs root
    #[arg(long)]
    pub all_users: bool,
}

pub struct Reader {
    settings: Settings,
    /// Otherwise each user has their own.
    is_state_dir_given: bool,
    pub all_users: bool,
    rule: Rule,
    gauge: Gauge,
}

impl Reader {
    pub fn new(settings: Settings, all_users: bool, rule: Rule) -> Result<Self> {
        if all_users {
            users::require_root("--all-users")?;
        }
        Ok(Self {
            is_state_dir_given: settings.origins.contains_key(&Key::StateDir),
            settings,
            all_users,
            rule: rule.checked()?,
            gauge: Gauge::new(),
        })
    }

    /// The group named `only`, or else every living one.
    pub fn look(&self, only: Option<&str>) -> Result<Listing> {
        let policy = UserBudget::load();
        let mut listing = if self.all_users {
            self.of_everybody(only)
        } else {
            self.own(only, policy.as_ref().ok())?
        };
        listing.policy_error = policy.as_ref().err().map(ToString::to_string);
        self.add_the_machine(&mut listing, &policy.unwrap_or_default());
        if only.is_some() {
            listing.groups.iter_mut().for_each(Checkup::expect_a_worker);
        }
        Ok(Listing {
            format_version: FORMAT_VERSION,
            ..listing
        })
    }

    pub fn nothing_found(&self) -> String {
        match self.all_users && !self.is_state_dir_given {
            true => "no user has a group".into(),
            false => printable(&format!(
                "no groups in {}",
                self.settings.state_dir.display()
            )),
        }
    }

    fn own_root(&self, policy: &UserBudget) -> Option<Ledger> {
        let root = StateDir::new(&group::root_dir(&self.settings, policy)).open(ROOT);
        root.ok().flatten().map(Ledger::from)
    }

    /// Adds what the notices say, which has no names but the users'.
    fn add_the_machine(&self, listing: &mut Listing, policy: &UserBudget) {
        let root = self.own_root(policy);
        let mut scene = Scene::from_outside(root.as_ref(), policy);
        // Somebody else's simulated cards are no part of this machine.
        let mut known: Vec<String> = root
            .iter()
            .flat_map(|it| it.cards().all())
            .map(|it| it.identity().uuid)
            .collect();
        known.extend(
            listing
                .groups
                .iter()
                .flat_map(|it| &it.group.devices)
                .map(|it| it.uuid.clone()),
        );
        scene.keep(|_, card| {
            known.contains(&card.uuid) || !vramcap_sim_card::is_of_another_machine(&card.uuid)
        });
        for (number, devices) in machine::shares(&scene) {
            let name = os::user_name(if number == os::outer_user_id() {
                os::user_id()
            } else {
                number
            });
            let index = listing
                .users
                .iter()
                .position(|it| it.name == name)
                .unwrap_or_else(|| {
                    let settings = policy.spelled(number);
                    listing.users.push(User {
                        name,
                        settings,
                        ..User::default()
                    });
                    listing.users.len() - 1
                });
            let user = &mut listing.users[index];
            user.used = devices
                .iter()
                .map(|it| (it.uuid.clone(), it.used))
                .collect();
            user.devices = devices;
        }
        listing.line = machine::line(&scene, |user, id| {
            let own = listing
                .users
                .iter()
                .filter(|it| it.name == user || !self.all_users);
            own.flat_map(|it| &it.queue).find(|it| it.id == id).cloned()
        });
    }

    /// With no `known_policy`, the machine's could not be read.
    fn own(&self, only: Option<&str>, known_policy: Option<&UserBudget>) -> Result<Listing> {
        let user = os::user_name(os::user_id());
        let policy = known_policy.cloned().unwrap_or_default();
        let root = self.own_root(&policy);
        let waiters = root
            .iter()
            .flat_map(|it| Queue(it).waiters())
            .collect::<Vec<_>>();
        let ledgers = super::open_each(&self.settings.state_dir, only)?;
        let around = self.around(&ledgers, root.as_ref(), &policy);
        let folder = StateDir::new(&self.settings.state_dir);
        let examine = |ledger: Ledger| {
            let name = ledger.name().unwrap_or_default();
            let above = Above::of(&folder, name, known_policy);
            let mut found = self.rule.examine(&ledger, &above, &around)?;
            let own = waiters
                .iter()
                .zip(1..)
                .filter(|(it, _)| it.group == ledger.id());
            let waiting = own.map(|(it, position)| Waiting {
                id: machine::id_of(&it.entry),
                pid: it.pid,
                label: it.label.clone(),
                reserve: it.entry.bytes(),
                position,
                group: found.group.name.clone(),
                priority: it.entry.head.priority,
                preemptible: it.entry.head.is_preemptible,
                gpus: it.entry.gpus(),
                awaited: it.awaited.clone(),
                waits_for: it.waits_for.clone(),
            });
            found.group.waiting = waiting.collect();
            found.group.user.clone_from(&user);
            Ok(found)
        };
        let mut listing = Listing::default();
        for (name, ledger) in ledgers {
            match ledger.and_then(examine) {
                Ok(found) => listing.groups.push(found),
                Err(error) => listing.unreadable.push(Unreadable {
                    name,
                    user: user.clone(),
                    error: error.to_string(),
                    ..Unreadable::default()
                }),
            }
        }
        let mut queue: Vec<_> = listing
            .groups
            .iter()
            .flat_map(|it| it.group.waiting.clone())
            .collect();
        queue.sort_by_key(|it| it.position);
        let (stepped_aside, counts) = root
            .as_ref()
            .map(|it| Queue(it).steps_aside())
            .unwrap_or_default();
        listing.users.push(User {
            queue,
            stepped_aside,
            steps_aside: ["waiter", "other_programs"]
                .map(String::from)
                .into_iter()
                .zip(counts)
                .collect(),
            name: user,
            settings: policy.spelled(os::outer_user_id()),
            ..User::default()
        });
        Ok(listing)
    }

    fn around(
        &self,
        ledgers: &[(String, Result<Ledger>)],
        root: Option<&Ledger>,
        policy: &UserBudget,
    ) -> Around {
        if !self.rule.weighs_room() {
            return Around::default();
        }
        let cards = ledgers
            .iter()
            .flat_map(|it| &it.1)
            .flat_map(|it| it.cards().all());
        let uuids: BTreeSet<String> = cards.map(|it| it.identity().uuid).collect();
        // The slow one first, so that the two are close in time.
        let free = self.gauge.free(uuids.into_iter().collect());
        let scene = Scene::from_outside(root, policy);
        Around { scene, free }
    }

    fn of_everybody(&self, only: Option<&str>) -> Listing {
        let everybody = match self.is_state_dir_given {
            true => {
                let (folder, users) = (
                    &self.settings.state_dir,
                    users::with_state_in(&self.settings.state_dir),
                );
                users
                    .into_iter()
                    .map(|it| (it, Some(folder.clone())))
                    .collect()
            }
            false => state_dirs_of_all_users(),
        };
        let answers: Vec<_> = std::thread::scope(|scope| {
            let start = |(user, folder): (u32, Option<PathBuf>)| {
                (
                    user,
                    scope.spawn(move || self.of_user(user, folder.as_deref())),
                )
            };
            let readers: Vec<_> = everybody.into_iter().map(start).collect();
            readers
                .into_iter()
                .map(|(user, reader)| (user, reader.join()))
                .collect()
        });
        let mut all = Listing::default();
        for (id, answer) in answers {
            // Who it is, is not for the answer to say.
            let user = os::user_name(id);
            let mut own = answer
                .unwrap_or_else(|_| Err(anyhow!("internal error")))
                .unwrap_or_else(|error| {
                    let unreadable = vec![Unreadable {
                        error: format!("user {user}: {error:#}"),
                        ..<_>::default()
                    }];
                    Listing {
                        unreadable,
                        ..<_>::default()
                    }
                });
            own.users.truncate(1);
            let groups = own.groups.iter_mut().map(|it| &mut it.group.user);
            let unreadable = own.unreadable.iter_mut().map(|it| &mut it.user);
            let names = groups
                .chain(unreadable)
                .chain(own.users.iter_mut().map(|it| &mut it.name));
            names.for_each(|name| name.clone_from(&user));
            all.groups.append(&mut own.groups);
            all.unreadable.append(&mut own.unreadable);
            own.users.into_iter().for_each(|it| all.add_user(it));
        }
        if let Some(only) = only {
            all.groups.retain(|it| it.group.name == only);
            all.unreadable.retain(|it| it.name == only);
            if all.groups.is_empty() && all.unreadable.is_empty() {
                all.unreadable.push(Unreadable {
                    name: only.into(),
                    error: format!("no such group: {only:?}"),
                    ..<_>::default()
                });
            }
        }
        all
    }

    /// With no `state_dir`, it is the user's default one.
    fn of_user(&self, user: u32, state_dir: Option<&Path>) -> Result<Listing> {
        let mut arguments = [vec!["status".into(), "--json".into()], self.rule.flags()].concat();
        arguments.extend(
            state_dir
                .into_iter()
                .flat_map(|it| ["--state-dir".into(), it.into()]),
        );
        let answer = users::run_as(user, &arguments)?;
        let mut listing: Listing = serde_json::from_str(&answer.stdout)
            .ok()
            .with_context(|| abridged(answer.stderr.trim()))?;
        // In a shared folder, the rest are other users', which their own readers list.
        let is_theirs = |name: &str| {
            let found = state_dir.map(|it| StateDir::new(it).folder_of(name).symlink_metadata());
            found.is_none_or(|found| found.is_ok_and(|it| it.uid() == user))
        };
        listing
            .unreadable
            .retain(|it| check_group_name(&it.name).is_ok_and(is_theirs));
        let folder = state_dir.map_or_else(String::new, |it| it.display().to_string());
        let groups = listing.groups.iter_mut().map(|it| &mut it.state_dir);
        let unreadable = listing.unreadable.iter_mut().map(|it| &mut it.state_dir);
        groups
            .chain(unreadable)
            .for_each(|it| it.clone_from(&folder));
        Ok(listing)
    }
}
