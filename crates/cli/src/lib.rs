//! The `vramcap` command. It starts programs under the preload, and reads their ledgers.

mod cards;
mod commands;
mod container;
mod doctor;
mod exit;
mod explain;
mod fit;
mod flags;
mod job;
mod monitor;
mod preload;
mod process;
mod queue;
mod reporting;
mod run;
mod stderr;

use std::process::ExitCode;

use exit::OWN_FAILURE;
pub use preload::embedded::Embedded;

pub fn main(embedded: &'static Embedded) -> ExitCode {
    embedded.register();
    let served = if process::Witness::is_this_process() {
        process::Witness::serve()
    } else if cards::is_reader_process() {
        cards::answer_all()
    } else {
        return commands::execute();
    };
    served.map_or(OWN_FAILURE.into(), |()| ExitCode::SUCCESS)
}
