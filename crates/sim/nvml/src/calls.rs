//! The system's and the devices' identities and memory figures.

use std::path::Path;
use std::time::Duration;

use vramcap_sim_api::{Handle, Out, Text};
use vramcap_sim_card::{Cards, bus_id, log_call};

use crate::session::cards;
use crate::{Error, Result};

const FIRST_HANDLE: Handle = 0x4e56_4d4c_0000;
const DRIVER_VERSION: &str = "595.45.04";

/// `nvmlMemory_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemoryV1 {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlMemory_v2_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// `nvmlPciInfo_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PciInfo {
    short_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    ids: u32,
    subsystem: u32,
    long_id: [u8; 32],
}

pub fn card_of(device: Handle) -> Result<(&'static Cards, usize)> {
    let (cards, card) = (cards()?, device.wrapping_sub(FIRST_HANDLE) as usize);
    cards
        .settings
        .cards
        .get(card)
        .map(|_| (cards, card))
        .ok_or(Error::InvalidArgument)
}

/// Logs a call about a device, and takes its time.
pub fn enter(function: &str, device: Handle) {
    let found = card_of(device).ok();
    log_call(function, found.map(|(_, card)| card));
    let Some((cards, _)) = found else { return };
    cards.take_time_of(function);
    while cards
        .settings
        .nvml_hangs_while
        .as_deref()
        .is_some_and(Path::exists)
    {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn set_text(out: Out<u8>, capacity: u32, text: &str) -> Result {
    cards()?;
    out.require()?;
    if text.len() >= capacity as usize {
        return Err(Error::InsufficientSize);
    }
    Ok(out.set_text(text, capacity as usize)?)
}

pub fn driver_version(text: Out<u8>, capacity: u32) -> Result {
    set_text(text, capacity, DRIVER_VERSION)
}

pub fn nvml_version(text: Out<u8>, capacity: u32) -> Result {
    set_text(text, capacity, &format!("13.{DRIVER_VERSION}"))
}

pub fn cuda_version(version: Out<i32>) -> Result {
    Ok(version.set(vramcap_sim_api::CUDA_VERSION)?)
}

pub fn count(count: Out<u32>) -> Result {
    Ok(count.set(cards()?.settings.cards.len() as u32)?)
}

pub fn by_index(index: u32, device: Out<Handle>) -> Result {
    let handle = FIRST_HANDLE + u64::from(index);
    card_of(handle)?;
    Ok(device.set(handle)?)
}

fn find(device: Out<Handle>, wanted: impl Fn(usize) -> bool) -> Result {
    let card = (0..cards()?.settings.cards.len()).find(|&card| wanted(card));
    by_index(card.ok_or(Error::NotFound)? as u32, device)
}

pub fn by_uuid(uuid: Text, device: Out<Handle>) -> Result {
    let (uuid, settings) = (uuid.get()?, &cards()?.settings);
    find(device, |card| settings.uuid_text(card) == uuid)
}

pub fn by_bus_id(id: Text, device: Out<Handle>) -> Result {
    // The domain is written with four digits or with eight.
    let id = id.get()?.to_ascii_uppercase();
    find(device, |card| id.ends_with(&bus_id(card)))
}

pub fn index(device: Handle, index: Out<u32>) -> Result {
    Ok(index.set(card_of(device)?.1 as u32)?)
}

pub fn uuid(device: Handle, text: Out<u8>, capacity: u32) -> Result {
    let (cards, card) = card_of(device)?;
    set_text(text, capacity, &cards.settings.uuid_text(card))
}

pub fn name(device: Handle, text: Out<u8>, capacity: u32) -> Result {
    let (cards, card) = card_of(device)?;
    set_text(text, capacity, cards.settings.cards[card].name)
}

pub fn compute_capability(device: Handle, major: Out<i32>, minor: Out<i32>) -> Result {
    let (cards, card) = card_of(device)?;
    let capability = cards.settings.cards[card].compute_capability;
    major.set(capability.0)?;
    Ok(minor.set(capability.1)?)
}

/// The Linux device file's number.
pub fn minor_number(device: Handle, number: Out<u32>) -> Result {
    index(device, number)
}

pub fn pci(device: Handle, out: Out<PciInfo>) -> Result {
    const NVIDIA: u32 = 0x10de;
    let (_, card) = card_of(device)?;
    out.set(PciInfo {
        bus: card as u32 + 1,
        ids: NVIDIA,
        ..PciInfo::default()
    })?;
    out.cast().set_text(&bus_id(card), 16)?;
    let long_id = out.field(std::mem::offset_of!(PciInfo, long_id));
    Ok(long_id.set_text(&format!("0000{}", bus_id(card)), 32)?)
}

/// NVML has no figures for an integrated card.
fn card_with_memory(device: Handle) -> Result<(&'static Cards, usize)> {
    let (cards, card) = card_of(device)?;
    match cards.settings.cards[card].integrated {
        true => Err(Error::NotSupported),
        false => Ok((cards, card)),
    }
}

pub fn memory_v1(device: Handle, memory: Out<MemoryV1>) -> Result {
    let (cards, card) = card_with_memory(device)?;
    let (total, free) = (
        cards.settings.cards[card].nvml_total,
        cards.free_by_nvml(card),
    );
    Ok(memory.set(MemoryV1 {
        total,
        free,
        used: total - free,
    })?)
}

pub fn memory_v2(device: Handle, memory: Out<MemoryV2>) -> Result {
    let (cards, card) = card_with_memory(device)?;
    let version = memory.cast::<u32>().get()?;
    if version != 2 << 24 | size_of::<MemoryV2>() as u32 {
        return Err(Error::VersionMismatch);
    }
    let model = &cards.settings.cards[card];
    let (usable, total) = (model.cuda_total, model.nvml_total);
    let free = cards.free_by_nvml(card);
    Ok(memory.set(MemoryV2 {
        version,
        total,
        reserved: total - usable,
        free,
        used: usable - free,
    })?)
}
