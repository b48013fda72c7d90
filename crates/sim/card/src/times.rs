//! The time that calls take on a real driver, where somebody has published it.
//!
//! Both figures are from flightlessmango/MangoHud#2104, which timed NVML's list of graphics
//! processes and its memory query. That the other lists and `cuMemGetInfo` take the same is assumed.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::Cards;

const LIST_US: u64 = 4500;
const MEMORY_QUERY: Duration = Duration::from_micros(12);
/// A longer wait for the lock means that the clock was set back.
const LONGEST_WAIT_US: u64 = 10_000_000;
/// Calls that are assumed to enter the kernel's driver, and so to wait for the lock over all GPUs.
const TAKE_THE_LOCK: [&str; 4] = [
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemCreate",
    "cuMemRelease",
];

impl Cards {
    /// Takes as long as `function` would, if the settings ask for that.
    pub fn take_time_of(&self, function: &str) {
        if !self.settings.published_times {
            return;
        }
        if function.contains("RunningProcess") {
            self.pass_through_the_lock(LIST_US);
        } else if function.contains("GetMemoryInfo") || function.starts_with("cuMemGetInfo") {
            self.pass_through_the_lock(0);
            // A sleep this short would last several times too long.
            let started = Instant::now();
            while started.elapsed() < MEMORY_QUERY {
                std::hint::spin_loop();
            }
        } else if TAKE_THE_LOCK.contains(&function) {
            self.pass_through_the_lock(0);
        }
    }

    /// The lock is only a time at which it will be free, so nobody can die while holding it.
    fn pass_through_the_lock(&self, hold_us: u64) {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let end = |free_at: u64| free_at.clamp(now, now + LONGEST_WAIT_US) + hold_us;
        let lock = &self.state().locked_until_us;
        let (Ok(free_at) | Err(free_at)) = lock.fetch_update(SeqCst, SeqCst, |it| Some(end(it)));
        std::thread::sleep(Duration::from_micros(end(free_at) - now));
    }
}
