//! The runtime's shims. They account for nothing, as the driver's hooks do that; each goes on to
//! the runtime of whoever called it, because a process may hold several.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::panic::catch_unwind;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::lookup::{Found, Lookup};
use super::trampolines::{Verdict, trampoline};
use crate::guest::address::Address;
use crate::guest::copies;
use crate::guest::elf::{self, Object};
use crate::guest::loader::{self, Handle, keep_loaded};
use crate::hooks;

/// `cudaErrorInsufficientDriver`, for a weak reference that has no runtime behind it.
const NO_RUNTIME: usize = 35;
/// Where `totalGlobalMem` lies in `cudaDeviceProp`, whose size differs between runtimes.
const TOTAL_GLOBAL_MEM_OFFSET: usize = 288;

/// Moves at each `dlopen`, which may put another library at an address that we remember.
pub(super) static LOADS: AtomicU64 = AtomicU64::new(0);

macro_rules! runtime_shims {
    ($($name:ident($($argument:ident: $type:ty),*) => $decide:ident;)*) => {
        #[allow(non_camel_case_types)]
        enum Row { $($name,)* Count }

        static SHIMS: [Shim; Row::Count as usize] =
            [$(Shim::new(concat!(stringify!($name), "\0"), $name as *const ())),*];

        $(trampoline!($name($($argument: $type),*) -> c_int => $decide::<{ Row::$name as usize }>);)*
    };
}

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

pub(super) struct Shim {
    name: &'static CStr,
    export: *const (),
}

// SAFETY: the only pointer is to a function.
unsafe impl Sync for Shim {}

/// Where one shim's calls from one library go. Finding that out searches whole symbol tables, so it
/// is remembered for the library's code as a whole.
#[derive(Clone, Copy)]
struct Binding {
    callers: (usize, usize),
    /// The shim, and `LOADS` at the time.
    key: (usize, u64),
    target: usize,
}

const UNBOUND: Binding = Binding {
    callers: (0, 0),
    key: (0, 0),
    target: 0,
};

thread_local! {
    /// The latest first.
    static BINDINGS: [Cell<Binding>; 16] = const { [const { Cell::new(UNBOUND) }; 16] };
}

impl Shim {
    const fn new(name: &'static str, export: *const ()) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a name ends with a NUL")
        };
        Self { name, export }
    }

    pub fn named(name: &CStr) -> Option<&'static Shim> {
        SHIMS.iter().find(|shim| shim.name == name)
    }

    fn address(&self) -> usize {
        self.export as usize
    }

    fn target(&'static self, caller: usize) -> Option<usize> {
        let key = (self.address(), LOADS.load(Relaxed));
        let applies = |binding: &Binding| {
            binding.key == key && (binding.callers.0..binding.callers.1).contains(&caller)
        };
        match BINDINGS.with(|bindings| bindings.iter().map(Cell::get).find(applies)) {
            Some(binding) => Some(binding.target),
            None => catch_unwind(|| self.bind(caller, key)).ok()?,
        }
    }

    fn bind(&self, caller: usize, key: (usize, u64)) -> Option<usize> {
        let target = self.in_scope_of(caller).or_else(|| self.in_any_runtime())?;
        let callers = loader::segment_at(caller).map_or(caller..caller + 1, |(it, _)| it);
        let latest = Binding {
            callers: (callers.start, callers.end),
            key,
            target,
        };
        BINDINGS.with(|bindings| {
            bindings
                .iter()
                .fold(latest, |newer, slot| slot.replace(newer))
        });
        Some(target)
    }

    /// A later preload comes first, as it would without us; then the caller's own runtime, whose
    /// version it was linked to; then a global one.
    fn in_scope_of(&self, caller: usize) -> Option<usize> {
        let global = loader::behind_us(self.name);
        let caller = loader::object_at(caller);
        let is_preload = |found: &usize| {
            loader::object_at(*found).is_some_and(|object| {
                !is_runtime(object.path())
                    && caller.is_none_or(|caller| !std::ptr::eq(caller, object))
            })
        };
        let own = || {
            loader::symbol_in(caller?.path(), self.name).filter(|found| {
                loader::object_at(*found).is_some_and(|object| is_runtime(object.path()))
            })
        };
        global
            .filter(is_preload)
            .or_else(own)
            .or(global)
            .or_else(|| self.defined_for(caller?.path()))
            .or_else(|| self.of_siblings(caller?))
    }

    fn defined_for(&self, path: &CStr) -> Option<usize> {
        loader::symbol_in(path, self.name).filter(|found| !self.is_at(*found))
    }

    /// In this copy of the library or in another, which would send the call back.
    fn is_at(&self, address: usize) -> bool {
        address == self.address() || loader::is_in_other_copy(address)
    }

    /// For a library that leaves it to its plugin to bring a runtime in.
    fn of_siblings(&self, caller: &Object) -> Option<usize> {
        loader::in_siblings_of(caller, self.name)
            .filter(|found| !self.is_at(*found))
            .inspect(keep_loaded)
    }

    /// For a caller with no runtime in its scope, as after a tail call. The oldest comes first: its
    /// structs are the smallest.
    fn in_any_runtime(&self) -> Option<usize> {
        let mut paths = loader::loaded_paths();
        paths.sort_by_cached_key(|path| (!is_runtime(path), elf::file_name(path).to_vec()));
        paths
            .iter()
            .find_map(|path| self.defined_for(path))
            .inspect(keep_loaded)
    }

    /// What `dlsym` gives for this name; none leaves it to the loader.
    pub fn answer(&self, lookup: &Lookup<'_>) -> Option<usize> {
        let found = match lookup.without_us(self.address()) {
            Found::Nothing => return Some(lookup.fail()),
            Found::Global(found) | Found::Local(found) if lookup.handle != Handle::NEXT => found,
            _ => return None,
        };
        let shows_total = self.name.to_bytes().starts_with(b"cudaGetDeviceProperties");
        let bound = shows_total.then(|| bound_to(found)).flatten();
        Some(lookup.succeed(bound.unwrap_or(found)))
    }
}

