//! Which library asked: walks return addresses up from the hook, past CUDA's own layers.
//!
//! It unwinds by itself, over `_dl_find_object`, because the system's unwinder may take the
//! loader's lock. Before glibc 2.35 there is no such function, and the answer is unknown.

use std::ffi::c_int;
use std::mem::transmute;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, RegisterRule, UnwindContext,
    UnwindSection, X86_64,
};

use super::elf::{self, Object};
use super::loader::Handle;

/// Libraries that only pass a request on: the runtime, the driver, PyTorch's allocator, and ctypes.
const CONDUITS: [&[u8]; 4] = [b"libcudart", b"libcuda.so", b"libc10", b"libffi"];
const MAX_FRAMES: usize = 48;
/// A larger step means that the unwind tables led off the stack.
const MAX_FRAME_BYTES: usize = 1 << 20;

static FIND_OBJECT: AtomicUsize = AtomicUsize::new(0);

/// Does the one lookup that takes the loader's lock, ahead of any allocation.
pub fn prepare() {
    FIND_OBJECT.store(
        Handle::GLOBAL.symbol(c"_dl_find_object").unwrap_or(0),
        Relaxed,
    );
}

/// glibc's `dl_find_object`.
#[repr(C)]
#[derive(Default)]
struct Found {
    flags: u64,
    start: usize,
    end: usize,
    object: usize,
    unwind_index: usize,
    reserved: [u64; 7],
}

#[derive(Clone, Copy)]
struct Frame {
    address: usize,
    stack: usize,
    base: usize,
}

/// Gives `name` the file name of the first caller that is neither us nor a conduit. It is empty
/// for the main program.
#[inline(never)]
pub fn library<T>(name: impl FnOnce(&[u8]) -> T) -> Option<T> {
    type FindObject = unsafe extern "C" fn(usize, *mut Found) -> c_int;
    // SAFETY: the cell holds 0 or glibc's `_dl_find_object`.
    let find_object = unsafe { transmute::<usize, Option<FindObject>>(FIND_OBJECT.load(Relaxed)) }?;
    let (address, stack, base);
    // SAFETY: this only copies registers, which Rust has no other way to read.
    unsafe {
        std::arch::asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") address, out("rcx") stack, out("rdx") base);
    }
    let mut frame = Frame {
        address,
        stack,
        base,
    };
    let mut context = UnwindContext::new();
    for _ in 0..MAX_FRAMES {
        let mut found = Found::default();
        // SAFETY: `found` is valid for writing, and an object with a live frame stays loaded.
        let object = unsafe {
            (find_object(frame.address, &mut found) == 0).then_some(())?;
            (found.object as *const Object).as_ref()?
        };
        let file = elf::file_name(object.path());
        if !object.is_ours() && !CONDUITS.iter().any(|conduit| file.starts_with(conduit)) {
            return Some(name(file));
        }
        frame = frame.caller(&found, &mut context)?;
    }
    None
}

impl Frame {
    fn caller(self, found: &Found, context: &mut UnwindContext<usize>) -> Option<Frame> {
        let from = |start: usize| {
            // SAFETY: the object is mapped from here on, and only its unwind tables are read.
            let bytes =
                || unsafe { std::slice::from_raw_parts(start as *const u8, found.end - start) };
            (found.start..found.end).contains(&start).then(bytes)
        };
        let bases = BaseAddresses::default().set_eh_frame_hdr(found.unwind_index as u64);
        let index = EhFrameHdr::new(from(found.unwind_index)?, NativeEndian)
            .parse(&bases, 8)
            .ok()?;
        let start = index.eh_frame_ptr().direct().ok()?;
        let (tables, bases) = (
            EhFrame::new(from(start as usize)?, NativeEndian),
            bases.set_eh_frame(start),
        );
        let row = index
            .table()?
            .unwind_info_for_address(
                &tables,
                &bases,
                context,
                self.address as u64,
                EhFrame::cie_from_offset,
            )
            .ok()?;
        let stack = match *row.cfa() {
            CfaRule::RegisterAndOffset {
                register: X86_64::RSP,
                offset,
            } => self.stack.checked_add_signed(offset as isize),
            CfaRule::RegisterAndOffset {
                register: X86_64::RBP,
                offset,
            } => self.base.checked_add_signed(offset as isize),
            _ => None,
        };
        let stack =
            stack.filter(|stack| (self.stack + 8..self.stack + MAX_FRAME_BYTES).contains(stack))?;
        let saved = |register| {
            let RegisterRule::Offset(offset) = row.register(register) else {
                return None;
            };
            let slot = stack
                .checked_add_signed(offset as isize)
                .filter(|slot| (self.stack..stack).contains(slot))?;
            // SAFETY: the slot lies within a live frame of this thread.
            Some(unsafe { (slot as *const usize).read_unaligned() })
        };
        // One byte back is inside the call, which may be the last instruction of its function.
        let address = saved(X86_64::RA)?.checked_sub(1)?;
        Some(Frame {
            address,
            stack,
            base: saved(X86_64::RBP).unwrap_or(self.base),
        })
    }
}
