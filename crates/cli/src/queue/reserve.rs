//! What `run` and `set` both do before and after they ask for a reserve.

use anyhow::{Context, Result};
use vramcap_core::group::ReserveError;
use vramcap_core::units::{Identity, PerDevice};

use crate::cards::{Card, Reader};
use crate::stderr::say;

/// The cards that CUDA can see. Says which of those in `sizes` are not among them.
pub fn visible(reader: &Reader, sizes: &PerDevice) -> Result<Vec<Identity>> {
    let cards = reader
        .cards()
        .wait()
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
