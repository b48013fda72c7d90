//! `trtllm-build` on a 12 GB card under WSL: a virtual buffer cannot grow to 11,665,408,000 bytes,
//! because Windows holds part of the card. The report leaves open whether that size follows the
//! card or the model, and whether it is one handle or many, so all four forms are here.

use anyhow::{Context, Result, ensure};

use crate::cuda::Cuda;
use crate::{MIB, say};

const REPORTED_SIZE: u64 = 11_665_408_000;
const PERCENT_OF_TOTAL: u64 = 91;
const SMALL_HANDLE: u64 = 16 * MIB;
/// Odd, so that every seam falls inside a copy.
const WINDOW: usize = (8 << 20) + 1;

#[derive(clap::Args)]
pub struct Options {
    /// Ask for the reported 11,665,408,000 bytes, whatever the card shows
    #[arg(long)]
    fixed: bool,
    /// Look at what is free before each handle, and give up without asking if that is too little
    #[arg(long)]
    look: bool,
    /// Back the buffer with one handle, or with many of 16 MiB
    #[arg(long, value_enum, default_value = "one")]
    handles: Handles,
    /// Write and read back across each page boundary, or every byte as well
    #[arg(long, value_enum, default_value = "pages")]
    verify: Verify,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Handles {
    One,
    Many,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Verify {
    Pages,
    All,
}

pub fn run(cuda: &Cuda, options: &Options) -> Result<()> {
    let wanted = if options.fixed {
        REPORTED_SIZE
    } else {
        cuda.memory()?.1 * PERCENT_OF_TOTAL / 100
    };
    let page = cuda.granularity()?;
    let size = wanted.next_multiple_of(page);
    let step = match options.handles {
        Handles::One => size.max(page),
        Handles::Many => SMALL_HANDLE.next_multiple_of(page),
    };
    say(format_args!(
        "growing a virtual buffer to {} MiB, {} MiB at a time",
        size / MIB,
        step / MIB
    ));
    let base = cuda.reserve(size)?;
    let mappings = (0..size)
        .step_by(step as usize)
        .map(|offset| {
            let length = step.min(size - offset);
            if options.look {
                let free = cuda.memory()?.0;
                ensure!(
                    length <= free,
                    "{length} bytes are needed, and {free} are available"
                );
            }
            Ok(cuda.map(base + offset, length)?)
        })
        .collect::<Result<Vec<_>>>()
        .with_context(|| format!("cannot grow the buffer to {wanted} bytes"))?;

    verify_pages(cuda, base, size, page)?;
    say(format_args!("read back all {} pages", size / page));
    if options.verify == Verify::All {
        verify_bytes(cuda, base, size)?;
        say(format_args!("read back all {size} bytes"));
    }
    for mapping in mappings {
        cuda.unmap(mapping)?;
    }
    Ok(cuda.unreserve(base, size)?)
}

/// Marks both ends and each page boundary before reading any, so two pages that are one show up.
fn verify_pages(cuda: &Cuda, base: u64, size: u64, page: u64) -> Result<()> {
    let offsets = || (0..=size / page).map(|n| (n * page).saturating_sub(8).min(size - 16));
    let mark = |offset: u64| (u128::from(offset) << 64 | u128::from(!offset)).to_le_bytes();
    for offset in offsets() {
        cuda.write(base + offset, &mark(offset))?;
    }
    for offset in offsets() {
        let mut found = [0; 16];
        cuda.read(base + offset, &mut found)?;
        ensure!(found == mark(offset), "wrong bytes at offset {offset}");
    }
    Ok(())
}

/// Clears each window after reading it, which lets the simulated card drop its pages.
fn verify_bytes(cuda: &Cuda, base: u64, size: u64) -> Result<()> {
    const PERIOD: usize = 251;
    let pattern: Vec<u8> = (1..=PERIOD as u8).cycle().take(WINDOW + PERIOD).collect();
    let mut found = vec![0; WINDOW];
    for offset in (0..size).step_by(WINDOW) {
        let length = WINDOW.min((size - offset) as usize);
        let written = &pattern[offset as usize % PERIOD..][..length];
        cuda.write(base + offset, written)?;
        cuda.read(base + offset, &mut found[..length])?;
        ensure!(
            found[..length] == *written,
            "wrong bytes after offset {offset}"
        );
        cuda.clear(base + offset, length)?;
    }
    Ok(())
}
