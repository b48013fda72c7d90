//! For exports that must know who called them.
//!
//! glibc takes `RTLD_NEXT`, the caller's scope, `RUNPATH` and `$ORIGIN` from the return address.
//! A Rust wrapper would put its own there, so these ask Rust where to go, and then jump.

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
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            vramcap_core::ask_then_jump!($decide)
        }
    };
}

pub(super) use trampoline;
