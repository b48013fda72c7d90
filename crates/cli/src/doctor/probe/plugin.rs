//! A shared library that is linked to the driver, made with no compiler.
//!
//! It has no code: only two words, which the loader binds as it would any plugin's imports.

use std::ffi::CString;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use elf::abi::{
    DT_HASH, DT_NEEDED, DT_NULL, DT_RELA, DT_RELAENT, DT_RELASZ, DT_STRSZ, DT_STRTAB, DT_SYMENT,
    DT_SYMTAB, ET_DYN, PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD, STB_GLOBAL, STT_FUNC,
};
use vramcap_core::os::LARGEST_PAGE;
use vramcap_core::processor::{ELF_MACHINE, IMPORT_RELOCATION};

/// Where each part lies, in the file and in memory.
const SEGMENTS: u64 = 0x40;
const DYNAMIC: u64 = 0x100;
const SYMBOLS: u64 = 0x200;
const RELOCATIONS: u64 = 0x280;
const HASH: u64 = 0x300;
const STRINGS: u64 = 0x340;
const IMPORTS: u64 = 0x3c0;
const SIZE: u64 = 0x400;

const NAMES: &[u8] = b"\0libcuda.so.1\0cuMemAlloc_v2\0dlsym\0";
const DRIVER_NAME: u64 = 1;
const IMPORT_NAMES: [u64; 2] = [14, 28];
const ENTRY_SIZE: u64 = 24;

/// What the plugin's references were bound to.
pub struct Imports {
    pub alloc: usize,
    pub dlsym: usize,
}

pub fn load(flags: i32) -> Result<Imports> {
    let mut file = tempfile::tempfile()?;
    file.write_all(&image())?;
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let mut link_map: *const usize = std::ptr::null();
    // SAFETY: the path is terminated and the library has no code. A link map starts with the
    // library's base address, and the image has two words at IMPORTS.
    let [alloc, dlsym] = unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | flags);
        ensure!(!handle.is_null(), "the test plugin did not load");
        let found = libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
        ensure!(found == 0, "the test plugin has no link map");
        *((*link_map + IMPORTS as usize) as *const [usize; 2])
    };
    Ok(Imports { alloc, dlsym })
}

/// Every structure is written as 64-bit words, with narrower fields packed from the low end.
fn image() -> Vec<u8> {
    let mut image = vec![0; SIZE as usize];
    let mut put = |at: u64, words: &[u64]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        image[at as usize..][..bytes.len()].copy_from_slice(&bytes);
    };
    let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let kind = u64::from(ET_DYN) | u64::from(ELF_MACHINE) << 16 | 1 << 32;
    let (header_sizes, segment_count) = (64 << 32 | 56 << 48, 3);
    put(
        0,
        &[
            identity,
            0,
            kind,
            0,
            SEGMENTS,
            0,
            header_sizes,
            segment_count,
        ],
    );

    let segment = |kind: u32, at: u64, size: u64, alignment: u64| {
        let kind_and_flags = u64::from(kind) | u64::from(PF_R | PF_W) << 32;
        [kind_and_flags, at, at, at, size, size, alignment]
    };
    let segments = [
        segment(PT_LOAD, 0, SIZE, LARGEST_PAGE as u64),
        segment(PT_DYNAMIC, DYNAMIC, SYMBOLS - DYNAMIC, 8),
        segment(PT_GNU_STACK, 0, 0, 16),
    ];
    put(SEGMENTS, segments.as_flattened());

    let entries = [
        (DT_NEEDED, DRIVER_NAME),
        (DT_HASH, HASH),
        (DT_STRTAB, STRINGS),
        (DT_STRSZ, NAMES.len() as u64),
        (DT_SYMTAB, SYMBOLS),
        (DT_SYMENT, ENTRY_SIZE),
        (DT_RELA, RELOCATIONS),
        (DT_RELASZ, 2 * ENTRY_SIZE),
        (DT_RELAENT, ENTRY_SIZE),
        (DT_NULL, 0),
    ];
    let entries = entries.map(|(tag, value)| [tag as u64, value]);
    put(DYNAMIC, entries.as_flattened());

    // One empty bucket, for three symbols.
    put(HASH, &[1 | 3 << 32]);
    for (index, name) in (0..).zip(IMPORT_NAMES) {
        let (symbol, info) = (index + 1, u64::from(STB_GLOBAL << 4 | STT_FUNC));
        put(SYMBOLS + symbol * ENTRY_SIZE, &[name | info << 32]);
        let binding = symbol << 32 | u64::from(IMPORT_RELOCATION);
        put(
            RELOCATIONS + index * ENTRY_SIZE,
            &[IMPORTS + 8 * index, binding],
        );
    }
    image[STRINGS as usize..][..NAMES.len()].copy_from_slice(NAMES);
    image
}
