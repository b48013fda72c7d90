//! Arrays and mipmaps: what a deferred twin says that they need, or else an estimate.

use vramcap_core::ledger::Kind;

use super::books::Block;
use super::refusal::Denial;
use super::{ABSURD, Process};
use crate::driver::abi::*;
use crate::driver::{Outcome, memory};

impl Process {
    /// `levels` is given for a mipmap. `call` gives the new handle.
    pub fn create_array(
        &self,
        shape: CUDA_ARRAY3D_DESCRIPTOR,
        levels: Option<u32>,
        call: impl Fn() -> Outcome<usize>,
    ) -> Outcome {
        // These are backed by handles, which are charged on their own.
        let is_backed = shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) == 0;
        let Some((context, card)) = self.current_context()?.filter(|_| is_backed) else {
            return call().map(drop);
        };
        let size = memory::array_size(shape, levels, card.device())
            .unwrap_or_else(|_| estimate(&shape, levels));
        if !(1..ABSURD).contains(&size) {
            return call().map(drop);
        }

        let made = self
            .admit_block(card, context, size, Kind::Array, self.terms(card))
            .ok_or(Denial::Ours)
            .and_then(|room| Ok((self.call_driver(card, call).map_err(Denial::Drivers)?, room)));
        let (handle, (reserved, _passage)) =
            made.map_err(|denial| self.refuse(card, size, denial))?;
        let block = Block::Owned {
            size,
            context,
            kind: Kind::Array,
            library: self.attribute(size),
        };
        let mut books = self.books();
        let address = books.make_up_address(card, context, size);
        books.insert(&self.cards, address, block, Some(reserved));
        if let Some(stale) = books.arrays.insert(handle, address) {
            books.forget(&self.cards, stale);
        }
        drop(books);
        self.granted(size);
        Ok(())
    }

    pub fn destroy_array(&self, handle: usize, call: impl Fn() -> Outcome) -> Outcome {
        let address = self.books().arrays.remove(&handle);
        let Some(address) = address else {
            return self.destroy_tiled_array(handle, call);
        };
        self.free(address, None, call).inspect_err(|_| {
            self.books().arrays.insert(handle, address);
        })
    }
}

/// The elements alone, with no padding. A format that we do not know counts as 32 bits a channel.
fn estimate(shape: &CUDA_ARRAY3D_DESCRIPTOR, levels: Option<u32>) -> u64 {
    let channel: u64 = match shape.Format {
        CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 => 1,
        CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => 2,
        _ => 4,
    };
    let has_layers = shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) != 0;
    let level_bytes = |level: u32| {
        let depth = if has_layers {
            shape.Depth
        } else {
            shape.Depth >> level
        };
        let extents =
            [shape.Width >> level, shape.Height >> level, depth].map(|extent| extent.max(1) as u64);
        extents
            .into_iter()
            .fold(channel * u64::from(shape.NumChannels), u64::saturating_mul)
    };
    (0..levels.unwrap_or(1).clamp(1, 32))
        .map(level_bytes)
        .fold(0, u64::saturating_add)
}
