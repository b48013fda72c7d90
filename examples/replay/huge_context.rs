//! Torch-TensorRT on an H200: with the weights loaded, an execution context asks for nearly the
//! whole card in one request.

use anyhow::Result;

use crate::cuda::Cuda;

const CONTEXT: u64 = 149_635_638_784;

pub fn run(cuda: &Cuda) -> Result<()> {
    let (free, _) = cuda.memory()?;
    cuda.hold("the weights", free / 4)?;
    cuda.hold("the execution context", CONTEXT)
}
