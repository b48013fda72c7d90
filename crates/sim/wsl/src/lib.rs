//! WSL's thin `libcuda.so.1`: each export forwards to the full driver, `libcuda.so.1.1` in the same
//! folder. `cuGetProcAddress` is forwarded too, so its answers differ from this library's exports.

use std::ffi::{CStr, CString, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use vramcap_sim_api::*;

/// The full driver is opened by path, because its SONAME is the same as this library's.
fn driver_path() -> Option<CString> {
    // SAFETY: `Dl_info` is plain data, for which zero is valid.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: `info` is writable, and the address is only compared.
    if unsafe { libc::dladdr(driver_path as *const c_void, &mut info) } == 0 {
        return None;
    }
    // SAFETY: after a successful `dladdr` the file name is a string that the loader keeps.
    let own = unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes();
    let folder = own
        .iter()
        .rposition(|&byte| byte == b'/')
        .map_or(0, |slash| slash + 1);
    CString::new([&own[..folder], b"libcuda.so.1.1"].concat()).ok()
}

/// Looks `name` (which ends in a NUL) up once. Racing threads get the same answer, so no lock is
/// needed, and none can be held across a `fork` or the loader's own lock.
fn resolve(cache: &AtomicPtr<c_void>, name: &str) -> Option<*mut c_void> {
    static COMPLAINED: AtomicBool = AtomicBool::new(false);
    let cached = cache.load(Ordering::Acquire);
    if !cached.is_null() {
        return Some(cached);
    }
    let path = driver_path()?;
    // SAFETY: the path is a terminated string.
    let driver = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    if driver.is_null() {
        if !COMPLAINED.swap(true, Ordering::Relaxed) {
            let line = format!("vramcap-sim: cannot load the full driver {path:?}\n");
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        return None;
    }
    // SAFETY: the handle is open and the name is terminated.
    let found = unsafe { libc::dlsym(driver, name.as_ptr().cast()) };
    cache.store(found, Ordering::Release);
    (!found.is_null()).then_some(found)
}

macro_rules! forwarder {
    ($name:ident ($($argument:ident: $type:ty),*) -> $result:ty, $missing:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            static TARGET: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            type Target = unsafe extern "C" fn($($type),*) -> $result;
            let Some(target) = resolve(&TARGET, concat!(stringify!($name), "\0")) else {
                return $missing;
            };
            // SAFETY: the full driver's export is generated from the same row of the table.
            unsafe { std::mem::transmute::<*mut c_void, Target>(target)($($argument),*) }
        }
    };
}

macro_rules! forwarders {
    (
        stateless { $($stateless:tt)* }
        stateful { $($stateful:tt)* }
        missing { $($missing:ident $since:literal),* }
        control { $($name:ident $arguments:tt -> $result:ty => $handler:path;)* }
    ) => {
        forwarders!($($stateless)* $($stateful)*);
        $(forwarder!($missing () -> i32, Error::NoDevice as i32);)*
        $(forwarder!($name $arguments -> $result, Default::default());)*
    };
    ($([$($name:ident $version:literal),*] $arguments:tt => $handler:path;)*) => {
        $($(forwarder!($name $arguments -> i32, Error::NoDevice as i32);)*)*
    };
}

with_exports!(forwarders);
