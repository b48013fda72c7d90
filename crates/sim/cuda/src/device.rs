//! What a device says about itself.

use vramcap_sim_api::{Error, Ordinal, Out, Result};
use vramcap_sim_card::Account;

use crate::driver::Driver;

pub const MULTIPROCESSORS: i32 = 48;
const THREADS_PER_MULTIPROCESSOR: i32 = 1536;
/// Each of them has a stack in device memory.
pub const RESIDENT_THREADS: u64 = (MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR) as u64;
const LAST_ATTRIBUTE: u32 = 148;

pub fn get(d: &mut Driver, device: Out<Ordinal>, index: i32) -> Result {
    d.card(index)?;
    device.set(index)
}

pub fn count(d: &mut Driver, count: Out<i32>) -> Result {
    count.set(d.visible.len() as i32)
}

pub fn name(d: &mut Driver, name: Out<u8>, capacity: i32, device: Ordinal) -> Result {
    let card = &d.settings.cards[d.card(device)?];
    name.set_text(card.name, capacity.max(0) as usize)
}

pub fn uuid(d: &mut Driver, uuid: Out<[u8; 16]>, device: Ordinal) -> Result {
    uuid.set(d.settings.uuid(d.card(device)?))
}

pub fn bus_id(d: &mut Driver, id: Out<u8>, capacity: i32, device: Ordinal) -> Result {
    id.set_text(
        &vramcap_sim_card::bus_id(d.card(device)?),
        capacity.max(0) as usize,
    )
}

pub fn can_access_peer(d: &mut Driver, can: Out<i32>, device: Ordinal, peer: Ordinal) -> Result {
    can.set((d.card(device)? != d.card(peer)?).into())
}

pub fn total(d: &mut Driver, total: Out<u64>, device: Ordinal) -> Result {
    total.set(d.settings.cards[d.card(device)?].cuda_total)
}

pub fn free_and_total(d: &Driver) -> Result<(u64, u64)> {
    let card = d.contexts[d.current()?].card;
    let total = d.settings.cards[card].cuda_total;
    if let Some(machine) = d.cards.machine_memory() {
        return Ok((machine.free, total));
    }
    let seen = if d.settings.blind {
        total
    } else {
        d.cards.capacity(card)
    };
    Ok((
        seen.saturating_sub(d.cards.used(Account::Device(card))),
        total,
    ))
}

pub fn memory_info(d: &mut Driver, free: Out<u64>, total: Out<u64>) -> Result {
    let figures = free_and_total(d)?;
    free.offer(figures.0);
    total.offer(figures.1);
    Ok(())
}

/// A multiprocessor's. Frameworks pick kernels by the compute capability, and count on its amount.
pub fn shared_memory(capability: (i32, i32)) -> i32 {
    match capability {
        (8, 0) => 164 << 10,
        (9, 0) => 228 << 10,
        _ => 100 << 10,
    }
}

pub fn attribute(d: &mut Driver, value: Out<i32>, attribute: u32, device: Ordinal) -> Result {
    let (card, settings) = (d.card(device)?, d.settings);
    let capability = settings.cards[card].compute_capability;
    let (vmm, pools) = (settings.host_vmm, settings.host_pools);
    value.set(match attribute {
        1..=3 => 1024,      // threads in a block, and its width and height
        4 => 64,            // a block's depth
        5 | 11 => i32::MAX, // a grid's width; the largest pitch
        6 | 7 => 65535,     // a grid's height and depth
        8 => 48 << 10,      // shared memory of a block
        97 => shared_memory(capability) - (1 << 10), // and of one that opts in to more
        81 => shared_memory(capability), // and of a multiprocessor
        106 => 24,          // blocks on a multiprocessor
        95 => 1,            // cooperative launches
        9 | 12 | 82 => 64 << 10, // constant memory; registers
        10 => 32,           // warp size
        13 | 36 => 2_000_000, // clocks, in kHz
        14 | 51 => 512,     // texture alignments
        16 => MULTIPROCESSORS,
        18 => settings.cards[card].integrated.into(),
        33 => card as i32 + 1, // PCI bus
        37 => 192,             // memory bus width
        38 => 32 << 20,        // L2 cache
        39 => THREADS_PER_MULTIPROCESSOR,
        75 => capability.0,
        76 => capability.1,
        15 | 31 | 40 | 78 => 1, // overlap, copy engines, stream priorities
        19 | 41 | 83 | 91 | 99 => 1, // mapped, unified, managed and registered memory
        102 | 103 | 115 | 119 => 1, // VMM and pools, and their export by descriptor
        112 | 121 => 1,         // sparse and deferred arrays
        89 => (!settings.wsl).into(), // concurrent managed access
        134 => {
            if vmm.numa || pools.numa {
                0
            } else {
                -1
            }
        } // the nearest NUMA node
        141 => vmm.numa.into(),
        142 => pools.numa.into(),
        144 => pools.host.into(),
        145 => vmm.host.into(),
        _ if (1..=LAST_ATTRIBUTE).contains(&attribute) => 0,
        _ => return Err(Error::InvalidValue),
    })
}
