//! `--trace`: tells the tracer in this process's Python (python/hook/vramcap_driver.py) about each
//! block, and about the stack that asked for it.
//!
//! A thread that holds the GIL reads its own stack. Any other waits, never for long, while the
//! tracer's thread reads it. It must not take the GIL: its caller may hold a lock that the GIL's
//! owner wants.

mod python;

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use vramcap_core::os;

use crate::driver::abi::CUDA_ERROR_OUT_OF_MEMORY;
use crate::driver::{Outcome, context};
use crate::guest::{caller, startup};
pub use python::MOST_FRAMES;
use python::Python;

/// Enough for the tracer to get the GIL from a few busy threads.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// A wait that times out is paid off by this many times its length of running, so such waits take
/// about 2% of a program's time.
const PAYBACK_FACTOR: u64 = 50;
/// Callers stop waiting once this much timed-out waiting is not paid off yet.
const MOST_UNPAID_US: u64 = 1_000_000;
/// A tracer that has not asked for an event in this time has stopped.
const SILENCE_US: u64 = 5_000_000;
const MOST_EVENTS: usize = 1 << 14;

/// When the tracer last asked for an event, or 0. It is a static because the tracer can start before
/// CUDA does, when there is no [`Trace`] yet.
static LAST_ASKED_US: AtomicU64 = AtomicU64::new(0);
/// Set once the tracer reads PyTorch's own record, which has the same blocks.
pub static LEAVES_OUT_PYTORCH: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Change {
    Took = 1,
    GaveBack = 2,
    Refused = 3,
    LostAll = 4,
    /// The queue was full, and a request was left out. This is sent once.
    Missed = 5,
}

pub struct Event {
    pub change: Change,
    pub device: i32,
    pub address: u64,
    pub size: u64,
    /// The caller's thread while it waits for the tracer to read its stack, and otherwise 0.
    pub thread: u64,
    /// As from [`Python::own_stack`].
    pub stack: Vec<[u64; 2]>,
}

#[derive(Default)]
struct Queue {
    events: VecDeque<Event>,
    /// The live blocks that the tracer has been told of. It must hear of their end, full queue or not.
    told: BTreeSet<u64>,
    has_missed: bool,
    /// How many events the tracer has taken, and how many it is done with.
    taken: u64,
    done: u64,
    /// When the waits that have timed out will be paid off.
    paid_off_at_us: u64,
}

#[derive(Default)]
pub struct Trace {
    /// Set only in a Python that is traced.
    python: OnceLock<Python>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

pub fn note_listener() {
    LAST_ASKED_US.store(os::now_us(), Relaxed);
}

impl Trace {
    /// Starts the tracer after `cuInit`, once, if this is a Python that `--trace` has marked.
    pub fn start(&self) {
        let is_asked = |(name, value): &(OsString, OsString)| {
            name == "VRAMCAP_HOOK" && value.to_string_lossy().split(',').any(|it| it == "trace")
        };
        if self.python.get().is_none()
            && startup::variables().iter().any(is_asked)
            && let Some(python) = Python::find()
        {
            self.python.get_or_init(|| python).start_tracer();
        }
    }

    /// Tells the tracer how a request for `size` ended. `address` is read only if it was granted.
    pub fn asked(&self, result: Outcome, size: u64, address: impl FnOnce() -> u64) {
        let Some(python) = self.python.get().filter(|_| !is_left_out()) else {
            return;
        };
        let (change, address) = match result {
            Ok(()) => (Change::Took, address()),
            Err(CUDA_ERROR_OUT_OF_MEMORY) => (Change::Refused, 0),
            Err(_) => return,
        };
        let Ok(device) = context::current_device() else {
            return;
        };
        let stack = python.own_stack();
        let must_wait = stack.is_none();
        let queue = self.post(change, device, (address, size), stack.unwrap_or_default());
        queue
            .filter(|_| must_wait)
            .into_iter()
            .for_each(|it| self.wait(it));
    }

