//! `--simulate`: the simulated card in place of a GPU.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Error, Result};
use vramcap_core::units::{Size, SizeError};
use vramcap_sim_card::{Model, Settings};

use crate::preload::libraries;

const SHARED_STATE: &str = "VRAMCAP_SIM_DIR";

#[derive(Clone, clap::Args)]
pub struct Simulate {
    /// Use a simulated card, with no GPU: a name such as h100, or a size; l4,8GiB gives two
    #[arg(long, value_name = "SIZE|CARD", value_parser = parse_cards)]
    simulate: Option<Cards>,
}

/// A type of its own, because clap takes a `Vec` for a flag that is repeated.
#[derive(Clone)]
struct Cards(Vec<Model>);

fn parse_cards(text: &str) -> Result<Cards, String> {
    let parse = |card: &str| {
        if card.starts_with(char::is_alphabetic) {
            return Model::named(card).ok_or_else(|| {
                let known = Model::keys();
                format!("unknown card {card:?}: expected a size, such as 12GiB, or one of {known}")
            });
        }
        match card.parse() {
            Ok(Size::Bytes(bytes @ 1..)) => Ok(Model::of_size(bytes)),
            Ok(_) => Err("expected the size of a card, such as 12GiB".to_owned()),
            Err(SizeError::NoUnit) if text.contains(',') => Err(SizeError::Comma.to_string()),
            Err(error) => Err(error.to_string()),
        }
    };
    let cards = text.split(',').map(str::trim).map(parse);
    cards.collect::<Result<_, _>>().map(Cards)
}

impl Simulate {
    pub fn is_given(&self) -> bool {
        self.simulate.is_some()
    }

    /// Whether the card is this command's alone.
    pub fn is_private(&self) -> bool {
        self.is_given() && given(SHARED_STATE).is_none()
    }

    /// What a process tree must preload; nothing without `--simulate`.
    pub fn runtime(&self) -> Result<Vec<PathBuf>> {
        match self.simulate {
            Some(_) => Ok([
                libraries::simulated_runtime()?,
                Vec::from_iter(self.machine()?),
            ]
            .concat()),
            None => Ok(Vec::new()),
        }
    }

    /// What even a process that reads the real figures must preload, on an integrated card.
    pub fn machine(&self) -> Result<Option<PathBuf>> {
        let Some(Cards(cards)) = &self.simulate else {
            return Ok(libraries::inherited_machine());
        };
        let is_integrated = cards.iter().any(|it| it.integrated);
        is_integrated.then(libraries::simulated_machine).transpose()
    }

    /// The variables that put a process tree on the card; none without `--simulate`.
    ///
    /// The tree shares the card through `folder`, unless the user has named another.
    pub fn variables(&self, folder: &Path) -> Result<Vec<(String, OsString)>> {
        let Some(Cards(cards)) = &self.simulate else {
            return Ok(Vec::new());
        };
        let wsl = Settings::is_wsl(cards).map_err(Error::msg)?;
        let mut library_path = libraries::simulated_card(wsl)?.into_os_string();
        if let Some(existing) = given("LD_LIBRARY_PATH") {
            library_path.extend([":".into(), existing]);
        }
        let spelled: Vec<String> = cards.iter().map(spell).collect();
        let mut variables = vec![
            ("LD_LIBRARY_PATH".into(), library_path),
            ("VRAMCAP_SIM_CARDS".into(), spelled.join(",").into()),
        ];
        match given(SHARED_STATE) {
            Some(shared) => variables.push((SHARED_STATE.into(), shared)),
            None => variables.extend([
                (SHARED_STATE.into(), folder.into()),
                ("VRAMCAP_SIM_SERIAL".into(), serial()?.into()),
            ]),
        }
        Ok(variables)
    }
}

fn given(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// A card as the simulated driver takes it.
fn spell(card: &Model) -> String {
    match card.key {
        "" => card.cuda_total.to_string(),
        key => key.to_owned(),
    }
}

/// The end of a private card's UUID. It is drawn once, because `doctor` and `fit` start several trees
/// in turn and must find the same card in each.
fn serial() -> Result<String> {
    static SERIAL: OnceLock<u32> = OnceLock::new();
    let drawn = getrandom::u32().map_err(Error::msg)?;
    Ok(format!("{:08x}", SERIAL.get_or_init(|| drawn)))
}
