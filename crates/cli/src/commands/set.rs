//! `vramcap set`: a change to a living group's budget.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use vramcap_core::group::{self, Ask, Entrant, Queue, Unread};
use vramcap_core::history::LimitHistory;
use vramcap_core::ledger::{CardEntry, Chain, Ledger};
use vramcap_core::settings::{Budget, Key, Limits, Origin, Settings, UserBudget};
use vramcap_core::store::StateDir;
use vramcap_core::units::{Human, Identity, Label, PerDevice, lineage};

use crate::cards::Reader;
use crate::exit::NO_ROOM;
use crate::flags::{KeySet, SettingFlags};
use crate::monitor::above::Above;
use crate::monitor::snapshot::Group;
use crate::monitor::{self, Whereabouts, table};
use crate::queue;
use crate::stderr::say;

struct BudgetKeys;

impl KeySet for BudgetKeys {
    const KEYS: &[Key] = Key::OF_GROUP;
}

struct ReserveKey;

impl KeySet for ReserveKey {
    const KEYS: &[Key] = &[Key::Reserve];
}

/// Change a living group's limits; each member follows at its next call
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap set triton --limit 6GiB
  vramcap set triton --limit 1=4GiB --spill 2GiB
  vramcap set triton --limit none --headroom 0
  sudo vramcap set --user alice team/job --limit 4GiB

Only what the flags name is changed: sizes in variables and config files are left out.")]
pub struct Set {
    /// The group to change
    group: String,
    /// Whose group it is; this needs root
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    reserve: SettingFlags<ReserveKey>,
    #[command(flatten)]
    changes: SettingFlags<BudgetKeys>,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
}

impl Set {
    pub fn execute(self) -> Result<ExitCode> {
        let name = monitor::check_name(&self.group)?;
        ensure!(
            !self.changes.given.is_empty() || !self.reserve.given.is_empty(),
            "nothing to change: give a setting, such as --limit 6GiB"
        );
        let mut asked = Budget::default();
        for (key, value) in &self.changes.given {
            let set = asked.set(*key, &value.to_string_lossy());
            set.with_context(|| format!("invalid --{} {value:?}", key.flag()))?;
        }
        let mut settings = self.settings.load()?;
        settings.reserve = <_>::default();
        for (key, value) in &self.reserve.given {
            settings.set(*key, value, Origin::Flag)?;
        }
        if let Some(user) = &self.user {
            let given = self.changes.given.iter().chain(&self.reserve.given);
            let flags =
                given.flat_map(|(key, value)| [format!("--{}", key.flag()).into(), value.clone()]);
            let arguments = ["set".into(), name.into()].into_iter().chain(flags);
            return monitor::as_user(user, &settings, arguments.collect());
        }
        monitor::open(&settings.state_dir, name)?;
        (settings.group, settings.from_run.nests) = (Some(name.into()), Vec::new());
        let policy = UserBudget::load()?;
        let chain = group::enter(
            &settings,
            &policy,
            (Entrant::Other, &Label::default()),
            drop,
        )?;
        if !self.change(&chain, &asked, &settings)? {
            return Ok(NO_ROOM.into());
        }

        let folder = StateDir::new(&settings.state_dir);
        tell_the_groups_inside(&folder, name, &policy);
        let above = Above::of(&folder, name, Some(&policy));
        let group = Group::of(chain.own_group(), &above)?;
        warn_of_stricter_budgets(&asked, &group, &above, &policy.user);
        warn_of_unknown_devices(&asked, chain.own_group());
        for device in group
            .devices
            .iter()
            .filter(|it| it.capped && it.used > it.limit)
        {
            say(format_args!(
                "device {} holds {}, above its limit of {}: nothing is freed, and growth is refused",
                device.index,
                Human(device.used),
                Human(device.limit)
            ));
        }
        writeln!(io::stdout(), "{name}: {}", table::settings(&group))?;
        Ok(ExitCode::SUCCESS)
    }

