//! The lists of running processes, in each of their layouts.

use vramcap_sim_api::{Handle, Out};
use vramcap_sim_card::{Holder, NvmlPids, pid_namespace};

use crate::calls::card_of;
use crate::{Error, Result};

/// Linux's highest pid, so that a shifted one is never that of a real process.
const PID_SHIFT: u32 = 1 << 22;
const VALUE_NOT_AVAILABLE: u64 = u64::MAX;
const NO_MIG_INSTANCE: [u32; 2] = [u32::MAX; 2];

/// `nvmlProcessInfo_v1_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProcessV1 {
    pid: u32,
    bytes: u64,
}

/// `nvmlProcessInfo_v2_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProcessV2 {
    process: ProcessV1,
    instances: [u32; 2],
}

/// `nvmlProcessDetail_v1_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Detail {
    process: ProcessV2,
    protected_bytes: u64,
}

/// `nvmlProcessDetailList_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DetailList {
    version: u32,
    mode: u32,
    count: u32,
    entries: Out<Detail>,
}

impl From<Holder> for ProcessV1 {
    fn from(Holder { pid, bytes, .. }: Holder) -> Self {
        Self { pid, bytes }
    }
}

impl From<Holder> for ProcessV2 {
    fn from(holder: Holder) -> Self {
        Self {
            process: holder.into(),
            instances: NO_MIG_INSTANCE,
        }
    }
}

impl From<Holder> for Detail {
    fn from(holder: Holder) -> Self {
        Self {
            process: holder.into(),
            protected_bytes: 0,
        }
    }
}

fn holders(device: Handle, compute: bool) -> Result<Vec<Holder>> {
    let (cards, card) = card_of(device)?;
    let mut holders = if compute {
        cards.holders(card)
    } else {
        Vec::new()
    };
    let each = holders.iter_mut();
    match cards.settings.nvml_pids {
        NvmlPids::Own => {}
        NvmlPids::Shifted => each.for_each(|holder| holder.pid += PID_SHIFT),
        NvmlPids::Host => each.for_each(|holder| holder.pid = PID_SHIFT + holder.ticket as u32),
        NvmlPids::Namespace => {
            let own = pid_namespace();
            holders.retain(|holder| holder.namespace == own);
        }
        NvmlPids::Sizeless => each.for_each(|holder| holder.bytes = VALUE_NOT_AVAILABLE),
        NvmlPids::None => return Err(Error::NotSupported),
    }
    Ok(holders)
}

fn write<T: Copy + From<Holder>>(holders: Vec<Holder>, capacity: u32, list: Out<T>) -> Result {
    if holders.len() > capacity as usize {
        return Err(Error::InsufficientSize);
    }
    Ok(holders
        .into_iter()
        .enumerate()
        .try_for_each(|(at, holder)| list.set_at(at, holder.into()))?)
}

fn answer<T: Copy + From<Holder>>(holders: Vec<Holder>, count: Out<u32>, list: Out<T>) -> Result {
    let capacity = count.get()?;
    count.set(holders.len() as u32)?;
    write(holders, capacity, list)
}

pub fn compute<T: Copy + From<Holder>>(device: Handle, count: Out<u32>, list: Out<T>) -> Result {
    answer(holders(device, true)?, count, list)
}

/// No simulated process draws or uses MPS, and the desktop is not listed.
pub fn others<T: Copy + From<Holder>>(device: Handle, count: Out<u32>, list: Out<T>) -> Result {
    answer(holders(device, false)?, count, list)
}

pub fn details(device: Handle, list: Out<DetailList>) -> Result {
    let asked = list.get()?;
    if asked.version != 1 << 24 | size_of::<DetailList>() as u32 {
        return Err(Error::VersionMismatch);
    }
    let holders = holders(device, asked.mode == 0)?;
    list.set(DetailList {
        count: holders.len() as u32,
        ..asked
    })?;
    write(holders, asked.count, asked.entries)
}
