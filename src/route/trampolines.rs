//! The exports that must know who called them. All of the library's routing assembly is here.
//!
//! glibc takes `RTLD_NEXT`, the caller's scope, `RUNPATH` and `$ORIGIN` from the return address.
//! A Rust wrapper would put its own there, so these ask Rust where to go, and then jump.

use std::arch::naked_asm;
use std::ffi::{c_char, c_int, c_void};

use super::{deepbind, dlsym, runtime};

/// What a trampoline does next. It comes back in two registers.
#[repr(C)]
pub struct Verdict {
    /// Where to jump with the caller's arguments; 0 to return `answer`.
    target: usize,
    answer: usize,
}

impl Verdict {
    pub fn jump(target: usize) -> Self {
        Self { target, answer: 0 }
    }

    pub fn answer(answer: usize) -> Self {
        Self { target: 0, answer }
    }
}

/// Exports a function of up to three arguments. `$decide` gets those, then the return address.
macro_rules! trampoline {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty => $decide:expr) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            naked_asm!(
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
        }
    };
}

macro_rules! runtime_shims {
    ($($name:ident($($argument:ident: $type:ty),*) => $decide:ident;)*) => {
        #[allow(non_camel_case_types)]
        enum Row { $($name,)* Count }

        pub(super) static SHIMS: [runtime::Shim; Row::Count as usize] =
            [$(runtime::Shim::new(concat!(stringify!($name), "\0"), $name as *const ())),*];

        $(trampoline!($name($($argument: $type),*) -> c_int => runtime::$decide::<{ Row::$name as usize }>);)*
    };
}

trampoline!(dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void => dlsym::decide_dlsym);
trampoline!(dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void => dlsym::decide_dlvsym);
trampoline!(dlopen(path: *const c_char, flags: c_int) -> *mut c_void => deepbind::decide_dlopen);

runtime_shims! {
    cudaMalloc(pointer: *mut usize, size: usize) => forward;
    cudaMallocAsync(pointer: *mut usize, size: usize, stream: usize) => forward;
    cudaMallocAsync_ptsz(pointer: *mut usize, size: usize, stream: usize) => forward;
    cudaFree(pointer: usize) => forward;
    cudaFreeAsync(pointer: usize, stream: usize) => forward;
    cudaFreeAsync_ptsz(pointer: usize, stream: usize) => forward;
    cudaMemGetInfo(free: *mut usize, total: *mut usize) => forward;
    cudaGetDeviceProperties(properties: *mut c_void, device: c_int) => show_our_total;
    cudaGetDeviceProperties_v2(properties: *mut c_void, device: c_int) => show_our_total;
}
