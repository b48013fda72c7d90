//! TensorRT's autotuner on a 24 GB card: each layer has tactics that want more workspace than there
//! is. It skips them, and the build succeeds.

use anyhow::{Context, Result};

use crate::cuda::Cuda;
use crate::say;

const GREEDY_WORKSPACES: [u64; 2] = [86_114_304_000, 11_206_656_000];
const LAYERS: usize = 20;

pub fn run(cuda: &Cuda) -> Result<()> {
    let (free, _) = cuda.memory()?;
    cuda.hold("the network", free / 5 * 4)?;
    let mut skipped = 0;
    for layer in 1..=LAYERS {
        for size in GREEDY_WORKSPACES {
            match cuda.alloc(size) {
                Ok(workspace) => cuda.free(workspace)?,
                Err(error) if error.is_out_of_memory() => skipped += 1,
                Err(error) => return Err(error.into()),
            }
        }
        let modest = cuda.alloc(free / 100);
        cuda.free(modest.with_context(|| format!("no tactic fits layer {layer}"))?)?;
    }
    say(format_args!(
        "tuned {LAYERS} layers, and skipped {skipped} tactics for lack of memory"
    ));
    Ok(())
}
