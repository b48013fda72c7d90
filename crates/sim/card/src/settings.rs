//! The `VRAMCAP_SIM_*` variables.

use std::path::PathBuf;
use std::time::Duration;

use crate::models::are_in_wsl;
use crate::{MIB, Model};

/// The most cards that can be simulated.
pub const MAX_CARDS: usize = 16;
/// Keeps sums of sizes far from overflow.
const LARGEST_SIZE: u64 = 1 << 50;
const A_SIZE: &str = "a size in bytes, KiB, MiB or GiB, such as 512MiB";

/// Whose process ids NVML lists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NvmlPids {
    Own,
    Shifted,
    /// Distinct numbers that are no PIDs here.
    Host,
    /// Only the processes of the caller's PID namespace.
    Namespace,
    /// Listed, with no figure for their memory.
    Sizeless,
    None,
}

/// Which kinds of host location a feature accepts.
#[derive(Clone, Copy)]
pub struct HostSupport {
    pub numa: bool,
    pub host: bool,
}

/// What the cards are like. `docs/development/simulator.md` describes each setting.
pub struct Settings {
    /// With the variables that override a model's figures applied.
    pub cards: Vec<Model>,
    pub serial: Option<u32>,
    pub dir: Option<PathBuf>,
    pub page: u64,
    pub chunk: u64,
    pub context_time: Duration,
    pub module: u64,
    pub graph_node: u64,
    pub nvml_pids: NvmlPids,
    pub host_vmm: HostSupport,
    pub host_pools: HostSupport,
    pub pinned: u64,
    /// How much of an integrated card's available memory the page cache fills, at most.
    pub cache: u64,
    pub wsl: bool,
    pub blind: bool,
    /// How much of the desktop's memory NVML does not see.
    pub nvml_misses: u64,
    pub published_times: bool,
    /// NVML's calls about a device hang for as long as this file exists.
    pub nvml_hangs_while: Option<PathBuf>,
    pub lazy_managed: bool,
    pub fabric_denied: bool,
    /// A pool can be asked for its location, type and size limit, which CUDA 13.0 cannot do.
    pub pools_describe_themselves: bool,
}

impl Settings {
    /// Reads the environment; the error names the variable and what it accepts.
    pub fn from_env() -> Result<Self, String> {
        let cards = cards_from_env()?;
        let wsl = Self::is_wsl(&cards)?;
        let is_cuda_13_0 = read("CUDA", false, "13.0 or 13.2", |text| {
            matches!(text, "13.0" | "13.2").then_some(text == "13.0")
        })?;
        let host_support = |name, host: bool| {
            let default = HostSupport {
                numa: !wsl,
                host: host && !wsl,
            };
            read(name, default, "numa, host, both or off", |text| {
                let (numa, host) = (
                    matches!(text, "numa" | "both"),
                    matches!(text, "host" | "both"),
                );
                (numa || host || text == "off").then_some(HostSupport { numa, host })
            })
        };
        let pids = if wsl {
            NvmlPids::Sizeless
        } else {
            NvmlPids::Own
        };
        Ok(Self {
            cards,
            serial: read("SERIAL", None, "up to 8 hexadecimal digits", |text| {
                u32::from_str_radix(text, 16).ok().map(Some)
            })?,
            dir: path("DIR"),
            page: read("PAGE", 2 * MIB, "a power of two, 4KiB or more", |text| {
                size(text).filter(|page| page.is_power_of_two() && *page >= 4096)
            })?,
            chunk: read(
                "CHUNK",
                32 * MIB,
                "a multiple of 4KiB, such as 32MiB",
                |text| size(text).filter(|chunk| *chunk > 0 && chunk.is_multiple_of(4096)),
            )?,
            context_time: read("CONTEXT_MS", Duration::ZERO, "whole milliseconds", |text| {
                text.parse().ok().map(Duration::from_millis)
            })?,
            module: read("MODULE", 0, A_SIZE, size)?,
            graph_node: read("GRAPH_NODE", 0, A_SIZE, size)?,
            nvml_pids: read(
                "NVML_PIDS",
                pids,
                "own, shifted, host, namespace, sizeless or none",
                |text| match text {
                    "own" => Some(NvmlPids::Own),
                    "shifted" => Some(NvmlPids::Shifted),
                    "host" => Some(NvmlPids::Host),
                    "namespace" => Some(NvmlPids::Namespace),
                    "sizeless" => Some(NvmlPids::Sizeless),
                    "none" => Some(NvmlPids::None),
                    _ => None,
                },
            )?,
            host_vmm: host_support("HOST_VMM", false)?,
            host_pools: host_support("HOST_POOLS", is_cuda_13_0)?,
            pinned: read(
                "PINNED",
                if wsl { 500 * MIB } else { u64::MAX },
                A_SIZE,
                |text| {
                    if text == "unlimited" {
                        Some(u64::MAX)
                    } else {
                        size(text)
                    }
                },
            )?,
            cache: read("CACHE", 64 << 30, A_SIZE, size)?,
            wsl,
            blind: read("BLIND", false, "0 or 1", switch)?,
            nvml_misses: read("NVML_MISSES", 0, A_SIZE, size)?,
            published_times: read("TIMES", false, "none or published", |text| {
                matches!(text, "none" | "published").then_some(text == "published")
            })?,
            nvml_hangs_while: path("NVML_HANGS_WHILE"),
            lazy_managed: read("LAZY_MANAGED", false, "0 or 1", switch)?,
            fabric_denied: read("FABRIC", false, "unsupported or denied", |text| {
                matches!(text, "unsupported" | "denied").then_some(text == "denied")
            })?,
            pools_describe_themselves: !is_cuda_13_0,
        })
    }

