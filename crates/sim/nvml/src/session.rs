//! Counted initialisation, and finding the same cards as the driver.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use vramcap_sim_card::{Cards, RacyOnce, Settings, State, complain};

use crate::{Error, Result};

static USERS: AtomicU64 = AtomicU64::new(0);
static OWN_VIEW: RacyOnce<Option<Cards>> = RacyOnce::empty();
static DRIVERS_VIEW: RacyOnce<Cards> = RacyOnce::empty();

pub fn init() -> Result {
    let cards = OWN_VIEW.get_or_init(|| Cards::open().map_err(|problem| complain(&problem)).ok());
    cards.as_ref().ok_or(Error::DriverNotLoaded)?;
    USERS.fetch_add(1, SeqCst);
    Ok(())
}

pub fn init_with_flags(_flags: u32) -> Result {
    init()
}

pub fn shutdown() -> Result {
    let counted = USERS.fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1));
    counted.map(drop).map_err(|_| Error::Uninitialized)
}

pub fn cards() -> Result<&'static Cards> {
    let own = OWN_VIEW
        .get()
        .and_then(Option::as_ref)
        .filter(|_| USERS.load(SeqCst) > 0);
    let own = own.ok_or(Error::Uninitialized)?;
    Ok(if own.folder().is_some() {
        own
    } else {
        drivers_view().unwrap_or(own)
    })
}

/// Private cards live in the driver. Until it is loaded they are empty, as our own copy is.
fn drivers_view() -> Option<&'static Cards> {
    if let Some(cards) = DRIVERS_VIEW.get() {
        return Some(cards);
    }
    // SAFETY: the names are terminated, and `RTLD_NOLOAD` runs no constructor.
    let export = unsafe {
        let driver = libc::dlopen(
            c"libcuda.so.1".as_ptr(),
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        );
        (!driver.is_null()).then(|| libc::dlsym(driver, c"vramcapSimPrivateState".as_ptr()))
    };
    let Some(export) = export.filter(|export| !export.is_null()) else {
        // SAFETY: this only clears the error that our own lookup left.
        unsafe { libc::dlerror() };
        return None;
    };
    type Export = extern "C" fn() -> Option<&'static State>;
    // SAFETY: the simulated driver's export returns null or its state, which is never unmapped.
    let state = unsafe { std::mem::transmute::<*mut libc::c_void, Export>(export) }()?;
    let settings = Settings::from_env().ok()?;
    Some(DRIVERS_VIEW.get_or_init(|| Cards::adopt(settings, state)))
}
