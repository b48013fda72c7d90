//! `--simulate`: the simulated card in place of a GPU.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use vramcap_core::size::{Size, SizeError};

use super::libraries;

const SHARED_STATE: &str = "VRAMCAP_SIM_DIR";

#[derive(Clone, clap::Args)]
pub struct Simulate {
    /// Use a simulated card of this size, with no GPU; 12GiB,8GiB gives two
    #[arg(long, value_name = "SIZE", value_parser = parse_cards)]
    simulate: Option<String>,
}

/// The cards' sizes in bytes, as the simulated driver takes them.
fn parse_cards(text: &str) -> Result<String, String> {
    let bytes = |card: &str| match card.parse() {
        Ok(Size::Bytes(bytes @ 1..)) => Ok(bytes.to_string()),
        Ok(_) => Err("expected the size of a card, such as 12GiB".to_owned()),
        Err(SizeError::NoUnit) if text.contains(',') => Err(SizeError::Comma.to_string()),
        Err(error) => Err(error.to_string()),
    };
    Ok(text
        .split(',')
        .map(bytes)
        .collect::<Result<Vec<_>, _>>()?
        .join(","))
}

impl Simulate {
    /// What a process tree must preload; nothing without `--simulate`.
    pub fn runtime(&self) -> Result<Vec<PathBuf>> {
        match self.simulate {
            Some(_) => libraries::simulated_runtime(),
            None => Ok(Vec::new()),
        }
    }

    /// The variables that put a process tree on the card; none without `--simulate`.
    ///
    /// The tree shares the card through `folder`, unless the user has named another.
    pub fn variables(&self, folder: &Path) -> Result<Vec<(String, OsString)>> {
        let Some(cards) = &self.simulate else {
            return Ok(Vec::new());
        };
        let given = |name| env::var_os(name).filter(|value| !value.is_empty());
        let wsl = given("VRAMCAP_SIM_WSL").is_some_and(|value| value == "1");
        let mut library_path = libraries::simulated_card(wsl)?.into_os_string();
        if let Some(existing) = given("LD_LIBRARY_PATH") {
            library_path.extend([":".into(), existing]);
        }
        Ok(vec![
            ("LD_LIBRARY_PATH".into(), library_path),
            ("VRAMCAP_SIM_CARDS".into(), cards.into()),
            (
                SHARED_STATE.into(),
                given(SHARED_STATE).unwrap_or_else(|| folder.into()),
            ),
        ])
    }
}
