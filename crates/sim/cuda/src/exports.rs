//! The exported functions, and the list of them that lookups and fault injection consult.

use std::sync::atomic::AtomicBool;

use vramcap_sim_api::*;
use vramcap_sim_card::say_not_simulated;

use crate::copy::{ANY, DEVICE};
use crate::faults::Probe;
use crate::*;

/// One exported function.
pub struct Export {
    pub name: &'static str,
    /// The first version for which `cuGetProcAddress` answers with it.
    pub version: i32,
    pub address: fn() -> Address,
    pub probe: &'static Probe,
}

fn not_simulated(said: &AtomicBool, name: &str) -> Result {
    say_not_simulated(said, name);
    Err(Error::NotSupported)
}

/// Each export has a probe of its own, so no two have the same code and none can be merged.
macro_rules! export {
    ($kind:ident $name:ident ($($argument:ident: $type:ty),*) $handler:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            entry::enter(stringify!($name));
            if let Some(code) = probes::$name.enter() {
                return code;
            }
            export!(@$kind $name $handler, $($argument),*).map_or_else(|error| error as i32, |()| 0)
        }
    };
    (@stateless $name:ident $handler:path, $($argument:ident),*) => { $handler($($argument),*) };
    (@missing $name:ident $handler:path,) => {{
        static SAID: AtomicBool = AtomicBool::new(false);
        $handler(&SAID, stringify!($name))
    }};
    (@stateful $name:ident $handler:path, $($argument:ident),*) => {
        entry::call(const { is_per_thread(stringify!($name)) }, |driver| {
            $handler(driver, $($argument),*)
        })
    };
}

macro_rules! control_export {
    ($name:ident ($($argument:ident: $type:ty),*) $result:ty, $handler:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            $handler($($argument),*)
        }
    };
}

macro_rules! exports {
    (
        stateless { $($stateless:tt)* }
        stateful { $($stateful:tt)* }
        missing { $($missing:ident $since:literal),* }
        control { $($name:ident $arguments:tt -> $result:ty => $handler:path;)* }
    ) => {
        exports!(@define stateless $($stateless)*);
        exports!(@define stateful $($stateful)*);
        $(export!(missing $missing () not_simulated);)*
        exports!(@list $($stateless)* $($stateful)* $([$missing $since] () => not_simulated;)*);
        $(control_export!($name $arguments $result, $handler);)*
    };
    (@define $kind:ident $([$($name:ident $version:literal),*] $arguments:tt => $handler:path;)*) => {
        $($(export!($kind $name $arguments $handler);)*)*
    };
    (@list $([$($name:ident $version:literal),*] $arguments:tt => $handler:path;)*) => {
        #[allow(non_upper_case_globals)]
        mod probes {
            $($(pub static $name: super::Probe = super::Probe::new();)*)*
        }

        pub static EXPORTS: &[Export] = &[$($(Export {
            name: stringify!($name),
            version: $version,
            address: || $name as *const () as Address,
            probe: &probes::$name,
        },)*)*];
    };
}

with_exports!(exports);
