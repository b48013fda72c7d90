//! Which library asked: walks return addresses up from the hook, past CUDA's own layers.
//!
//! It unwinds by itself, over `_dl_find_object`, because the system's unwinder may take the
//! loader's lock. Before glibc 2.35 there is no such function, and the answer is unknown.

use std::ffi::c_int;
use std::mem::transmute;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, Register, RegisterRule,
    UnwindContext, UnwindSection, Vendor,
};
use vramcap_core::processor::{self, BASE_REGISTER, Frame, RETURN_REGISTER, STACK_REGISTER};

use super::address::Address;
use super::elf::{self, Object};
use super::loader::Handle;

/// Libraries that only pass a request on.
const CUDA: [&[u8]; 2] = [b"libcudart", b"libcuda.so"];
const MAX_FRAMES: usize = 48;
/// A larger step means that the unwind tables led off the stack.
const MAX_FRAME_BYTES: usize = 1 << 20;

static FIND_OBJECT: Address = Address::new();

/// Does the one lookup that takes the loader's lock, ahead of any allocation.
pub fn prepare() {
    FIND_OBJECT.get_or_find(|| Handle::GLOBAL.symbol(c"_dl_find_object"));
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

/// How to get from a frame to its caller's. That one's stack is `register` plus `offset`, and the
/// slots count from there.
#[derive(Clone, Copy)]
struct Step {
    register: Register,
    offset: isize,
    return_slot: isize,
    base_slot: Option<isize>,
}

/// Gives `name` the file name of the first caller that is not us, CUDA or one of `conduits`. It is
/// empty for the main program.
pub fn library<T>(conduits: &[&[u8]], name: impl Fn(&[u8]) -> T) -> Option<T> {
    find_map(|object| {
        let file = elf::file_name(object.path());
        (!conduits.iter().any(|it| file.starts_with(it))).then(|| name(file))
    })
}

/// Shows `visit` the object of each frame that is not ours or CUDA's, until it has an answer.
#[inline(never)]
pub fn find_map<T>(mut visit: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type FindObject = unsafe extern "C" fn(usize, *mut Found) -> c_int;
    // SAFETY: the cell holds glibc's `_dl_find_object`.
    let find_object = unsafe { transmute::<usize, FindObject>(FIND_OBJECT.get()?) };
    let mut frame = processor::this_frame();
    for _ in 0..MAX_FRAMES {
        let mut found = Found::default();
        // SAFETY: `found` is valid for writing, and an object with a live frame stays loaded.
        let object = unsafe {
            (find_object(frame.address, &mut found) == 0).then_some(())?;
            (found.object as *const Object).as_ref()?
        };
        let file = elf::file_name(object.path());
        let is_callers = !object.is_ours() && !CUDA.iter().any(|it| file.starts_with(it));
        if let Some(answer) = is_callers.then(|| visit(object)).flatten() {
            return Some(answer);
        }
        frame = Step::at(frame.address, &found)?.caller_of(frame)?;
    }
    None
}

impl Step {
    #[inline(never)]
    fn at(address: usize, found: &Found) -> Option<Self> {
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
        let (mut tables, bases) = (
            EhFrame::new(from(start as usize)?, NativeEndian),
            bases.set_eh_frame(start),
        );
        // This only adds the instruction that marks a signed return address.
        tables.set_vendor(Vendor::AArch64);
        let mut context = UnwindContext::new();
        let row = index
            .table()?
            .unwind_info_for_address(
                &tables,
                &bases,
                &mut context,
                address as u64,
                EhFrame::cie_from_offset,
            )
            .ok()?;
        let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else {
            return None;
        };
        let slot = |register| match row.register(Register(register)) {
            RegisterRule::Offset(offset) => Some(offset as isize),
            _ => None,
        };
        Some(Self {
            register,
            offset: offset as isize,
            return_slot: slot(RETURN_REGISTER)?,
            base_slot: slot(BASE_REGISTER),
        })
    }

    fn caller_of(self, frame: Frame) -> Option<Frame> {
        let anchor = match self.register.0 {
            STACK_REGISTER => frame.stack,
            BASE_REGISTER => frame.base,
            _ => return None,
        };
        let stack = anchor
            .checked_add_signed(self.offset)
            .filter(|stack| (frame.stack + 8..frame.stack + MAX_FRAME_BYTES).contains(stack))?;
        let saved = |offset| {
            let slot = stack
                .checked_add_signed(offset)
                .filter(|slot| (frame.stack..stack).contains(slot))?;
            // SAFETY: the slot lies within a live frame of this thread.
            Some(unsafe { (slot as *const usize).read_unaligned() })
        };
        Some(Frame {
            // One byte back is inside the call, which may be the last instruction of its function.
            address: processor::code_address(saved(self.return_slot)?).checked_sub(1)?,
            stack,
            base: self.base_slot.and_then(saved).unwrap_or(frame.base),
        })
    }
}
