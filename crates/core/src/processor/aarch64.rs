//! aarch64. The instructions for branch protection (BTI) and pointer authentication that are used
//! here do nothing on a processor that lacks them.

use super::Frame;

pub const NAME: &str = "aarch64";
pub const PLATFORMS: &[&str] = &[NAME];
pub const ELF_MACHINE: u16 = libc::EM_AARCH64;
/// `R_AARCH64_GLOB_DAT`.
pub const IMPORT_RELOCATION: u32 = 1025;

pub const STACK_REGISTER: u16 = 31;
pub const BASE_REGISTER: u16 = 29;
pub const RETURN_REGISTER: u16 = 30;

/// The frame of the function that calls this.
#[inline(always)]
pub fn this_frame() -> Frame {
    let (address, stack, base);
    // SAFETY: this only copies registers, which Rust has no other way to read.
    unsafe {
        std::arch::asm!(
            "adr x0, .",
            "mov x1, sp",
            "mov x2, x29",
            out("x0") address,
            out("x1") stack,
            out("x2") base,
            // This makes the function put its return address on the stack first.
            out("lr") _,
        );
    }
    Frame {
        address,
        stack,
        base,
    }
}

/// Where a return address that was found on the stack points: it may be signed in its upper bits.
pub fn code_address(mut saved: usize) -> usize {
    // SAFETY: this only clears the signature in one register.
    unsafe { std::arch::asm!("xpaclri", inout("lr") saved, options(nomem, nostack)) };
    saved
}

#[macro_export]
macro_rules! ask_then_jump {
    ($decide:expr) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "bti c",
            "mov x3, x30",
            "paciasp",
            ".cfi_negate_ra_state",
            "stp x29, x30, [sp, #-48]!",
            ".cfi_def_cfa_offset 48",
            ".cfi_offset x29, -48",
            ".cfi_offset x30, -40",
            "mov x29, sp",
            "stp x0, x1, [sp, #16]",
            "str x2, [sp, #32]",
            "bl {decide}",
            // Under BTI, a jump may land on the start of a function only through x16 or x17.
            "mov x16, x0",
            "mov x17, x1",
            "ldr x2, [sp, #32]",
            "ldp x0, x1, [sp, #16]",
            "ldp x29, x30, [sp], #48",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "autiasp",
            ".cfi_negate_ra_state",
            "cbz x16, 2f",
            "br x16",
            "2: mov x0, x17",
            "ret",
            ".cfi_endproc",
            decide = sym $decide,
        )
    };
}
