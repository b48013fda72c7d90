//! TensorRT-LLM on an H100: the KV cache takes a share of free memory, and the rest is too little
//! for the first long prompt. On a larger card the same share leaves enough.

use anyhow::Result;

use crate::GIB;
use crate::cuda::Cuda;

const WEIGHTS: u64 = 8 * GIB;
const CACHE_PERCENT_OF_FREE: u64 = 95;
const ACTIVATIONS: u64 = 4 * GIB;

pub fn run(cuda: &Cuda) -> Result<()> {
    cuda.hold("the weights", WEIGHTS)?;
    let (free, _) = cuda.memory()?;
    cuda.hold("the KV cache", free * CACHE_PERCENT_OF_FREE / 100)?;
    cuda.hold("a long prompt's activations", ACTIVATIONS)
}
