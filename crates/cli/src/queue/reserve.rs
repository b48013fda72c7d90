//! What `run` and `set` both do before and after they ask for a reserve.

use anyhow::{Context, Result};
use vramcap_core::group::ReserveError;
use vramcap_core::units::{Identity, PerDevice};

use crate::cards::Card;
use crate::stderr::say;

/// Those of the cards that CUDA can see, if it has `found` any. Says which of the cards in `sizes`
/// are not among them.
pub fn identities(
    found: Result<Vec<Card>>,
    sizes: &PerDevice,
) -> Result<(Vec<Card>, Vec<Identity>)> {
    let found = found.context("a reserve, --gpus or --preemptible needs a GPU, or --simulate")?;
    let cards: Vec<Identity> = found.iter().map(Card::identity).collect();
    for device in sizes
        .selectors()
        .filter(|it| !cards.iter().any(|card| it.matches(card)))
    {
        say(format_args!(
            "reserve names device {device}, which is not visible"
        ));
    }
    Ok((found, cards))
}

/// Says why there is no room. Any other cause is a failure of ours, and is handed back.
pub fn refused(why: ReserveError) -> Result<()> {
    match why.is_for_lack_of_room() {
        true => say(why.as_refusal()),
        false => return Err(why.into()),
    }
    Ok(())
}
