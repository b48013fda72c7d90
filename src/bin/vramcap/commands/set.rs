//! `vramcap set`: a change to a living group's budget.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use vramcap_core::budget::Budget;
use vramcap_core::join;
use vramcap_core::label::Label;
use vramcap_core::ledger::Ledger;
use vramcap_core::settings::{Key, Origin, Policy, Settings};
use vramcap_core::size::Human;

use crate::flags::{KeySet, SettingFlags};
use crate::monitor::snapshot::Group;
use crate::monitor::{self, Whereabouts, table};
use crate::queue::{self, Existing, Queue};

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
        self.apply(&mut asked).map_err(anyhow::Error::msg)?;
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
        let ledger = monitor::open(&settings.state_dir, name)?;
        ledger.change_budget(|budget| self.apply(budget))?;
        if !self.reserve.given.is_empty() && !change_reserve(settings, name)? {
            return Ok(queue::NO_ROOM.into());
        }

        let group = Group::of(&ledger)?;
        warn_of_unknown_devices(&asked, &ledger);
        for device in group
            .devices
            .iter()
            .filter(|it| it.capped && it.used > it.limit)
        {
            crate::say(format_args!(
                "device {} holds {}, above its limit of {}: nothing is freed, and growth is refused",
                device.index,
                Human(device.used),
                Human(device.limit)
            ));
        }
        writeln!(io::stdout(), "{name}: {}", table::settings(&group))?;
        Ok(ExitCode::SUCCESS)
    }

    fn apply(&self, budget: &mut Budget) -> Result<(), String> {
        self.changes.given.iter().try_for_each(|(key, value)| {
            budget
                .set(*key, &value.to_string_lossy())
                .map_err(|cause| format!("invalid --{} {value:?}: {cause}", key.flag()))
        })
    }
}

fn change_reserve(settings: Settings, name: &str) -> Result<bool> {
    let (group, policy) = (Some(name.into()), Policy::load()?);
    let settings = Settings {
        group,
        from_run: <_>::default(),
        ..settings
    };
    let (chain, _) = join::enter(&settings, &policy, &Label::default())?;
    let sizes = (&settings.reserve.0, Existing::Replace);
    Queue::default().reserve((&chain, &policy), sizes, &[])
}

/// Only a warning: a member may yet come to use the device.
fn warn_of_unknown_devices(asked: &Budget, ledger: &Ledger) {
    let cards = ledger.cards();
    for (key, device) in asked.selectors() {
        if !cards
            .iter()
            .any(|card| device.matches(&ledger.identity(*card)))
        {
            crate::say(format_args!(
                "--{} names device {device}, which no member has used so far",
                key.flag()
            ));
        }
    }
}
