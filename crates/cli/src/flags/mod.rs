//! Flags for settings, made from the core's table of keys.

pub mod durations;

use std::ffi::OsString;
use std::marker::PhantomData;

use clap::{Arg, ArgMatches, Command, value_parser};
use vramcap_core::settings::{Key, Settings, SettingsError};

/// Which settings a subcommand takes.
pub trait KeySet {
    const KEYS: &[Key];
}

pub struct AllKeys;

impl KeySet for AllKeys {
    const KEYS: &[Key] = Key::ALL;
}

pub struct SettingFlags<Set = AllKeys> {
    pub given: Vec<(Key, OsString)>,
    set: PhantomData<Set>,
}

impl<Set> SettingFlags<Set> {
    /// These flags, over the variables and the config file.
    pub fn load(&self) -> Result<Settings, SettingsError> {
        Settings::load(&self.given)
    }
}

impl<Set: KeySet> clap::Args for SettingFlags<Set> {
    fn augment_args(command: Command) -> Command {
        command.args(Set::KEYS.iter().map(|key| {
            let is_switch = key.value_name() == "BOOL";
            Arg::new(key.name())
                .num_args(usize::from(!is_switch)..=1)
                .default_missing_values(is_switch.then_some("true"))
                .long(key.flag())
                .value_name(key.value_name())
                .value_parser(value_parser!(OsString))
                // So that `-1G` is refused as a negative size, not as an unknown flag.
                .allow_hyphen_values(key.value_name() == "SIZE")
                .help(key.help())
                .help_heading("Settings")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<Set: KeySet> clap::FromArgMatches for SettingFlags<Set> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let value = |key: &Key| Some((*key, matches.get_one::<OsString>(key.name())?.clone()));
        Ok(Self {
            given: Set::KEYS.iter().filter_map(value).collect(),
            set: PhantomData,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
