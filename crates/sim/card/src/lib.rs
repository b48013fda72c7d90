//! The simulated cards: their settings, and who holds how much of them.
//!
//! Nothing here takes a lock, so a process that is stopped, killed or forked at any instruction
//! holds nobody up.

mod cards;
mod identity;
mod liveness;
mod messages;
mod once;
mod settings;
mod state;

pub use cards::{Account, Cards, Holder, Member, pid_namespace};
pub use identity::{CARD_NAME, COMPUTE_CAPABILITY, bus_id, uuid, uuid_text, visible_cards};
pub use messages::{complain, say_not_simulated};
pub use once::RacyOnce;
pub use settings::{HostSupport, MAX_CARDS, NvmlPids, Settings};
pub use state::State;
