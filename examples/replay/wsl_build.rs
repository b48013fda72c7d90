//! `trtllm-build` on a 12 GB card under WSL: a virtual buffer cannot grow to 11,665,408,000 bytes.
//! The model's weights are larger than the card, and similar reports fail at the end of a matrix, so
//! the buffer most likely takes the weights one matrix at a time. Nobody has confirmed that with
//! TensorRT itself, so the other ways to read the report are options.

use anyhow::{Context, Result, ensure};

use crate::cuda::Cuda;
use crate::{MIB, say};

/// Mistral 7B in fp16, in MiB. A layer has the fused query, key and value, attention's output, and
/// the MLP's three. The embedding and the output head are the two tables.
const LAYER: [u64; 5] = [48, 32, 112, 112, 112];
const LAYERS: usize = 32;
const TABLE: u64 = 250;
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
    /// Be another kind of program, which asks for 91% of the total that it is shown
    #[arg(long, conflicts_with = "fixed")]
    share: bool,
    /// Look at what is free before each handle, and give up without asking if that is too little
    #[arg(long)]
    look: bool,
    /// Back the buffer with one handle, or with many of 16 MiB [default: one for each matrix; with
    /// --fixed or --share, one]
    #[arg(long, value_enum)]
    handles: Option<Handles>,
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

fn matrices() -> impl Iterator<Item = u64> {
    let layers = [LAYER; LAYERS].into_iter().flatten();
    let all = [TABLE].into_iter().chain(layers).chain([TABLE]);
    all.map(|mib| mib * MIB)
}

/// The size of each handle, and how to say so.
fn pieces(options: &Options, wanted: u64, page: u64) -> (Vec<u64>, String) {
    let size = wanted.next_multiple_of(page);
    let step = match options.handles {
        None if !options.fixed && !options.share => {
            let rounded = matrices().map(|it| it.next_multiple_of(page));
            return (rounded.collect(), "a matrix".into());
        }
        None | Some(Handles::One) => size.max(page),
        Some(Handles::Many) => SMALL_HANDLE.next_multiple_of(page),
    };
    let offsets = (0..size).step_by(step as usize);
    let pieces = offsets.map(|offset| step.min(size - offset));
    (pieces.collect(), format!("{} MiB", step / MIB))
}

pub fn run(cuda: &Cuda, options: &Options) -> Result<()> {
    let wanted = if options.fixed {
        REPORTED_SIZE
    } else if options.share {
        cuda.memory()?.1 * PERCENT_OF_TOTAL / 100
    } else {
        matrices().sum()
    };
    let page = cuda.granularity()?;
    let (pieces, each) = pieces(options, wanted, page);
    let size = pieces.iter().sum();
    say(format_args!(
        "growing a virtual buffer to {} MiB, {each} at a time",
        size / MIB
    ));
    let base = cuda.reserve(size)?;
    let mut end = base;
    let mappings = pieces
        .into_iter()
        .map(|length| {
            if options.look {
                let free = cuda.memory()?.0;
                ensure!(
                    length <= free,
                    "{length} bytes are needed, and {free} are available"
                );
            }
            let mapping = cuda.map(end, length)?;
            end += length;
            Ok(mapping)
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
