//! Replays of five reported out-of-memory failures. They make the driver calls that the reports
//! describe, with the reports' sizes. They are not TensorRT, and share no code with the limiter.

mod cuda;
mod huge_context;
mod kv_estimate;
mod pool_growth;
mod tactics;
mod wsl_build;

use std::fmt::Arguments;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use cuda::Cuda;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Replay a reported out-of-memory failure; exits 0 if the job finishes and 1 if it fails
#[derive(Parser)]
#[command(name = "replay")]
enum Replay {
    /// An engine build grows one virtual buffer, matrix by matrix, to the size of a 7B model's weights
    WslBuild(wsl_build::Options),
    /// An autotuner asks for far too much, again and again, and carries on
    Tactics,
    /// An execution context asks for 149,635,638,784 bytes at once
    HugeContext,
    /// A server's stream-ordered pool grows with each request
    PoolGrowth(pool_growth::Options),
    /// A KV cache is sized from free memory, with too thin a margin
    KvEstimate,
}

impl Replay {
    fn run(self) -> Result<()> {
        let cuda = Cuda::start()?;
        let (free, total) = cuda.memory()?;
        say(format_args!(
            "the card shows {} MiB, of which {} MiB are free",
            total / MIB,
            free / MIB
        ));
        match self {
            Self::WslBuild(options) => wsl_build::run(&cuda, &options),
            Self::Tactics => tactics::run(&cuda),
            Self::HugeContext => huge_context::run(&cuda),
            Self::PoolGrowth(options) => pool_growth::run(&cuda, &options),
            Self::KvEstimate => kv_estimate::run(&cuda),
        }
    }
}

/// A closed stdout does not change the job's outcome.
fn say(line: Arguments) {
    let _ = writeln!(io::stdout(), "replay: {line}");
}

fn main() -> ExitCode {
    match Replay::parse().run() {
        Ok(()) => {
            say(format_args!("finished"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "replay: failed: {error:#}");
            ExitCode::FAILURE
        }
    }
}