fn is_runtime(path: &CStr) -> bool {
    elf::file_name(path).starts_with(b"libcudart")
}

extern "C" fn forward<const SHIM: usize>(_: usize, _: usize, _: usize, caller: usize) -> Verdict {
    SHIMS[SHIM]
        .target(caller)
        .map_or(Verdict::answer(NO_RUNTIME), Verdict::jump)
}

unsafe extern "C" fn show_our_total<const SHIM: usize>(
    properties: *mut u8,
    device: c_int,
    _: usize,
    caller: usize,
) -> Verdict {
    // SAFETY: these are the arguments of a call to cudaGetDeviceProperties.
    let call = |target| unsafe { get_properties(target, properties, device) } as usize;
    Verdict::answer(SHIMS[SHIM].target(caller).map_or(NO_RUNTIME, call))
}

/// # Safety
/// `target` is a runtime's `cudaGetDeviceProperties`, and the rest are valid arguments for it.
unsafe fn get_properties(target: usize, properties: *mut u8, device: c_int) -> c_int {
    // SAFETY: as the caller promises.
    let code = unsafe { std::mem::transmute::<usize, GetProperties>(target)(properties, device) };
    let total: *mut u64 = properties.wrapping_add(TOTAL_GLOBAL_MEM_OFFSET).cast();
    if code == 0
        && !properties.is_null()
        && !copies::is_standing_by()
        && let Some(shown) = hooks::shown_total(device)
    {
        // SAFETY: the runtime has just filled the struct in, and every version has this field.
        unsafe { total.write_unaligned(shown) };
    }
    code
}

type GetProperties = unsafe extern "C" fn(*mut u8, c_int) -> c_int;

/// The runtimes' functions that have been looked up by name. A pointer cannot carry its runtime
/// along, so each gets a function of ours to itself.
static BOUND: [Address; 8] = [const { Address::new() }; 8];

unsafe extern "C" fn call_bound<const SLOT: usize>(properties: *mut u8, device: c_int) -> c_int {
    // SAFETY: a slot holds a runtime's function, and the arguments are the caller's.
    let call = |target| unsafe { get_properties(target, properties, device) };
    BOUND[SLOT].get().map_or(NO_RUNTIME as c_int, call)
}

fn bound_to(target: usize) -> Option<usize> {
    const CALLERS: [GetProperties; BOUND.len()] = [
        call_bound::<0>,
        call_bound::<1>,
        call_bound::<2>,
        call_bound::<3>,
        call_bound::<4>,
        call_bound::<5>,
        call_bound::<6>,
        call_bound::<7>,
    ];
    let claim = |slot: &Address| slot.get_or_find(|| Some(target)) == Some(target);
    BOUND
        .iter()
        .position(claim)
        .map(|slot| CALLERS[slot] as usize)
}
