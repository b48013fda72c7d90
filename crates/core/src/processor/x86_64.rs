//! x86-64.

use super::Frame;

pub const NAME: &str = "x86_64";
pub const PLATFORMS: &[&str] = &[NAME, "haswell", "xeon_phi"];
pub const ELF_MACHINE: u16 = libc::EM_X86_64;
/// `R_X86_64_GLOB_DAT`.
pub const IMPORT_RELOCATION: u32 = 6;

pub const STACK_REGISTER: u16 = 7;
pub const BASE_REGISTER: u16 = 6;
pub const RETURN_REGISTER: u16 = 16;

/// The frame of the function that calls this.
#[inline(always)]
pub fn this_frame() -> Frame {
    let (address, stack, base);
    // SAFETY: this only copies registers, which Rust has no other way to read.
    unsafe {
        std::arch::asm!(
            "lea rax, [rip]",
            "mov rcx, rsp",
            "mov rdx, rbp",
            out("rax") address,
            out("rcx") stack,
            out("rdx") base,
        );
    }
    Frame {
        address,
        stack,
        base,
    }
}

/// Where a return address that was found on the stack points.
pub fn code_address(saved: usize) -> usize {
    saved
}

#[macro_export]
macro_rules! ask_then_jump {
    ($decide:expr) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "mov rcx, [rsp]",
            "push rdi",
            ".cfi_adjust_cfa_offset 8",
            "push rsi",
            ".cfi_adjust_cfa_offset 8",
            "push rdx",
            ".cfi_adjust_cfa_offset 8",
            "call {decide}",
            "mov rcx, rdx",
            "pop rdx",
            ".cfi_adjust_cfa_offset -8",
            "pop rsi",
            ".cfi_adjust_cfa_offset -8",
            "pop rdi",
            ".cfi_adjust_cfa_offset -8",
            "test rax, rax",
            "jz 2f",
            "jmp rax",
            "2: mov rax, rcx",
            "ret",
            ".cfi_endproc",
            decide = sym $decide,
        )
    };
}
