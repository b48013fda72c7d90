//! One module for each subcommand.

mod doctor;
mod env;
mod explain;
mod fit;
mod health;
mod manual;
mod run;
mod serve;
mod set;
mod status;
mod top;

use std::process::ExitCode;

pub use env::Env;
pub use run::OWN_VARIABLES as RUN_VARIABLES;

#[derive(clap::Subcommand)]
pub enum Command {
    Run(run::Run),
    Status(status::Status),
    Top(top::Top),
    Set(set::Set),
    Health(health::Health),
    Serve(serve::Serve),
    Explain(explain::Explain),
    Fit(fit::Fit),
    Doctor(doctor::Doctor),
    Env(env::Env),
    Completions(manual::Completions),
    Man(manual::Man),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(command) => command.execute(),
            Self::Status(command) => command.execute(),
            Self::Top(command) => command.execute(),
            Self::Set(command) => command.execute(),
            Self::Health(command) => command.execute(),
            Self::Serve(command) => command.execute(),
            Self::Explain(command) => command.execute(),
            Self::Fit(command) => command.execute(),
            Self::Doctor(command) => command.execute(),
            Self::Env(command) => command.execute(),
            Self::Completions(command) => command.execute(),
            Self::Man(command) => command.execute(),
        }
    }
}
