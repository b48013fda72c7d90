//! What a caller could have found without us, beyond the global scope.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

use crate::guest::elf::Object;
use crate::guest::loader;

/// What the plugin that brought `caller` in defines as `name`, or one of its other libraries does.
///
/// The loader does not say which plugin that was. It was loaded before `caller`, so this takes the
/// nearest that depends on a library with the name.
pub fn in_siblings_of(caller: &Object, name: &CStr) -> Option<usize> {
    let paths = loader::loaded_paths();
    let position = paths.iter().position(|path| **path == *caller.path())?;
    paths[..position].iter().rev().find_map(|path| {
        let found = loader::symbol_in(path, name)?;
        (loader::object_at(found)?.path() != path.as_c_str()).then_some(found)
    })
}

/// The loaded segment that holds `address`.
pub fn segment_at(address: usize) -> Option<Range<usize>> {
    type Search = (usize, Option<Range<usize>>);
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `search` is the pair below.
        let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
        // SAFETY: the record gives the object's program headers and their number.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        *found = headers
            .iter()
            .filter(|header| header.p_type == libc::PT_LOAD)
            .map(|header| {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            })
            .find(|segment| segment.contains(address));
        found.is_some().into()
    }
    let mut search: Search = (address, None);
    // SAFETY: the callback matches, and `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}
