//! What each kind of memory costs, and the record of what is live: one component for each kind.

mod arrays;
mod blocks;
mod graphs;
mod pinned;
mod pools;
mod queued_frees;
mod segments;
mod small_pages;
mod split;
mod vmm;

pub use arrays::Arrays;
pub use blocks::Blocks;
pub use graphs::Graphs;
pub use pinned::Pinned;
pub use pools::{Backing, Lease, Pool, Pools};
pub use queued_frees::QueuedFrees;
pub use segments::Segments;
pub use split::{SpilledRange, Split};
pub use vmm::Vmm;

/// The kinds that depend on nothing but the request.
#[derive(Default)]
pub struct Memory {
    pub arrays: Arrays,
    pub blocks: Blocks,
    pub pinned: Pinned,
    pub pools: Pools,
    pub segments: Segments,
    pub vmm: Vmm,
}
