//! A job's place among a user's others: its cards, its reserve, its wait, and stepping aside.

mod plan;
mod queued;
mod readings;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vramcap_core::group::ReserveError;
use vramcap_core::units::{Identity, PerDevice};

pub use queued::QueuedJob;

use crate::cards::{Card, Watcher};
use crate::flags::durations::parse_timeout;
use crate::stderr::say;

#[derive(clap::Args)]
#[command(next_help_heading = "Sharing the cards")]
pub struct QueueFlags {
    /// Wait until the reserve can be had
    #[arg(long, env = "VRAMCAP_QUEUE", value_parser = clap::builder::FalseyValueParser::new())]
    queue: bool,
    /// Wait in the queue for at most this long: 90s, 10m or 2h
    #[arg(long, env = "VRAMCAP_QUEUE_TIMEOUT", value_name = "TIME", value_parser = parse_timeout)]
    queue_timeout: Option<Duration>,
    /// Go before jobs with a lower number; the default is 0
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Take the N cards with the most room, and show the command only those
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    gpus: Option<u8>,
    /// Step aside for a job that waits, or for other programs that eat into the headroom
    #[arg(long)]
    pub preemptible: bool,
}

impl QueueFlags {
    pub fn waits(&self) -> bool {
        self.queue || self.queue_timeout.is_some()
    }

    fn check(&self, has_reserve: bool) -> Result<()> {
        let has_a_place = has_reserve || self.preemptible;
        ensure!(
            has_a_place || !self.waits(),
            "--queue waits for a reserve: give --reserve SIZE"
        );
        ensure!(
            has_a_place || self.priority.is_none(),
            "--priority orders jobs that ask for a reserve: give --reserve SIZE"
        );
        Ok(())
    }
}

/// The cards that CUDA can see. Says which of those in `sizes` are not among them.
pub fn visible(watcher: &mut Watcher, sizes: &PerDevice) -> Result<Vec<Identity>> {
    let cards = watcher
        .cards()
        .context("a reserve, --gpus or --preemptible needs a GPU, or --simulate")?;
    let cards: Vec<Identity> = cards.iter().map(Card::identity).collect();
    for device in sizes
        .selectors()
        .filter(|it| !cards.iter().any(|card| it.matches(card)))
    {
        say(format_args!(
            "reserve names device {device}, which is not visible"
        ));
    }
    Ok(cards)
}

/// Says why there is no room. Any other cause is a failure of ours, and is handed back.
pub fn refused(why: ReserveError) -> Result<()> {
    match why.is_temporary() || matches!(why, ReserveError::Never(..)) {
        true => say(why.as_refusal()),
        false => return Err(why.into()),
    }
    Ok(())
}
