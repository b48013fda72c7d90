//! A spilled block behind a plain pointer, and its end: like `cuMemFree`'s, it waits for the device.

use std::sync::atomic::Ordering::Relaxed;

use vramcap_core::ledger::{Ceilings, Kind, NameId};

use super::split::{Split, Wish};
use super::{Obstacle, SpilledRange};
use crate::driver::abi::*;
use crate::driver::memory::{self, vmm};
use crate::driver::stream::{self, Mark};
use crate::driver::{Outcome, context, device};
use crate::policy::card::Card;
use crate::policy::contexts::ContextId;
use crate::policy::control::Terms;
use crate::policy::gauge::Place;
use crate::policy::pools::PoolId;
use crate::policy::refusal::Denial;
use crate::policy::{Granted, Process, lock};

const HOST_PAGE: u64 = 4096;

pub(super) struct SpilledBlock {
    pub pointer: CUdeviceptr,
    pub size: u64,
    pub card: &'static Card,
    /// None for a block from a pool, which belongs to no context.
    pub context: Option<ContextId>,
    pub backing: Backing,
}

pub(super) enum Backing {
    Split(Split),
    Pinned,
    Pool(PoolId),
}

pub(super) struct FreedBlock {
    block: SpilledBlock,
    /// Where its stream must have got to; with none, it waits for every capture to end.
    mark: Option<(Mark, Option<ContextId>)>,
}

impl Process {
    /// `place` tries for the card alone, on the terms that it is given.
    pub(in crate::policy) fn allocate_or_spill(
        &'static self,
        card: &'static Card,
        context: ContextId,
        size: u64,
        place: &dyn Fn(Terms) -> Result<(), Denial>,
    ) -> Result<Granted<CUdeviceptr>, Denial> {
        let (limits, terms) = (self.limits(card), self.terms(card));
        let ceilings = if size < limits.own.spill_min {
            terms.ceilings
        } else {
            Ceilings {
                group: terms.ceilings.group.min(limits.group.spill_above),
                own: terms.ceilings.own.min(limits.own.spill_above),
            }
        };
        let denial = match place(Terms { ceilings, ..terms }) {
            Err(denial) if denial.is_for_lack_of_room() => denial,
            result => return result.map(|()| Granted::ByDriver),
        };
        match self.try_spill(card, size, || {
            self.spill_block(card, context, size, ceilings)
        }) {
            Some(pointer) => Ok(Granted::Spilled(pointer)),
            // `spill_above` is a preference, and no reason to refuse what fits.
            None if ceilings != terms.ceilings => place(terms).map(|()| Granted::ByDriver),
            None => Err(denial.as_out_of_memory()),
        }
    }

    fn spill_block(
        &'static self,
        card: &'static Card,
        context: ContextId,
        size: u64,
        ceilings: Ceilings,
    ) -> Result<CUdeviceptr, Obstacle> {
        let properties = CUmemAllocationProp::at(CUmemLocation::on(card.device()));
        let split = || {
            self.split(
                card,
                Wish {
                    size,
                    properties,
                    kind: Kind::Plain,
                    ceilings,
                },
            )
            .and_then(map_somewhere)
        };
        let (pointer, backing) = if size < card.page() {
            // A handle would take a whole page for it.
            self.pin(card, size)
                .or_else(|obstacle| split().map_err(|_| obstacle))?
        } else {
            match split() {
                Err(Obstacle::Unsupported(_)) => self.pin(card, size)?,
                result => result?,
            }
        };
        lock(&self.spills.blocks).insert(
            pointer,
            SpilledBlock {
                pointer,
                size,
                card,
                context: Some(context),
                backing,
            },
        );
        Ok(pointer)
    }

    fn pin(&self, card: &Card, size: u64) -> Result<(CUdeviceptr, Backing), Obstacle> {
        if device::attribute(card.device(), CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY) == Ok(0) {
            return Err(Obstacle::NoPinnedMemory(CUDA_ERROR_NOT_SUPPORTED));
        }
        let reserved = self.reserve_host(card, size.next_multiple_of(HOST_PAGE))?;
        let pointer = memory::pin(size).map_err(Obstacle::NoPinnedMemory)?;
        self.commit(card, Place::Host, reserved, NameId::UNKNOWN);
        Ok((pointer, Backing::Pinned))
    }

    pub(super) fn spilled_block(&self, address: CUdeviceptr) -> Option<SpilledRange> {
        let blocks = lock(&self.spills.blocks);
        let (_, block) = blocks
            .range(..=address)
            .next_back()
            .filter(|(start, block)| address - *start < block.size)?;
        let context = block
            .context
            .and_then(|context| self.contexts.handle(context));
        Some(SpilledRange {
            start: block.pointer,
            size: block.size,
            device: block.card.device(),
            context,
        })
    }

