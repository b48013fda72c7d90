//! Getting a group's reserve before its command starts, and waiting for it in turn.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use vramcap_core::ledger::Chain;
use vramcap_core::per_device::{Identity, PerDevice};
use vramcap_core::reserve::{self, Asks};
use vramcap_core::settings::Policy;

use crate::doctor::{Card, Watcher};
use crate::launch::trial::parse_timeout;
use crate::say;

/// `EX_TEMPFAIL`: it may work later.
pub const NO_ROOM: u8 = 75;
const POLL: Duration = Duration::from_millis(200);

#[derive(Default, clap::Args)]
pub struct Queue {
    /// Wait, first come first served, until the reserve can be had
    #[arg(long, env = "VRAMCAP_QUEUE", value_parser = clap::builder::FalseyValueParser::new())]
    queue: bool,
    /// Wait in the queue for at most this long: 90s, 10m or 2h
    #[arg(long, env = "VRAMCAP_QUEUE_TIMEOUT", value_name = "TIME", value_parser = parse_timeout)]
    queue_timeout: Option<Duration>,
}

/// What to do with a reserve that the group has already.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    KeepIfLarger,
    Replace,
}

impl Queue {
    pub fn is_wanted(&self) -> bool {
        self.queue || self.queue_timeout.is_some()
    }

    /// False, after saying why, if the reserve cannot be had. Otherwise the job keeps its place in
    /// the queue until [`leave`], so that the next one does not start before it.
    pub fn reserve(
        &self,
        (chain, policy): (&Chain, &Policy),
        (sizes, existing): (&PerDevice, Existing),
        card_variables: &[(String, OsString)],
    ) -> Result<bool> {
        let place = chain
            .place
            .as_ref()
            .context("a reserve needs a state_dir that can be written")?;
        // In line from now on: starting the driver takes longer for some than for others.
        place.set_waiting(self.is_wanted());
        let mut watcher = Watcher::start(card_variables)?;
        let cards = watcher
            .cards()
            .context("a reserve needs a GPU, or --simulate")?;
        for device in sizes
            .selectors()
            .filter(|it| !cards.iter().any(|card| it.matches(&card.identity())))
        {
            say(format_args!(
                "reserve names device {device}, which is not visible"
            ));
        }
        let is_kept = |promised: Option<u64>, bytes| {
            existing == Existing::KeepIfLarger && promised.unwrap_or(0) >= bytes
        };
        let wanted = reserve::wanted(chain, sizes, cards.iter().map(Card::identity), is_kept);
        if wanted.is_empty() {
            return Ok(true);
        }
        let (started, mut has_said) = (Instant::now(), false);
        loop {
            // Made anew, because `vramcap set` may have changed a limit.
            let asks = Asks::new(chain, policy, wanted.clone()).map_err(anyhow::Error::msg)?;
            if let Some(why) = asks.why_never() {
                say(why);
                return Ok(false);
            }
            place.set_waiting(self.is_wanted());
            let Err(why) = asks.promise(|card| real_free(&mut watcher, card))? else {
                return Ok(true);
            };
            if !self.is_wanted() {
                let hint = if existing == Existing::Replace {
                    ""
                } else {
                    "; --queue waits for it"
                };
                say(format_args!("cannot have {why}{hint}"));
                return Ok(false);
            }
            if self
                .queue_timeout
                .is_some_and(|most| started.elapsed() >= most)
            {
                say(format_args!("gave up waiting for {why}"));
                return Ok(false);
            }
            if !std::mem::replace(&mut has_said, true) {
                say(format_args!("waiting for {why}"));
            }
            std::thread::sleep(POLL);
        }
    }
}

pub fn leave(chain: &Chain) {
    chain
        .place
        .iter()
        .for_each(|place| place.set_waiting(false));
}

fn real_free(watcher: &mut Watcher, wanted: &Identity) -> Option<u64> {
    let card = watcher
        .cards()
        .ok()?
        .into_iter()
        .find(|card| card.uuid == wanted.uuid)?;
    Some(card.total.saturating_sub(card.others?))
}
