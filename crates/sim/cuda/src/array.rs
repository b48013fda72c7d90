//! Arrays and mipmaps. They take memory, but have no contents that can be copied.

use std::collections::HashMap;

use vramcap_sim_api::{
    Address, Array3dDesc, ArrayDesc, ArrayMapInfo, ArrayRequirements, Error, Handle, In, Ordinal,
    Out, Result,
};

use crate::block::ALIGNMENT;
use crate::driver::{Driver, require, round_up};

const LAYERED_OR_CUBE: u32 = 0x01 | 0x04;
const SPARSE: u32 = 0x40;
const DEFERRED: u32 = 0x80;
const TILE: u64 = 64 << 10;
const ROWS_PER_TILE: u64 = 8;
const LARGEST_SIDE: u64 = 1 << 17;
const MAP: u32 = 1;
const UNMAP: u32 = 2;

pub struct Array {
    pub context: Handle,
    desc: Array3dDesc,
    is_mipmap: bool,
    size: u64,
    /// The span and address of its memory, unless that is mapped in later.
    footprint: Option<(Address, Address)>,
    /// The physical handle behind each part that is mapped.
    tiles: HashMap<[u64; 4], Handle>,
}

/// The bytes in one element.
fn element_size(desc: Array3dDesc) -> Result<u64> {
    require(matches!(desc.channels, 1..=4))?;
    let channel = match desc.format {
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 1,
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2,
        0x03 | 0x0a | 0x20 => 4,
        // Block-compressed, packed and video formats count as a byte per channel.
        0x50..=0x5e | 0x91..=0xa9 | 0xb0..=0xb5 => 1,
        _ => return Err(Error::InvalidValue),
    };
    Ok(channel * u64::from(desc.channels))
}

/// Padded, so that a caller who multiplies the sides together gets too little, as on a real card.
fn size_of_levels(desc: Array3dDesc, levels: u32) -> Result<u64> {
    let element = element_size(desc)?;
    let longest = desc.width.max(desc.height).max(desc.depth);
    require(desc.width > 0 && longest <= LARGEST_SIDE)?;
    let level_size = |level: u32| {
        let side = |length: u64| (length >> level).max(1);
        let rows = if desc.height == 0 {
            1
        } else {
            side(desc.height).next_multiple_of(ROWS_PER_TILE)
        };
        let depth = if desc.flags & LAYERED_OR_CUBE == 0 {
            side(desc.depth)
        } else {
            desc.depth.max(1)
        };
        (side(desc.width) * element).next_multiple_of(ALIGNMENT) * rows * depth
    };
    round_up(
        (0..levels.clamp(1, 1 + longest.ilog2()))
            .map(level_size)
            .sum(),
        TILE,
    )
}

impl Driver {
    fn array(&mut self, handle: Handle, is_mipmap: bool) -> Result<&mut Array> {
        let array = self.arrays.get_mut(handle)?;
        if array.is_mipmap == is_mipmap {
            Ok(array)
        } else {
            Err(Error::InvalidHandle)
        }
    }

    pub fn destroy_array(&mut self, handle: Handle) {
        let Ok(array) = self.arrays.remove(handle) else {
            return;
        };
        if let Some((span, address)) = array.footprint {
            self.release_footprint(span, address, array.size);
        }
        array
            .tiles
            .into_values()
            .for_each(|tile| self.drop_mapping_of(tile));
    }
}

pub fn create(
    d: &mut Driver,
    array: Out<Handle>,
    desc: Array3dDesc,
    levels: Option<u32>,
) -> Result {
    let class = d.device_class()?;
    array.require()?;
    let size = size_of_levels(desc, levels.unwrap_or(1))?;
    d.forbid_during_capture()?;
    let is_backed = desc.flags & (SPARSE | DEFERRED) == 0;
    let footprint = is_backed
        .then(|| d.take_footprint(class, size))
        .transpose()?;
    let (context, is_mipmap, tiles) = (class.context, levels.is_some(), HashMap::new());
    array.set(d.arrays.insert(Array {
        context,
        desc,
        is_mipmap,
        size,
        footprint,
        tiles,
    }))
}

pub fn create_2d(d: &mut Driver, array: Out<Handle>, desc: In<ArrayDesc>) -> Result {
    let ArrayDesc {
        width,
        height,
        format,
        channels,
    } = desc.get()?;
    create(
        d,
        array,
        Array3dDesc {
            width,
            height,
            depth: 0,
            format,
            channels,
            flags: 0,
        },
        None,
    )
}

pub fn create_3d(d: &mut Driver, array: Out<Handle>, desc: In<Array3dDesc>) -> Result {
    create(d, array, desc.get()?, None)
}

pub fn create_mipmap(
    d: &mut Driver,
    array: Out<Handle>,
    desc: In<Array3dDesc>,
    levels: u32,
) -> Result {
    create(d, array, desc.get()?, Some(levels))
}

pub fn descriptor(d: &mut Driver, desc: Out<Array3dDesc>, array: Handle) -> Result {
    desc.set(d.array(array, false)?.desc)
}

pub fn destroy<const MIPMAP: bool>(d: &mut Driver, array: Handle) -> Result {
    d.array(array, MIPMAP)?;
    d.forbid_during_capture()?;
    d.destroy_array(array);
    Ok(())
}

pub fn requirements<const MIPMAP: bool>(
    d: &mut Driver,
    needs: Out<ArrayRequirements>,
    array: Handle,
    device: Ordinal,
) -> Result {
    d.card(device)?;
    let array = d.array(array, MIPMAP)?;
    require(array.desc.flags & DEFERRED != 0)?;
    needs.set(ArrayRequirements {
        size: array.size,
        alignment: TILE,
        reserved: [0; 4],
    })
}

pub fn map(d: &mut Driver, changes: In<ArrayMapInfo>, count: u32, stream: Handle) -> Result {
    let stream = d.stream_for_work(stream)?;
    d.forbid_capturing(stream)?;
    let changes = changes.all(count as usize)?;
    for change in &changes {
        require(d.arrays.get(change.array)?.footprint.is_none())?;
        match change.operation {
            MAP => require(change.offset < d.referenced(change.handle)?.contents.size)?,
            operation => require(operation == UNMAP)?,
        }
    }
    for change in changes {
        let array = &mut d.arrays[change.array];
        // A deferred array is mapped whole, whatever part is named.
        let part = if array.desc.flags & DEFERRED == 0 {
            change.part
        } else {
            [0; 4]
        };
        let replaced = if change.operation == MAP {
            d.physical[change.handle].mappings += 1;
            array.tiles.insert(part, change.handle)
        } else {
            array.tiles.remove(&part)
        };
        replaced
            .into_iter()
            .for_each(|tile| d.drop_mapping_of(tile));
    }
    Ok(())
}
