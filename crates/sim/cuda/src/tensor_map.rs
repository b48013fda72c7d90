//! Descriptors of tensors, which kernels for compute capability 9.0 and later take. Only a kernel
//! reads one, so it is left blank.

use vramcap_sim_api::{Address, Error, In, Out, Result};

use crate::driver::{Driver, require};

const MOST_DIMENSIONS: u32 = 5;

#[expect(clippy::too_many_arguments, reason = "the driver's own signature")]
pub fn encode_tiled(
    d: &mut Driver,
    map: Out<[u64; 16]>,
    _data_type: u32,
    rank: u32,
    _tensor: Address,
    _sizes: In<u64>,
    _strides: In<u64>,
    _box_sizes: In<u32>,
    _steps: In<u32>,
    _interleave: u32,
    _swizzle: u32,
    _promotion: u32,
    _fill: u32,
) -> Result {
    if d.settings.cards[d.contexts[d.current()?].card].compute_capability < (9, 0) {
        return Err(Error::NotSupported);
    }
    // Sizes are not checked, as they may follow values that no kernel computed.
    require((1..=MOST_DIMENSIONS).contains(&rank))?;
    map.set([0; 16])
}
