//! `cuInit`, and the one lock under which every other call runs.
//!
//! A child that inherits the lock in any state is turned away before it. So `fork` never has to
//! wait for it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use vramcap_sim_api::{Error, Result};
use vramcap_sim_card::{Cards, RacyOnce, complain, log_call};

use crate::driver::Driver;

static CARDS: RacyOnce<Option<Cards>> = RacyOnce::empty();
static STARTED: AtomicBool = AtomicBool::new(false);
static INHERITED: AtomicBool = AtomicBool::new(false);
static DRIVER: Mutex<Option<Box<Driver>>> = Mutex::new(None);

/// The cards, unless the settings are bad, which is said once.
pub fn cards() -> Option<&'static Cards> {
    CARDS
        .get_or_init(|| Cards::open().map_err(|problem| complain(&problem)).ok())
        .as_ref()
}

/// At load, not in `cuInit`: a fork that has begun by then would skip the handler.
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_FORKS: extern "C" fn() = watch_forks;

extern "C" fn watch_forks() {
    // SAFETY: the handler only stores to atomics, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
}

extern "C" fn in_forked_child() {
    INHERITED.store(STARTED.load(SeqCst), SeqCst);
    CARDS.get().into_iter().flatten().for_each(Cards::disown);
}

fn lock() -> Result<MutexGuard<'static, Option<Box<Driver>>>> {
    if !STARTED.load(SeqCst) || INHERITED.load(SeqCst) {
        return Err(Error::NotInitialized);
    }
    Ok(DRIVER.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Logs a call, and takes its time.
pub fn enter(function: &str) {
    log_call(function, None);
    if let Some(Some(cards)) = CARDS.get() {
        cards.take_time_of(function);
    }
}

pub fn init(flags: u32) -> Result {
    if flags != 0 {
        return Err(Error::InvalidValue);
    }
    let cards = cards().ok_or(Error::NoDevice)?;
    STARTED.store(true, SeqCst);
    let mut driver = lock()?;
    if driver.is_none() {
        let list = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let by_bus = std::env::var("CUDA_DEVICE_ORDER").is_ok_and(|it| it == "PCI_BUS_ID");
        let visible = cards.settings.visible_cards(list.as_deref(), by_bus);
        if visible.is_empty() {
            return Err(Error::NoDevice);
        }
        let member = cards.join().map_err(|problem| {
            complain(&problem);
            Error::OperatingSystem
        })?;
        *driver = Some(Box::new(Driver::new(cards, member, visible)));
    }
    Ok(())
}

/// Runs one driver call. With `per_thread`, stream 0 is the calling thread's own.
pub fn call<T>(per_thread: bool, body: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
    let mut guard = lock()?;
    let driver = guard.as_mut().ok_or(Error::NotInitialized)?;
    driver.per_thread = per_thread;
    driver.free_closed_exports();
    let result = body(driver);
    let delay = driver.delay.take();
    drop(guard);
    delay.into_iter().for_each(std::thread::sleep);
    result
}
