//! Host memory in place of device memory, for a request that does not fit.
//!
//! Which kind of host memory is used follows from the device's attributes and the driver's
//! answers. Whatever fails on the way, all that was taken is given back.

mod plain;
mod pooled;
mod split;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use tracing::{debug, warn};
use vramcap_core::host_memory;
use vramcap_core::ledger::{Ceilings, Reservation};
use vramcap_core::size::Human;

pub(super) use split::Split;

use super::card::Card;
use super::{Process, lock};
use crate::driver::abi::*;
use crate::driver::device;

#[derive(Default)]
pub(super) struct Spills {
    has_begun: AtomicBool,
    blocks: Mutex<BTreeMap<CUdeviceptr, plain::SpilledBlock>>,
    /// Freed by the program, but not safe to take apart yet.
    freed: Mutex<Vec<plain::FreedBlock>>,
    /// How many streams are being captured.
    captures: AtomicU32,
    obstacles_said: Mutex<Vec<std::mem::Discriminant<Obstacle>>>,
}

/// A block that the program takes for device memory, and that is at least partly on the host.
#[derive(Clone, Copy)]
pub struct SpilledRange {
    pub start: CUdeviceptr,
    pub size: u64,
    pub device: CUdevice,
    /// Only a plain block belongs to a context.
    pub context: Option<CUcontext>,
}

/// Why a request could not be spilled.
#[derive(Clone, Copy)]
enum Obstacle {
    /// The user's own choice, so nothing is said.
    BelowMinimum,
    Integrated,
    Bound {
        needed: u64,
        bound: u64,
    },
    HostIsFull {
        needed: u64,
        available: u64,
    },
    /// The device has no host memory of the kind that this call needs.
    Unsupported(&'static str),
    NoPinnedMemory(CUresult),
    Driver(CUresult),
}

/// Whether the driver's answer means that it has no such memory, as opposed to none left.
fn is_unsupported(code: CUresult) -> bool {
    [
        CUDA_ERROR_INVALID_VALUE,
        CUDA_ERROR_INVALID_DEVICE,
        CUDA_ERROR_NOT_FOUND,
        CUDA_ERROR_NOT_PERMITTED,
        CUDA_ERROR_NOT_SUPPORTED,
    ]
    .contains(&code)
}

/// The host locations worth trying, given the attributes that tell of the feature at all, on a
/// NUMA node, and on the host at large.
fn host_locations(device: CUdevice, [feature, on_node, on_host]: [u32; 3]) -> Vec<CUmemLocation> {
    let attribute = |attribute| device::attribute(device, attribute);
    if attribute(feature) == Ok(0) {
        return Vec::new();
    }
    // Drivers had NUMA locations before they had an attribute that says so.
    let node = (attribute(on_node) != Ok(0)).then(|| CUmemLocation {
        r#type: CU_MEM_LOCATION_TYPE_HOST_NUMA,
        id: attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)
            .unwrap_or(0)
            .max(0),
    });
    let host = (attribute(on_host) == Ok(1)).then_some(CUmemLocation {
        r#type: CU_MEM_LOCATION_TYPE_HOST,
        id: 0,
    });
    node.into_iter().chain(host).collect()
}

impl Process {
    /// Runs `spill` if the request qualifies, and says what came of it.
    fn try_spill<T>(
        &self,
        card: &Card,
        size: u64,
        spill: impl FnOnce() -> Result<T, Obstacle>,
    ) -> Option<T> {
        let spilled = if size < self.limits(card).own.spill_min {
            Err(Obstacle::BelowMinimum)
        } else if device::attribute(card.device(), CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(1) {
            Err(Obstacle::Integrated)
        } else {
            spill()
        };
        match &spilled {
            Ok(_) if self.spills.has_begun.swap(true, Relaxed) => {
                debug!("spilled a block of {}", Human(size))
            }
            Ok(_) => warn!(
                "spilling to host memory has begun, with a block of {}; this is slow, as the GPU reaches it over the bus",
                Human(size)
            ),
            Err(obstacle) => self.explain_obstacle(size, *obstacle),
        }
        spilled.ok()
    }

    fn explain_obstacle(&self, size: u64, obstacle: Obstacle) {
        let why = match obstacle {
            Obstacle::BelowMinimum => return,
            Obstacle::Integrated => "this GPU and the host share one memory".into(),
            Obstacle::Bound { needed, bound } => format!(
                "it needs {} on the host, and {} of spill {} is in use",
                Human(needed),
                Human(self.host.held_by_group()),
                Human(bound)
            ),
            Obstacle::HostIsFull { needed, available } => format!(
                "it needs {} on the host, which can give only {}",
                Human(needed),
                Human(available)
            ),
            Obstacle::Unsupported(what) => format!(
                "the driver offers no {what} here; spill_above can make room by sending plain allocations to the host"
            ),
            Obstacle::NoPinnedMemory(code) => format!(
                "the driver offers no host VMM here, and not that much pinned memory (error {code})"
            ),
            Obstacle::Driver(code) => format!("the driver failed with error {code}"),
        };
        let mut said = lock(&self.spills.obstacles_said);
        if said.contains(&std::mem::discriminant(&obstacle)) {
            debug!("cannot spill {}: {why}", Human(size));
        } else {
            said.push(std::mem::discriminant(&obstacle));
            warn!("cannot spill {}: {why}", Human(size));
        }
    }

    /// Sets host memory aside, within `spill` and within what the host can give.
    fn reserve_host(&self, card: &Card, needed: u64) -> Result<Reservation<'static>, Obstacle> {
        let limits = self.limits(card);
        let reserve = || {
            self.host.reserve(
                needed,
                Ceilings {
                    group: limits.group.spill,
                    own: limits.own.spill,
                },
            )
        };
        let mut reservation = reserve()
            .or_else(|| {
                self.cards
                    .all()
                    .into_iter()
                    .for_each(|card| self.trim_host_pool(card));
                reserve()
            })
            .ok_or(Obstacle::Bound {
                needed,
                bound: limits.own.spill,
            })?;
        reservation.announce();
        let available = if needed == 0 {
            u64::MAX
        } else {
            host_memory::available()
        };
        if self.host.arriving() > available {
            return Err(Obstacle::HostIsFull { needed, available });
        }
        Ok(reservation)
    }

    pub fn capture_began(&self) {
        self.spills.captures.fetch_add(1, Relaxed);
    }

    pub fn capture_ended(&self) {
        let _ = self
            .spills
            .captures
            .fetch_update(Relaxed, Relaxed, |captures| captures.checked_sub(1));
        self.finish_spilled_frees();
    }

    /// The spilled block that `address` lies in, whichever call made it.
    #[inline]
    pub fn spilled_range(&self, address: CUdeviceptr) -> Option<SpilledRange> {
        self.spills.has_begun.load(Relaxed).then(|| {
            self.spilled_block(address)
                .or_else(|| self.spilled_mapping(address))
        })?
    }
}