    /// A pointer that is not ours goes to the driver.
    pub(in crate::policy) fn free_if_spilled(
        &self,
        pointer: CUdeviceptr,
        stream: Option<CUstream>,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        let block = self
            .spills
            .has_begun
            .load(Relaxed)
            .then(|| lock(&self.spills.blocks).remove(&pointer))
            .flatten();
        let Some(block) = block else { return call() };
        // The driver frees a pool's block itself, and refuses to capture the free of any other.
        if matches!(block.backing, Backing::Pool(_)) || stream.is_some_and(stream::is_capturing) {
            return match call() {
                Ok(()) => self.take_apart(block, true),
                Err(code) => {
                    lock(&self.spills.blocks).insert(pointer, block);
                    Err(code)
                }
            };
        }
        let mark = stream.and_then(|stream| {
            let context = stream::context_of(stream).and_then(|handle| self.contexts.find(handle));
            Some((Mark::at_end_of(stream).ok()?, context))
        });
        if mark.is_none() && self.spills.captures.load(Relaxed) == 0 {
            return self.wait_and_take_apart(block);
        }
        lock(&self.spills.freed).push(FreedBlock { block, mark });
        self.finish_spilled_frees();
        Ok(())
    }

    #[inline]
    pub(in crate::policy) fn finish_spilled_frees(&self) {
        if !self.spills.has_begun.load(Relaxed) {
            return;
        }
        let may_wait = self.spills.captures.load(Relaxed) == 0;
        let is_ready = |freed: &mut FreedBlock| {
            freed
                .mark
                .as_ref()
                .map_or(may_wait, |(mark, _)| mark.is_reached())
        };
        let ready: Vec<FreedBlock> = lock(&self.spills.freed).extract_if(.., is_ready).collect();
        for FreedBlock { block, mark } in ready {
            let _ = match mark {
                Some((mark, _)) => {
                    mark.destroy();
                    self.take_apart(block, true)
                }
                None => self.wait_and_take_apart(block),
            };
        }
    }

    /// A fault in the work waited for is the program's to hear of, as it would be from `cuMemFree`.
    fn wait_and_take_apart(&self, block: SpilledBlock) -> Outcome {
        let waited = block
            .context
            .and_then(|context| self.contexts.handle(context))
            .map_or(Ok(()), context::synchronise);
        waited.and(self.take_apart(block, true))
    }

    fn take_apart(&self, block: SpilledBlock, context_is_alive: bool) -> Outcome {
        let SpilledBlock {
            pointer,
            size,
            card,
            ..
        } = block;
        match block.backing {
            Backing::Split(split) => self.settling(move || {
                vmm::unmap(pointer, split.size()).and(vmm::free_addresses(pointer, split.size()))
            }),
            Backing::Pinned => {
                let _bytes = self.withdraw(
                    card,
                    Place::Host,
                    size.next_multiple_of(HOST_PAGE),
                    NameId::UNKNOWN,
                );
                if context_is_alive {
                    memory::unpin(pointer)
                } else {
                    Ok(())
                }
            }
            Backing::Pool(pool) => {
                self.pooled_block_ended(pool, size);
                Ok(())
            }
        }
    }

    /// Handles outlive their context, so a plain block made of them has to be ended by us.
    pub(in crate::policy) fn forget_spills_in(&self, ended: &[ContextId]) {
        let has_ended =
            |context: Option<ContextId>| context.is_some_and(|context| ended.contains(&context));
        let mut gone = Vec::new();
        let mut blocks = lock(&self.spills.blocks);
        let pointers: Vec<_> = blocks
            .values()
            .filter(|block| has_ended(block.context))
            .map(|block| block.pointer)
            .collect();
        gone.extend(pointers.iter().filter_map(|pointer| blocks.remove(pointer)));
        drop(blocks);
        let is_moot = |freed: &mut FreedBlock| {
            has_ended(freed.block.context)
                || freed
                    .mark
                    .as_ref()
                    .is_some_and(|(_, context)| has_ended(*context))
        };
        gone.extend(
            lock(&self.spills.freed)
                .extract_if(.., is_moot)
                .map(|freed| freed.block),
        );
        for block in gone {
            let context_is_alive = !has_ended(block.context);
            let _ = self.take_apart(block, context_is_alive);
        }
    }
}

/// Gives a split an address, and the access that a plain block would have.
fn map_somewhere(split: Split) -> Result<(CUdeviceptr, Backing), Obstacle> {
    let (size, owner) = (split.size(), split.device());
    let pointer = vmm::reserve_addresses(size).map_err(Obstacle::Driver)?;
    let grant = |device| {
        split
            .pieces()
            .try_for_each(|(offset, size)| vmm::grant(pointer + offset, size, device))
    };
    let usable = split
        .map(pointer, size, 0)
        .and_then(|()| grant(owner).inspect_err(|_| _ = vmm::unmap(pointer, size)));
    if let Err(code) = usable {
        let _ = vmm::free_addresses(pointer, size);
        return Err(Obstacle::Driver(code));
    }
    // Enabling peer access does not reach VMM memory, so peers get theirs now.
    for peer in device::peers(owner) {
        let _ = grant(peer);
    }
    Ok((pointer, Backing::Split(split)))
}
