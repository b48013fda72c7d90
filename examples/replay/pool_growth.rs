//! Triton with TensorRT-LLM on an A100: the KV cache takes most of the card, and the
//! `cudaMallocAsync` pool grows with each request until the rest is gone.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::cuda::{Cuda, Error};
use crate::{MIB, say};

const CACHE_PERCENT_OF_FREE: u64 = 90;
/// Fits only if the pool gives back its idle memory.
const ADAPTER_PERCENT_OF_FREE: u64 = 8;
/// A request leaks this fraction of free memory, so the margin lasts for about 40 of them.
const LEAKS_PER_CARD: u64 = 400;
const LEAST_PAUSE_WHILE_FAILING: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    /// How many requests arrive
    #[arg(long, value_name = "N", default_value_t = 50)]
    requests: u64,
    /// Leak nothing: free each, ever longer, buffer, and end with a plain allocation
    #[arg(long)]
    idle: bool,
    /// Pause between requests
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pace: u64,
    /// After the first failure, stay up this long and keep taking requests
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    serve_for: u64,
}

pub fn run(cuda: &Cuda, options: &Options) -> Result<()> {
    let (free, _) = cuda.memory()?;
    cuda.hold("the KV cache", free * CACHE_PERCENT_OF_FREE / 100)?;
    cuda.never_release_pool()?;
    let (step, pace) = (free / LEAKS_PER_CARD, Duration::from_millis(options.pace));
    let serve = |request: u64| -> Result<(), Error> {
        if options.idle {
            cuda.free_async(cuda.alloc_async(step * request / 2)?)?;
        } else {
            cuda.alloc_async(step)?;
        }
        cuda.synchronize()
    };
    for request in 1..=options.requests {
        if let Err(error) = serve(request) {
            say(format_args!("request {request} failed"));
            let (since, mut failures) = (Instant::now(), 1);
            while since.elapsed().as_secs() < options.serve_for {
                thread::sleep(pace.max(LEAST_PAUSE_WHILE_FAILING));
                failures += u64::from(serve(request).is_err());
            }
            return Err(error).with_context(|| format!("{failures} request(s) were not served"));
        }
        if request % 10 == 0 {
            let reserved = cuda.pool_reserved()? / MIB;
            say(format_args!(
                "after {request} requests the pool holds {reserved} MiB"
            ));
        }
        thread::sleep(pace);
    }
    if options.idle {
        cuda.hold("an adapter", free * ADAPTER_PERCENT_OF_FREE / 100)?;
    }
    Ok(())
}