    /// False, after saying why, if the reserve cannot be had. Nothing is changed then.
    fn change(&self, chain: &Chain, asked: &Budget, settings: &Settings) -> Result<bool> {
        let (sizes, reader) = (&settings.reserve.0, Reader::new([]));
        let (found, visible) = match self.reserve.given.is_empty() {
            true => <_>::default(),
            false => queue::identities(reader.cards().wait(), sizes)?,
        };
        let asks = Ask::each(0, sizes, &cards_to_set(chain, sizes, visible));
        let real_free = |card: &Identity| {
            if found
                .iter()
                .any(|it| it.uuid == card.uuid && it.others.is_none())
            {
                return Ok(None);
            }
            let answer = reader.free(vec![card.uuid.clone()]).wait();
            answer
                .ok()
                .and_then(|mut it| it.pop()?)
                .map(Some)
                .ok_or(Unread)
        };
        let cuts = match group::change(chain, asked, &asks, real_free) {
            Ok(cuts) => cuts,
            Err(why) => return queue::refused(why).map(|()| false),
        };
        for cut in cuts {
            say(format_args!(
                "the limit of {} cuts the {} that is reserved in this group on device {}",
                Human(cut.limit),
                Human(cut.reserved),
                cut.card.index
            ));
        }
        chain.machine().leave();
        if asks
            .iter()
            .any(|it| it.bytes > 0 && it.present(chain).is_none())
        {
            say(
                "nothing is reserved: all of the group's jobs are waiting, and a waiter holds nothing",
            );
            return Ok(false);
        }
        Ok(true)
    }
}

/// A reserve stays on the cards that it was made for, or that the group's jobs were given. Only a
/// card that `sizes` names can be added to those.
fn cards_to_set(chain: &Chain, sizes: &PerDevice, mut visible: Vec<Identity>) -> Vec<Identity> {
    let Some(root) = chain.root().filter(|_| !visible.is_empty()) else {
        return visible;
    };
    let known = root.ledger.cards().all();
    let has_reserve = |card: &&CardEntry| {
        let asks = Ask::each(0, &PerDevice::everywhere(0), [&card.identity()]);
        asks.iter().any(|it| it.present(chain).is_some())
    };
    let mut jobs = Queue(&root.ledger).entries();
    jobs.retain(|it| !it.is_waiting() && it.path.contains(&chain.own_group().id()));
    let has_job = |card: &&CardEntry| jobs.iter().any(|it| it.wish(card.key()).is_some());
    let mut own: Vec<Identity> = known
        .iter()
        .filter(has_reserve)
        .map(CardEntry::identity)
        .collect();
    if own.is_empty() {
        own = known
            .iter()
            .filter(has_job)
            .map(CardEntry::identity)
            .collect();
    }
    let is_named = |card: &Identity| sizes.selectors().any(|it| it.matches(card));
    visible.retain(|card| {
        own.is_empty() || (is_named(card) && !own.iter().any(|it| it.uuid == card.uuid))
    });
    [own, visible].concat()
}

/// Their idle members would not note the change, and a report is made from one ledger alone.
fn tell_the_groups_inside(folder: &StateDir, name: &str, policy: &UserBudget) {
    let mut names = folder.group_names().unwrap_or_default();
    names.retain(|it| lineage(it).any(|it| it == name));
    for inner in names {
        let above = Above::of(folder, &inner, Some(policy));
        if let (Ok(Some(store)), Some(budgets)) = (folder.open(&inner), above.budgets()) {
            for card in Ledger::from(store).cards().all() {
                let limits = Limits::within(budgets.iter().copied(), &card.identity());
                LimitHistory(card).note_limits_above(&limits);
            }
        }
    }
}

fn warn_of_stricter_budgets(asked: &Budget, group: &Group, above: &Above, user: &str) {
    let of_parents = above.parents.iter().map(|(ledger, budget)| {
        let name = ledger.name().unwrap_or_default();
        (format!("group {name:?}"), budget)
    });
    let of_user = above.of_user.iter().map(|it| (format!("user {user}"), it));
    for (whose, budget) in of_parents.chain(of_user) {
        for (key, sizes) in asked.given() {
            let Some((_, theirs)) = budget.given().find(|it| it.0 == key) else {
                continue;
            };
            let mut cards: Vec<_> = group.devices.iter().map(|it| it.identity()).collect();
            // Plain sizes can be compared before any card is known.
            if !sizes.depends_on_the_card() && !theirs.depends_on_the_card() {
                cards.push(Identity::default());
            }
            let is_looser = |card: &Identity| {
                let looser = budget.limits(card).loosened_by(asked, card);
                budget.covers(key, card) && looser.contains(&key)
            };
            if cards.iter().any(is_looser) {
                say(format_args!(
                    "--{} {} has no effect beyond the stricter {} of {whose}, which still holds",
                    key.flag(),
                    asked.spell(key),
                    budget.spell(key),
                ));
            }
        }
    }
}

/// Only a warning: a member may yet come to use the device.
fn warn_of_unknown_devices(asked: &Budget, ledger: &Ledger) {
    let cards = ledger.cards().all();
    for (key, device) in asked.selectors() {
        if !cards.iter().any(|card| device.matches(&card.identity())) {
            say(format_args!(
                "--{} names device {device}, which no member has used so far",
                key.flag()
            ));
        }
    }
}
