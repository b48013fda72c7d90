//! `vramcap set`: a change to a living group's budget.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use vramcap_core::group::{self, Ask, OtherUsers};
use vramcap_core::ledger::{Chain, Ledger};
use vramcap_core::settings::{Budget, Key, Origin, Settings, UserBudget};
use vramcap_core::units::{Human, Identity, Label};

use crate::cards::Reader;
use crate::exit::NO_ROOM;
use crate::flags::{KeySet, SettingFlags};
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
        let chain = group::enter(&settings, &UserBudget::load()?, &Label::default(), drop)?;
        if !self.change(&chain, &asked, &settings)? {
            return Ok(NO_ROOM.into());
        }

        let group = Group::of(chain.own_group())?;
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
        let (sizes, mut asks, reader) = (&settings.reserve.0, Vec::new(), Reader::new([]));
        if !self.reserve.given.is_empty() {
            let cards = queue::visible(&reader, sizes)?;
            asks = Ask::each(0, sizes, &cards);
        }
        let other_users = OtherUsers::of(&UserBudget::load()?);
        let real_free =
            |card: &Identity| other_users.leave(|| card.clone(), || reader.free_now(&card.uuid));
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
        Ok(true)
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
