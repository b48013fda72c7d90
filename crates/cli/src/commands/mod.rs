//! The command line, with one module for each subcommand.

mod doctor;
mod env;
mod explain;
mod fit;
mod health;
mod manual;
mod preload;
mod run;
mod serve;
mod set;
mod status;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::exit::OWN_FAILURE;
use crate::stderr::say;

const EXAMPLES: &str = "\
Examples:
  vramcap run --limit 8GiB -- python train.py
  vramcap run --headroom 256MiB -- trtllm-build --checkpoint_dir ckpt
  vramcap run --report report.json -- python train.py
  vramcap explain report.json
  vramcap doctor

With no GPU, add --simulate 12GiB to run. For a command's options: vramcap help COMMAND";

/// Makes a GPU look and behave like a smaller one, for unmodified CUDA programs
#[derive(Parser)]
#[command(name = "vramcap", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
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
    Preload(preload::Preload),
    Completions(manual::Completions),
    Man(manual::Man),
}

impl Command {
    fn execute(self) -> anyhow::Result<ExitCode> {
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
            Self::Preload(command) => command.execute(),
            Self::Completions(command) => command.execute(Cli::command()),
            Self::Man(command) => command.execute(Cli::command()),
        }
    }
}

/// Does what the command line says.
pub fn execute() -> ExitCode {
    forget_empty_variables();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            let arguments: Vec<_> = std::env::args_os().skip(1).collect();
            if usage.use_stderr() && arguments.first().is_some_and(|it| it == "env") {
                env::Env::print_failure(&arguments);
            }
            return ExitCode::from(if usage.use_stderr() { OWN_FAILURE } else { 0 });
        }
    };
    cli.command.execute().unwrap_or_else(|error| {
        // Whoever read our output has seen enough.
        if error
            .downcast_ref()
            .is_some_and(|error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        say(format_args!("{error:#}"));
        ExitCode::from(OWN_FAILURE)
    })
}

/// An empty variable counts as unset, which is not how the parser of flags sees it.
fn forget_empty_variables() {
    for (name, value) in std::env::vars_os() {
        if value.is_empty() && run::OWN_VARIABLES.iter().any(|it| name == *it) {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::remove_var(name) };
        }
    }
}
