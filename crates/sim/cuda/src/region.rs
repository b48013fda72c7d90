//! The system calls on ranges of address space that the driver has mapped for itself. No Rust
//! reference ever points into them, so replacing or dropping their pages breaks nothing of ours.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use vramcap_sim_api::{Address, Error, Result};

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
pub const SHARED: i32 = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

pub fn host_page() -> u64 {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) }
}

/// A range inside a mapping of the driver's; making one of any other range is a bug.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: Address,
    pub size: u64,
}

impl Region {
    /// Maps `size` bytes where nothing is yet: at `hint` if that is free and not 0.
    pub fn map(hint: Address, size: u64, protection: i32, flags: i32) -> Result<Self> {
        Self { start: hint, size }.mmap(protection, flags, -1)
    }

    /// Maps `size` bytes at a multiple of `alignment`.
    pub fn map_aligned(size: u64, alignment: u64, protection: i32, flags: i32) -> Result<Self> {
        let padded = size.checked_add(alignment).ok_or(Error::OutOfMemory)?;
        let whole = Self::map(0, padded, protection, flags)?;
        let aligned = Self {
            start: whole.start.next_multiple_of(alignment),
            size,
        };
        Self {
            start: whole.start,
            size: aligned.start - whole.start,
        }
        .unmap();
        Self {
            start: aligned.end(),
            size: whole.end() - aligned.end(),
        }
        .unmap();
        Ok(aligned)
    }

    /// Maps the start of `file`. A forked child does not get it, nor so a hold on the file.
    pub fn map_file(file: &File, size: u64) -> Result<Self> {
        let region =
            Self { start: 0, size }.mmap(READ_WRITE, libc::MAP_SHARED, file.as_raw_fd())?;
        region.advise(libc::MADV_DONTFORK);
        Ok(region)
    }

    pub fn end(self) -> Address {
        self.start + self.size
    }

    fn pointer(self) -> *mut c_void {
        self.start as *mut c_void
    }

    fn mmap(self, protection: i32, flags: i32, fd: i32) -> Result<Self> {
        // SAFETY: with `MAP_FIXED` the range is ours to replace; without, nothing is replaced.
        let at =
            unsafe { libc::mmap(self.pointer(), self.size as usize, protection, flags, fd, 0) };
        if at == libc::MAP_FAILED {
            return Err(Error::OutOfMemory);
        }
        // A card's worth of address space must not land in core dumps, or in huge pages.
        let region = Self {
            start: at as Address,
            ..self
        };
        region.advise(libc::MADV_DONTDUMP);
        region.advise(libc::MADV_NOHUGEPAGE);
        Ok(region)
    }

    pub fn unmap(self) {
        // SAFETY: the range is ours.
        unsafe { libc::munmap(self.pointer(), self.size as usize) };
    }

    /// Replaces whatever is mapped here with empty private memory.
    pub fn reset(self, protection: i32) -> Result {
        self.mmap(protection, PRIVATE | libc::MAP_FIXED, -1)
            .map(drop)
    }

    pub fn replace_with(self, file: &File) -> Result {
        self.mmap(
            READ_WRITE,
            libc::MAP_SHARED | libc::MAP_FIXED,
            file.as_raw_fd(),
        )
        .map(drop)
    }

    /// Shows the shared pages at `source` here as well, which needs no descriptor.
    pub fn mirror(self, source: Address) -> Result {
        let (source, flags) = (
            source as *mut c_void,
            libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
        );
        // SAFETY: an old size of 0 leaves the source in place, and the target is ours to replace.
        let at = unsafe { libc::mremap(source, 0, self.size as usize, flags, self.pointer()) };
        if at == libc::MAP_FAILED {
            Err(Error::OutOfMemory)
        } else {
            Ok(())
        }
    }

    pub fn protect(self, protection: i32) -> Result {
        // SAFETY: the range is ours.
        let failed = unsafe { libc::mprotect(self.pointer(), self.size as usize, protection) } != 0;
        if failed {
            Err(Error::OutOfMemory)
        } else {
            Ok(())
        }
    }

    pub fn advise(self, advice: i32) -> bool {
        // SAFETY: the range is ours.
        unsafe { libc::madvise(self.pointer(), self.size as usize, advice) == 0 }
    }

    /// Zeroes whole pages by dropping them, whether they are shared or private.
    pub fn clear(self) -> bool {
        let is_private = || std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL);
        self.advise(libc::MADV_REMOVE) || (is_private() && self.advise(libc::MADV_DONTNEED))
    }

    /// Copies the pages that are in use to the start of `file`, which stays sparse.
    pub fn save_to(self, file: &File) -> Result {
        let mut resident = vec![0u8; (self.size / host_page()) as usize];
        // SAFETY: the vector has a byte for each page of the range.
        if unsafe { libc::mincore(self.pointer(), self.size as usize, resident.as_mut_ptr()) } != 0
        {
            return Err(Error::OperatingSystem);
        }
        let offsets = (0..self.size).step_by(host_page() as usize);
        for (offset, _) in offsets.zip(resident).filter(|(_, state)| state & 1 != 0) {
            let start = (self.start + offset) as *const u8;
            // SAFETY: the page is ours and readable, and only the kernel reads through the slice.
            let page = unsafe { std::slice::from_raw_parts(start, host_page() as usize) };
            file.write_all_at(page, offset)?;
        }
        Ok(())
    }
}
