//! Host memory in place of device memory, for a request that does not fit.
//!
//! Which kind of host memory is used follows from the device's attributes and the driver's
//! answers. Whatever fails on the way, all that was taken is given back.

mod blocks;
mod host;
mod obstacle;
mod order;
mod overflow;
mod retry;
mod splitter;

use std::mem::{Discriminant, discriminant};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{debug, warn};
use vramcap_core::settings::SpillOn;
use vramcap_core::units::Human;
use vramcap_core::units::Kind;

pub use blocks::SpilledBlocks;
use blocks::{Backing, SpilledBlock};
use host::Host;
use obstacle::Obstacle;
use overflow::Overflow;
pub use retry::request_ended;

use super::admit::Request;
use super::base::lock;
use super::limits::Budgets;
use super::memory::{Memory, SpilledRange, Split, Vmm};
use crate::driver::abi::*;
use crate::driver::device;
use crate::driver::memory::{MemoryHandle, vmm};

pub struct Spill {
    spill_on: SpillOn,
    budgets: &'static Budgets,
    host: Host,
    overflow: Overflow,
    pub blocks: SpilledBlocks,
    vmm: &'static Vmm,
    has_begun: AtomicBool,
    obstacles_said: Mutex<Vec<Discriminant<Obstacle>>>,
}

impl Spill {
    pub fn new(spill_on: SpillOn, budgets: &'static Budgets, memory: &'static Memory) -> Self {
        Self {
            spill_on,
            budgets,
            host: Host::new(budgets, &memory.pools),
            overflow: Overflow::default(),
            blocks: SpilledBlocks::default(),
            vmm: &memory.vmm,
            has_begun: AtomicBool::new(false),
            obstacles_said: Mutex::default(),
        }
    }

    /// A stand-in for `cuMemAlloc`.
    pub fn plain(&self, request: &Request, context: CUcontext) -> Option<CUdeviceptr> {
        let Request { card, size, .. } = *request;
        let properties = CUmemAllocationProp::at(CUmemLocation::on(card.device()));
        let split = || {
            map_somewhere(splitter::split(
                &self.host,
                request,
                &properties,
                Kind::Plain,
            )?)
        };
        let pin = || {
            self.host
                .pin(card, size)
                .map(|(at, charge)| (at, Backing::Pinned(charge)))
        };
        let made = self.attempt(request, || {
            if size < card.page() {
                // A handle would take a whole page for it.
                return pin().or_else(|obstacle| split().map_err(|_| obstacle));
            }
            match split() {
                Err(Obstacle::Unsupported(_)) => pin(),
                made => made,
            }
        })?;
        Some(self.add(request, Some(context), made))
    }

    /// A stand-in for `cuMemAllocAsync`.
    pub fn pooled(&self, request: &Request, stream: CUstream) -> Option<CUdeviceptr> {
        let make = || self.host.pooled(request, stream);
        let (address, lease) = self.attempt(request, make)?;
        Some(self.add(request, None, (address, Backing::Pool(lease))))
    }

    /// A stand-in for `cuMemCreate`.
    pub fn handle(
        &self,
        request: &Request,
        properties: &CUmemAllocationProp,
    ) -> Option<MemoryHandle> {
        let split = self.attempt(request, || {
            if properties.allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL != 0 {
                return Err(Obstacle::Unsupported("host memory for sparse arrays"));
            }
            splitter::split(&self.host, request, properties, Kind::Vmm)
        })?;
        Some(self.vmm.add_spilled(split))
    }

    /// The process may have shrunk.
    pub fn settle(&self) {
        self.overflow.settle();
    }

    /// The spilled block that `address` lies in, whichever call made it.
    pub fn range(&self, address: CUdeviceptr) -> Option<SpilledRange> {
        let block = self.blocks.range(address);
        block.or_else(|| self.vmm.spilled_range(address))
    }

    fn add(
        &self,
        request: &Request,
        context: Option<CUcontext>,
        (start, backing): (CUdeviceptr, Backing),
    ) -> CUdeviceptr {
        let range = SpilledRange {
            start,
            size: request.size,
            device: request.card.device(),
            context,
        };
        self.blocks.add(SpilledBlock { range, backing });
        start
    }

    /// Runs `spill`, and says what came of it.
    fn attempt<T>(
        &self,
        request: &Request,
        spill: impl FnOnce() -> Result<T, Obstacle>,
    ) -> Option<T> {
        let size = Human(request.size);
        let spilled = spill();
        match &spilled {
            Ok(_) if self.has_begun.swap(true, Relaxed) => debug!("spilled a block of {size}"),
            Ok(_) => warn!(
                "spilling to host memory has begun, with a block of {size}; this is slow, as the GPU reaches it over the bus"
            ),
            Err(obstacle) if self.is_new(obstacle) => warn!("cannot spill {size}: {obstacle}"),
            Err(obstacle) => debug!("cannot spill {size}: {obstacle}"),
        }
        spilled.ok()
    }

    fn is_new(&self, obstacle: &Obstacle) -> bool {
        let mut said = lock(&self.obstacles_said);
        let is_new = !said.contains(&discriminant(obstacle));
        said.extend(is_new.then(|| discriminant(obstacle)));
        is_new
    }
}

/// Gives a split an address, and the access that a plain block would have.
fn map_somewhere(split: Split) -> Result<(CUdeviceptr, Backing), Obstacle> {
    let (size, owner) = (split.size(), split.device());
    let pointer = vmm::reserve_addresses(size).map_err(Obstacle::Driver)?;
    let grant = |device| {
        split
            .pieces()
            .try_for_each(|(offset, size)| vmm::grant(pointer + offset, size, device))
    };
    let usable = split
        .map(pointer, size, 0)
        .and_then(|()| grant(owner).inspect_err(|_| _ = vmm::unmap(pointer, size)));
    if let Err(code) = usable {
        let _ = vmm::free_addresses(pointer, size);
        return Err(Obstacle::Driver(code));
    }
    // Enabling peer access does not reach VMM memory, so peers get theirs now.
    for peer in device::peers(owner) {
        let _ = grant(peer);
    }
    Ok((pointer, Backing::Split(split)))
}
