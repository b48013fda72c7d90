//! The simulated cards: their settings, and who holds how much of them.
//!
//! Nothing here takes a lock, so a process that is stopped, killed or forked at any instruction
//! holds nobody up.

mod calls;
mod cards;
mod identity;
mod liveness;
mod messages;
mod models;
mod once;
mod reaping;
mod settings;
mod state;
mod times;

pub use calls::log_call;
pub use cards::{Account, Cards, Holder, MachineMemory, Member, pid_namespace};
pub use identity::{bus_id, is_of_another_machine};
pub use messages::{complain, say_not_simulated};
pub use models::{MODELS, Model};
pub use once::RacyOnce;
pub use settings::{HostSupport, MAX_CARDS, NvmlPids, Settings};
pub use state::State;

const MIB: u64 = 1 << 20;