    /// Whether these cards get WSL's driver: the variable decides, and otherwise their models do.
    /// An error says why no one machine has them all.
    pub fn is_wsl(cards: &[Model]) -> Result<bool, String> {
        if let Some(card) = cards.iter().find(|it| it.integrated && cards.len() > 1) {
            return Err(format!(
                "{} is a whole machine, and has no other card",
                card.key
            ));
        }
        read("WSL", None, "0 or 1", |text| switch(text).map(Some))?
            .map_or_else(|| are_in_wsl(cards), Ok)
    }
}

fn cards_from_env() -> Result<Vec<Model>, String> {
    let expected = format!(
        "1 to 16 sizes or names, such as 12GiB,h100; the names are {}",
        Model::keys()
    );
    let mut cards = read("CARDS", vec![Model::of_size(12 << 30)], &expected, models)?;
    for card in &mut cards {
        let reserve = read("RESERVE", card.nvml_total - card.cuda_total, A_SIZE, size)?;
        card.nvml_total = card.cuda_total + reserve;
        card.context = read("CONTEXT", card.context, A_SIZE, size)?;
        card.first_launch = read("FIRST_LAUNCH", card.first_launch, A_SIZE, size)?;
        card.desktop = read("DESKTOP", card.desktop, A_SIZE, size)?;
    }
    Ok(cards)
}

fn read<T>(
    name: &str,
    default: T,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<T, String> {
    let name = format!("VRAMCAP_SIM_{name}");
    match std::env::var_os(&name).filter(|value| !value.is_empty()) {
        None => Ok(default),
        Some(value) => value
            .to_str()
            .and_then(|text| parse(text.trim()))
            .ok_or_else(|| format!("invalid {name} {value:?}: expected {expected}")),
    }
}

fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(format!("VRAMCAP_SIM_{name}"));
    value.filter(|value| !value.is_empty()).map(Into::into)
}

fn switch(text: &str) -> Option<bool> {
    matches!(text, "0" | "1").then_some(text == "1")
}

fn size(text: &str) -> Option<u64> {
    let units = [("KiB", 1 << 10), ("MiB", MIB), ("GiB", 1 << 30), ("", 1)];
    let (number, unit) = units
        .into_iter()
        .find_map(|(name, unit)| Some((text.strip_suffix(name)?, unit)))?;
    number
        .trim()
        .parse::<u64>()
        .ok()?
        .checked_mul(unit)
        .filter(|size| *size <= LARGEST_SIZE)
}

fn models(text: &str) -> Option<Vec<Model>> {
    let of_size = |text| size(text).filter(|total| *total > 0).map(Model::of_size);
    let models: Vec<Model> = text
        .split(',')
        .map(str::trim)
        .map(|one| Model::named(one).or_else(|| of_size(one)))
        .collect::<Option<_>>()?;
    (models.len() <= MAX_CARDS).then_some(models)
}
