//! The `vramcap` command. It starts programs under the preload, and reads their ledgers.

mod around;
mod cards;
mod commands;
mod doctor;
mod durations;
mod embedded;
mod explain;
mod fit;
mod flags;
mod gates;
mod inbox;
mod launch;
mod monitor;
mod oversight;
mod queue;
mod trace;
mod users;

use std::process::ExitCode;

use clap::Parser;
pub use embedded::Embedded;
use vramcap_core::units::printable;

/// Our own failures, kept apart from a wrapped command's as `env` and `timeout` do.
const OWN_FAILURE: u8 = 125;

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
    command: commands::Command,
}

/// Says one line on stderr, which may be closed.
fn say(message: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(
        std::io::stderr(),
        "vramcap: {}",
        printable(&message.to_string())
    );
}

/// An empty variable counts as unset, which is not how the parser of flags sees it.
fn forget_empty_variables() {
    for (name, value) in std::env::vars_os() {
        if value.is_empty() && commands::RUN_VARIABLES.iter().any(|it| name == *it) {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::remove_var(name) };
        }
    }
}

pub fn main(embedded: &'static Embedded) -> ExitCode {
    embedded.register();
    if launch::Witness::is_this_process() {
        return launch::Witness::serve().map_or(OWN_FAILURE.into(), |()| ExitCode::SUCCESS);
    }
    if cards::Watcher::is_this_process() {
        return cards::Watcher::serve().map_or(OWN_FAILURE.into(), |()| ExitCode::SUCCESS);
    }
    forget_empty_variables();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            let arguments: Vec<_> = std::env::args_os().skip(1).collect();
            if usage.use_stderr() && arguments.first().is_some_and(|it| it == "env") {
                commands::Env::print_failure(&arguments);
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
