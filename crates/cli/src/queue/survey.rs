//! Finds out which cards a job can see. That starts the driver, which can take any time.

use std::time::Duration;

use anyhow::{Result, ensure};
use vramcap_core::group::Place;
use vramcap_core::units::{Identity, PerDevice};

use super::readings::Readings;
use super::reserve::identities;
use crate::cards::visibility::{Numbering, PendingNumbering};
use crate::cards::{Card, Pending, Reader};

/// An answer that takes longer is picked up at a later call.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct Survey<'a> {
    reader: &'a Reader,
    gpus: Option<u8>,
    cards: Pending<Vec<Card>>,
    /// Only with `--gpus`: the question, and then its answer.
    asked_numbering: Option<PendingNumbering>,
    numbering: Option<Numbering>,
}

pub struct Surveyed<'a> {
    /// In CUDA's order.
    pub cards: Vec<Identity>,
    /// Only with `--gpus`.
    pub numbering: Option<Numbering>,
    pub readings: Readings<'a>,
}

impl<'a> Survey<'a> {
    pub fn begin(reader: &'a Reader, gpus: Option<u8>) -> Self {
        Self {
            reader,
            gpus,
            cards: reader.cards(),
            asked_numbering: gpus.map(|_| Numbering::ask(reader)),
            numbering: None,
        }
    }

    /// None until the driver has answered. `reserve` is the job's own.
    pub fn poll(&mut self, place: Place<'a>, reserve: &PerDevice) -> Result<Option<Surveyed<'a>>> {
        if let Some(asked) = &self.asked_numbering {
            let Some(numbering) = asked.within(PATIENCE) else {
                return Ok(None);
            };
            (self.asked_numbering, self.numbering) = (None, Some(numbering));
        }
        let Some(found) = self.cards.within(PATIENCE) else {
            return Ok(None);
        };
        let (found, cards) = identities(found, reserve)?;
        let (gpus, seen) = (usize::from(self.gpus.unwrap_or(0)), cards.len());
        ensure!(
            gpus <= seen,
            "--gpus {gpus} asks for more cards than the {seen} that CUDA can see"
        );
        Ok(Some(Surveyed {
            cards,
            numbering: self.numbering.take(),
            readings: Readings::new(place, self.reader, &found)?,
        }))
    }
}
