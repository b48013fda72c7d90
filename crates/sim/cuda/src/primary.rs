//! Each device's primary context, and the green contexts that hold references to it.

use vramcap_sim_api::{Error, Handle, In, Ordinal, Out, Result};

use crate::device::MULTIPROCESSORS;
use crate::driver::{Driver, require};

const MULTIPROCESSOR_RESOURCE: u32 = 1;
/// Where `CUdevResource` keeps its count of multiprocessors, in 32-bit words.
const RESOURCE_COUNT_AT: usize = 24;
/// Multiprocessors cannot be split here, so one description stands for them all.
const WHOLE_DEVICE: Handle = 0x4000_0000_0010;

fn primary(d: &Driver, device: Ordinal) -> Result<Handle> {
    Ok(d.devices[d.card(device)?].primary)
}

fn add_reference(d: &mut Driver, context: Handle) -> Result {
    if !d.contexts[context].is_active() {
        d.activate(context)?;
    }
    d.contexts[context].references += 1;
    Ok(())
}

fn drop_reference(d: &mut Driver, context: Handle) -> Result {
    let left = d.contexts[context]
        .references
        .checked_sub(1)
        .ok_or(Error::InvalidContext)?;
    d.contexts[context].references = left;
    if left == 0 {
        d.wipe(context);
    }
    Ok(())
}

pub fn retain(d: &mut Driver, context: Out<Handle>, device: Ordinal) -> Result {
    let handle = primary(d, device)?;
    context.require()?;
    add_reference(d, handle)?;
    context.set(handle)
}

pub fn release(d: &mut Driver, device: Ordinal) -> Result {
    drop_reference(d, primary(d, device)?)
}

/// The references stay, but the context is inactive until the next retain.
pub fn reset(d: &mut Driver, device: Ordinal) -> Result {
    d.wipe(primary(d, device)?);
    Ok(())
}

pub fn set_flags(d: &mut Driver, device: Ordinal, flags: u32) -> Result {
    let handle = primary(d, device)?;
    d.contexts[handle].flags = flags;
    Ok(())
}

pub fn state(d: &mut Driver, device: Ordinal, flags: Out<u32>, active: Out<i32>) -> Result {
    let context = &d.contexts[primary(d, device)?];
    flags.set(context.flags)?;
    active.set(context.is_active().into())
}

pub fn resource(d: &mut Driver, device: Ordinal, resource: Out<u32>, kind: u32) -> Result {
    d.card(device)?;
    require(kind == MULTIPROCESSOR_RESOURCE)?;
    resource.set(kind)?;
    resource.set_at(RESOURCE_COUNT_AT, MULTIPROCESSORS as u32)
}

pub fn describe_resources(
    _: &mut Driver,
    description: Out<Handle>,
    resources: In<u32>,
    count: u32,
) -> Result {
    require(count > 0 && resources.get()? == MULTIPROCESSOR_RESOURCE)?;
    description.set(WHOLE_DEVICE)
}

pub fn create_green(
    d: &mut Driver,
    green: Out<Handle>,
    description: Handle,
    device: Ordinal,
    _flags: u32,
) -> Result {
    let card = d.card(device)?;
    green.require()?;
    require(description == WHOLE_DEVICE)?;
    add_reference(d, d.devices[card].primary)?;
    green.set(d.green_contexts.insert(card))
}

pub fn destroy_green(d: &mut Driver, green: Handle) -> Result {
    let card = d.green_contexts.remove(green)?;
    drop_reference(d, d.devices[card].primary)
}

pub fn from_green(d: &mut Driver, context: Out<Handle>, green: Handle) -> Result {
    context.set(d.devices[*d.green_contexts.get(green)?].primary)
}
