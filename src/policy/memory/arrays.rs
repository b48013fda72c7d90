//! Arrays and mipmaps. The driver tells an array's size only if it has no memory yet, so we make
//! such a copy to ask. Where it cannot, the elements are counted.

use std::cell::Cell;
use std::sync::Mutex;

use rustc_hash::FxHashMap;
use vramcap_core::units::Kind;

use super::blocks::Blocks;
use crate::driver::abi::*;
use crate::driver::{Outcome, memory};
use crate::policy::admit::Admission;
use crate::policy::base::{ABSURD, lock};
use crate::policy::device::{Context, ContextId};

/// The address under which each array is on record as a block.
#[derive(Default)]
pub struct Arrays(Mutex<FxHashMap<usize, (CUdeviceptr, ContextId)>>);

impl Arrays {
    /// `levels` is given for a mipmap. `call` gives the new handle.
    pub fn create(
        &self,
        (admission, blocks): (&'static Admission, &Blocks),
        context: Context,
        shape: CUDA_ARRAY3D_DESCRIPTOR,
        levels: Option<u32>,
        call: impl Fn() -> Outcome<usize>,
    ) -> Outcome {
        let size = memory::array_size(shape, levels, context.card.device())
            .unwrap_or_else(|_| estimate(&shape, levels));
        if !(1..ABSURD).contains(&size) {
            return call().map(drop);
        }
        let (request, handle) = (
            admission.request(context.card, size, Kind::Array),
            Cell::new(0),
        );
        let make = || call().map(|made| handle.set(made)).map(|()| (None, size));
        let placed = blocks.allocate(&request, (context.id, Kind::Array), make);
        let address = request.answer(placed)?;
        let stale = lock(&self.0).insert(handle.get(), (address, context.id));
        stale.inspect(|(address, _)| blocks.forget(*address));
        Ok(())
    }

    /// None if the array is not on record.
    pub fn destroy(
        &self,
        blocks: &Blocks,
        handle: usize,
        call: impl Fn() -> Outcome,
    ) -> Option<Outcome> {
        let entry = lock(&self.0).remove(&handle)?;
        let outcome = blocks.free(entry.0, None, call)?;
        Some(outcome.inspect_err(|_| _ = lock(&self.0).insert(handle, entry)))
    }

    pub fn contexts_ended(&self, ended: &[Context]) {
        lock(&self.0).retain(|_, (_, id)| ended.iter().all(|context| context.id != *id));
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
