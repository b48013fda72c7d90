//! The flags of `run` that concern the queue.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::flags::durations::parse_timeout;

#[derive(clap::Args)]
#[command(next_help_heading = "Sharing the cards")]
pub struct QueueFlags {
    /// Wait until the reserve can be had
    #[arg(long, env = "VRAMCAP_QUEUE", value_parser = clap::builder::FalseyValueParser::new())]
    queue: bool,
    /// Wait in the queue for at most this long: 90s, 10m or 2h
    #[arg(long, env = "VRAMCAP_QUEUE_TIMEOUT", value_name = "TIME", value_parser = parse_timeout)]
    pub queue_timeout: Option<Duration>,
    /// Go before jobs with a lower number; the default is 0
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(super) priority: Option<i32>,
    /// Take the N cards with the most room, and show the command only those
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    pub(super) gpus: Option<u8>,
    /// Step aside for a job that waits, or for other programs that eat into the headroom
    #[arg(long)]
    pub preemptible: bool,
}

impl QueueFlags {
    pub fn waits(&self) -> bool {
        self.queue || self.queue_timeout.is_some()
    }

    pub(super) fn check(&self, has_reserve: bool) -> Result<()> {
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
