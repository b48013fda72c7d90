//! How much memory the host can give before the OOM killer would act.

use std::fs::read_to_string;
use std::path::Path;

use crate::units::{KIB, MIB};

/// Left for the program's own growth: pinned memory cannot be paged out to make room for it.
const MARGIN: u64 = 256 * MIB;

/// A cgroup version's mount, its name in `/proc/self/cgroup`, and its files.
struct Hierarchy {
    mount: &'static str,
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    reclaimable: &'static str,
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: "inactive_file",
    },
    Hierarchy {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: "total_inactive_file",
    },
];

/// The machine's memory by the kernel's own figures, which is all that an integrated card has. No
/// cgroup counts what such a card takes.
#[derive(Clone, Copy)]
pub struct MachineMemory {
    pub available: u64,
    /// The part of that which the kernel must first take back, as it holds files.
    pub page_cache: u64,
}

impl MachineMemory {
    pub fn read() -> Option<Self> {
        let text = read_to_string("/proc/meminfo").ok()?;
        let bytes = |name| field_in(&text, name).map(|kib| kib.saturating_mul(KIB));
        let available = bytes("MemAvailable:")?;
        Some(Self {
            available,
            page_cache: bytes("MemFree:").map_or(0, |free| available.saturating_sub(free)),
        })
    }
}

/// The least of `MemAvailable` and the room in every enclosing cgroup, less a margin.
pub fn available() -> u64 {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let system = field(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib * KIB);
    let cgroups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let rooms = HIERARCHIES
        .iter()
        .filter_map(|hierarchy| hierarchy.room(root, &cgroups));
    rooms
        .chain(system)
        .min()
        .unwrap_or(u64::MAX)
        .saturating_sub(MARGIN)
}

impl Hierarchy {
    fn room(&self, root: &Path, cgroups: &str) -> Option<u64> {
        let own = cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|name| name == self.controller)
                .then_some(path)
        })?;
        let room = |cgroup: &Path| {
            let folder = root.join(self.mount).join(cgroup);
            let number = |file| {
                read_to_string(folder.join(file))
                    .ok()?
                    .trim()
                    .parse::<u64>()
                    .ok()
            };
            let limit = number(self.limit)?;
            let reclaimable = field(&folder.join("memory.stat"), self.reclaimable).unwrap_or(0);
            Some(limit.saturating_sub(number(self.usage)?.saturating_sub(reclaimable)))
        };
        Path::new(own.trim_start_matches('/'))
            .ancestors()
            .filter_map(room)
            .min()
    }
}

fn field(file: &Path, name: &str) -> Option<u64> {
    field_in(&read_to_string(file).ok()?, name)
}

fn field_in(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_bound_holds() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        let mib = |count: u64| (count * MIB).to_string();
        write(
            "proc/meminfo",
            "MemTotal: 9999999 kB\nMemAvailable: 8388608 kB\n".into(),
        );
        assert_eq!(available_under(root.path()), 8192 * MIB - MARGIN);

        write(
            "proc/self/cgroup",
            "4:cpu,memory:/old\n0::/pod/app\n".into(),
        );
        write("sys/fs/cgroup/pod/app/memory.max", "max\n".into());
        write("sys/fs/cgroup/pod/memory.max", mib(4096));
        write("sys/fs/cgroup/pod/memory.current", mib(3000));
        write(
            "sys/fs/cgroup/pod/memory.stat",
            format!("anon 1\ninactive_file {}\n", mib(1000)),
        );
        assert_eq!(available_under(root.path()), 2096 * MIB - MARGIN);

        write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", mib(1024));
        write("sys/fs/cgroup/memory/old/memory.usage_in_bytes", mib(24));
        assert_eq!(available_under(root.path()), 1000 * MIB - MARGIN);
    }
}
