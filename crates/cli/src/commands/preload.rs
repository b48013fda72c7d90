//! `vramcap preload`: the library in every program of the machine.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use vramcap_core::os;
use vramcap_core::settings::{Key, SYSTEM_FILE, Settings, UserBudget};

use crate::preload::libraries::{self, Wish};
use crate::preload::machine::{self, LIST};

/// Put the library into every program of this machine, through /etc/ld.so.preload
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo vramcap preload on
  vramcap preload
  sudo vramcap preload off

This makes the policy in /etc/vramcap/config.toml bind logins, services and all else that starts
from then on. After an upgrade, turn it on again. With no word, it says which holds, and exits 1
if it is off.")]
pub struct Preload {
    switch: Option<Switch>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

impl Preload {
    pub fn execute(self) -> Result<ExitCode> {
        if let Some(switch) = self.switch {
            ensure!(os::user_id() == 0, "changing {LIST} needs root");
            let library = match switch {
                Switch::On => check_the_policy()
                    .and_then(|()| libraries::preload(Wish::Listed))
                    .map(Some)?,
                Switch::Off => None,
            };
            machine::list(library.as_deref())?;
        }
        let listed = machine::listed()?;
        match &listed {
            Some(library) => writeln!(io::stdout(), "on: {LIST} names {library:?}")?,
            None => writeln!(io::stdout(), "off: {LIST} does not name the library")?,
        }
        Ok(u8::from(self.switch.is_none() && listed.is_none()).into())
    }
}

/// With a mistake in it, no program on the machine could start CUDA.
fn check_the_policy() -> Result<()> {
    if std::path::Path::new(SYSTEM_FILE).exists() {
        Settings::from_sources(&[(Key::Config, SYSTEM_FILE.into())], &<_>::default())?;
    }
    Ok(UserBudget::load().map(drop)?)
}