    /// Call this before the free, as the driver may then give the address to another thread. `size`
    /// is the length of a range that is unmapped, and 0 for one block.
    pub fn freeing(&self, address: u64, size: u64) {
        if self.python.get().is_some() {
            drop(self.post(Change::GaveBack, 0, (address, size), Vec::new()));
        }
    }

    pub fn reset(&self, device: i32) {
        if self.python.get().is_some() {
            drop(self.post(Change::LostAll, device, (0, 0), Vec::new()));
        }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues an event, and returns the locked queue. None if the event is left out.
    fn post(
        &self,
        change: Change,
        device: i32,
        (address, size): (u64, u64),
        stack: Vec<[u64; 2]>,
    ) -> Option<MutexGuard<'_, Queue>> {
        let mut queue = self.lock();
        let change = queue.admit(change, address, size)?;
        queue.events.push_back(Event {
            change,
            device,
            address,
            size,
            thread: 0,
            stack,
        });
        self.changed.notify_all();
        Some(queue).filter(|_| !matches!(change, Change::Missed))
    }

    /// Waits until the tracer has read this thread's stack for the event that was just posted.
    fn wait(&self, mut queue: MutexGuard<'_, Queue>) {
        let (now, last_asked) = (os::now_us(), LAST_ASKED_US.load(Relaxed));
        if last_asked == 0
            || now > last_asked + SILENCE_US
            || queue.paid_off_at_us > now + PAYBACK_FACTOR * MOST_UNPAID_US
        {
            return;
        }
        let number = queue.taken + queue.events.len() as u64 - 1;
        // SAFETY: pthread_self has no preconditions.
        queue.set_thread(number, unsafe { libc::pthread_self() });
        let waited = self
            .changed
            .wait_timeout_while(queue, LONGEST_WAIT, |it| it.done <= number);
        let (mut queue, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            queue.set_thread(number, 0);
            queue.paid_off_at_us =
                queue.paid_off_at_us.max(now) + PAYBACK_FACTOR * LONGEST_WAIT.as_micros() as u64;
        }
    }

    /// For the tracer: lets the last event's thread go on, and waits for another event.
    pub fn next(&self, patience: Duration) -> Option<Event> {
        let mut queue = self.lock();
        queue.done = queue.taken;
        self.changed.notify_all();
        let waited = self
            .changed
            .wait_timeout_while(queue, patience, |it| it.events.is_empty());
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        queue.events.pop_front().inspect(|_| queue.taken += 1)
    }
}

impl Queue {
    /// What to queue for this change, if anything. The queue fills up when the tracer cannot get the
    /// GIL, or has stopped.
    fn admit(&mut self, change: Change, address: u64, size: u64) -> Option<Change> {
        match change {
            Change::GaveBack => {
                let range = address..address.saturating_add(size.max(1));
                let ended: Vec<u64> = self.told.range(range).copied().collect();
                ended.iter().for_each(|it| _ = self.told.remove(it));
                (!ended.is_empty()).then_some(change)
            }
            Change::Took | Change::Refused if self.events.len() >= MOST_EVENTS => {
                (!std::mem::replace(&mut self.has_missed, true)).then_some(Change::Missed)
            }
            Change::Took => {
                self.told.insert(address);
                Some(change)
            }
            _ => Some(change),
        }
    }

    fn set_thread(&mut self, number: u64, thread: u64) {
        let index = number.checked_sub(self.taken);
        if let Some(event) = index.and_then(|it| self.events.get_mut(it as usize)) {
            event.thread = thread;
        }
    }
}

/// Whether the caller is PyTorch, and the tracer has its record. An unknown caller counts as PyTorch,
/// since missing a block is better than counting it twice.
fn is_left_out() -> bool {
    let is_pytorch = |file: &[u8]| file.starts_with(b"libc10");
    LEAVES_OUT_PYTORCH.load(Relaxed) && caller::library(&[], is_pytorch).unwrap_or(true)
}
