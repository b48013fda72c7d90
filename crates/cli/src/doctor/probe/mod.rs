//! What `doctor` does in child processes: everything that touches the driver.
//!
//! A probe prints one line of JSON, `{"Ok": …}` or `{"Err": "why"}`.

mod plugin;
mod routes;
mod spill;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use cudarc::driver::sys;
use serde::Serialize;
use vramcap_core::units::MIB;

use crate::cards::cuda::Cuda;
use crate::cards::{api, survey};
pub use routes::{Route, RouteAnswer};
pub use spill::SpillKind;

/// The limit that routes and spill are tried under.
pub const CAP: u64 = 64 * MIB;

/// Makes `vramcap doctor` run one probe. A hidden subcommand would show in shell completions.
pub const VARIABLE: &str = "VRAMCAP_DOCTOR_PROBE";

#[derive(Parser)]
#[command(no_binary_name = true)]
pub enum Probe {
    Survey,
    Context { device: i32 },
    Route { route: Route },
    Spill { kind: SpillKind, most: u64 },
}

impl Probe {
    pub fn asked_for() -> Option<Result<Self, clap::Error>> {
        let words = std::env::var(VARIABLE).ok()?;
        Some(Self::try_parse_from(words.split(' ')))
    }

    pub fn execute(self) -> Result<ExitCode> {
        match self {
            Self::Survey => {
                api::bypass_the_preload();
                answer(survey::take())
            }
            Self::Context { device } => answer(hold_some_memory(device)),
            Self::Route { route } => answer(route.go_past_the_cap()),
            Self::Spill { kind, most } => answer(kind.largest(most)),
        }
    }
}

fn answer(result: Result<impl Serialize>) -> Result<ExitCode> {
    let json = serde_json::to_string(&result.map_err(|error| format!("{error:#}")))?;
    // On a line of its own, whatever the driver has printed.
    writeln!(io::stdout(), "\n{json}")?;
    Ok(ExitCode::SUCCESS)
}

/// Gives the library something to compare NVML's figure for this process with.
fn hold_some_memory(device: i32) -> Result<()> {
    let cuda = Cuda::with_context(device)?;
    cuda.alloc(CAP / 4)?;
    api::call!(cuda, sys::cuMemGetInfo_v2(&mut 0, &mut 0))
}
