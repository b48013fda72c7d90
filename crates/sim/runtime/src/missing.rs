//! The functions that are exported only so that programs load.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vramcap_sim_api::Text;
use vramcap_sim_card::complain;

/// Names the function, the first time that it is called.
pub fn say(said: &AtomicBool, name: Text) {
    if let (false, Ok(name)) = (said.swap(true, Relaxed), name.get()) {
        complain(&format!("{name} is not simulated"));
    }
}
