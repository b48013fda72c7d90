//! The one table of settings, from which flags, variables and file keys all come.

use crate::per_device::Grammar;

macro_rules! keys {
    ($($key:ident $name:literal $value_name:literal $help:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Key {
            $(#[doc = $help] $key),*
        }

        impl Key {
            pub const ALL: &[Key] = &[$(Key::$key),*];

            /// The key in a config file.
            pub fn name(self) -> &'static str {
                match self { $(Key::$key => $name),* }
            }

            pub fn value_name(self) -> &'static str {
                match self { $(Key::$key => $value_name),* }
            }

            pub fn help(self) -> &'static str {
                match self { $(Key::$key => $help),* }
            }
        }
    };
}

keys! {
    Limit "limit" "SIZE" "Most device memory that may be used: 8GiB, 75%, 0=8GiB,1=4GiB or none"
    Headroom "headroom" "SIZE" "Device memory always left free, on top of what others hold now"
    Advertise "advertise" "SIZE" "The total that is shown; the rest is slack out of sight"
    Spill "spill" "SIZE" "Most host memory that may stand in for device memory, or off"
    SpillMin "spill_min" "SIZE" "Smaller requests never spill"
    SpillAbove "spill_above" "SIZE" "Plain requests go to the host once the card holds this much"
    Overhead "overhead" "SIZE" "What a context costs: a size, or auto to measure it"
    Managed "managed" "MODE" "Whether managed memory counts: charge or ignore"
    Group "group" "NAME" "Name of a budget shared between processes"
    StateDir "state_dir" "DIR" "Where groups live"
    Report "report" "FILE" "Where to write the JSON report"
    Log "log" "LEVEL" "How much to say: off, error, warn, info, debug or trace"
    LogFile "log_file" "FILE" "Where to say it, in place of stderr"
    Config "config" "FILE" "The TOML file to read settings from"
}

impl Key {
    /// The long flag, without its dashes.
    pub fn flag(self) -> String {
        self.name().replace('_', "-")
    }

    pub fn variable(self) -> String {
        format!("VRAMCAP_{}", self.name().to_ascii_uppercase())
    }

    pub fn named(name: &str) -> Option<Key> {
        Key::ALL.iter().copied().find(|key| key.name() == name)
    }

    /// The key that `name` is most like, and how many edits away it is.
    pub fn nearest(name: &str) -> (Key, usize) {
        let name = name.to_ascii_lowercase();
        let distances = Key::ALL
            .iter()
            .map(|key| (*key, strsim::osa_distance(&name, key.name())));
        distances
            .min_by_key(|(_, distance)| *distance)
            .unwrap_or((Key::Limit, usize::MAX))
    }

    pub(crate) fn grammar(self) -> Grammar {
        let (no_size, zero_is_fine) = match self {
            Key::Limit | Key::Advertise => ("none", false),
            Key::Spill => ("off", false),
            Key::Overhead => ("auto", true),
            _ => ("none", true),
        };
        Grammar {
            no_size,
            zero_is_fine,
        }
    }
}
